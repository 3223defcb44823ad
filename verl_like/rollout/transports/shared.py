"""From a worker to an engine's process on the same device: shared memory on a CPU, IPC handles on a GPU.

Two buffers take turns, so one is filled while the other is read. A socket carries only what lies where.
"""

import asyncio
import socket
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from multiprocessing.connection import Client, Connection
from typing import Any

import torch
from torch import Tensor

from verl_like.errors import EngineLost, WorkerError, cause_of
from verl_like.platforms import Platform
from verl_like.rollout.transports.buckets import Bucket, Packer, Weights


class Outlet:
    """The sending end. It serves one process, which connects at its first update."""

    def __init__(self, address: str, platform: Platform) -> None:
        self._platform = platform
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._connection: Connection | None = None
        self._buffers: dict[int, Tensor] = {}
        self._unread: list[int] = []
        self._refusal: str | None = None

    async def send(self, weights: Weights, limit: int, dtype: torch.dtype) -> None:
        if self._connection is None:
            peer, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            peer.setblocking(True)
            self._connection = Connection(peer.detach())
        self._refusal = None
        try:
            try:
                with self._platform.copying_in_step():
                    await self._send_buckets(self._connection, Packer(weights, limit, dtype))
            finally:  # Also after a bad stream, so that the engine is ready for the next.
                self._connection.send(None)
                await self._await_reader(self._connection, leaving=0)
        except (EOFError, ConnectionError):
            raise EngineLost("The engine's process ended while it took new weights.") from None
        finally:  # The engine lets go of them at the end of any stream, even a bad one.
            if not self._platform.keeps_shared_buffers:
                self._buffers.clear()
                self._platform.release_memory()
        if self._refusal:
            raise WorkerError(f"The engine refused the new weights: {self._refusal}")

    async def _send_buckets(self, connection: Connection, packer: Packer) -> None:
        for number in count():
            if not (size := packer.next_size()):
                return
            await self._await_reader(connection, leaving=1)
            slot, handle = number % 2, None
            if len(self._buffers.get(slot, ())) < size:
                self._buffers.pop(slot, None)
                self._buffers[slot], handle = self._platform.shared_buffer(size)
            try:
                entries = packer.fill(self._buffers[slot]).entries
            except BaseException:
                del self._buffers[slot]  # The engine may never have seen it.
                raise
            self._platform.synchronize()
            connection.send((slot, handle, entries))
            self._unread.append(slot)

    async def _await_reader(self, connection: Connection, leaving: int) -> None:
        loop = asyncio.get_running_loop()
        while len(self._unread) > leaving:
            readable = asyncio.Event()
            loop.add_reader(connection.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(connection.fileno())
            slot, (kept, refusal) = self._unread.pop(0), connection.recv()
            self._refusal = self._refusal or refusal
            if kept:
                self._buffers.pop(slot, None)  # A bad stream may have dropped it already.

    def close(self) -> None:
        self._listener.close()
        self._buffers.clear()
        if self._connection:
            self._connection.close()


class Inlet:
    """The receiving end, inside the engine."""

    def __init__(self, address: str, platform: Platform) -> None:
        self._connection, self._platform = Client(address, "AF_UNIX"), platform
        self._buffers: dict[int, Tensor] = {}

    def drain(self, load: Callable[[list[tuple[str, Tensor]]], Any]) -> None:
        """Give `load` each bucket of one update. Its error goes to the sender, since raising might end the engine."""
        for slot, bucket in self._buckets():
            users, refusal = _users(bucket.buffer), None
            try:
                load(bucket.tensors())
            except Exception:
                refusal = traceback.format_exc(limit=-3)
            # A loader may hold one part of a fused weight until the other comes. That buffer is then left to it.
            self._answer(slot, _users(bucket.buffer) > users, refusal)

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """One update, for a loader that copies each tensor at once."""
        for slot, bucket in self._buckets():
            yield from bucket.tensors()
            self._answer(slot, False, None)

    def _buckets(self) -> Iterator[tuple[int, Bucket]]:
        with self._platform.copying_in_step():
            while message := self._connection.recv():
                slot, handle, entries = message
                try:
                    if handle is not None:
                        self._buffers.pop(slot, None)
                        self._buffers[slot] = self._platform.open_shared_buffer(handle)
                except Exception as error:
                    # As if it were kept, so that the sender makes a new one.
                    self._connection.send((True, f"it cannot open the memory that they are in ({cause_of(error)})"))
                    continue
                yield slot, Bucket(self._buffers[slot], entries)
        if not self._platform.keeps_shared_buffers:
            self._buffers.clear()

    def _answer(self, slot: int, kept: bool, refusal: str | None) -> None:
        self._platform.synchronize()
        if kept:
            del self._buffers[slot]
        self._connection.send((kept, refusal))


inlet = cache(Inlet)


def _users(buffer: Tensor) -> int:
    return torch._C._storage_Use_Count(buffer.untyped_storage()._cdata)
