"""Weight sync from a worker to an engine's process on the same device: CUDA IPC on a GPU, shared memory on a CPU.

It is double-buffered, so one buffer is filled while the other is read. A trainer's weights that are in shared memory
already are not copied: the engine reads them there. A Unix socket carries only metadata:

- for each bucket, the sender sends (slot, the buffer's IPC handle if the buffer is new, the tensors' metadata),
- the receiver acknowledges with (whether the sender must give up that buffer, an error message or None),
- and the sender ends the update with None.
"""

import asyncio
import socket
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import cycle
from multiprocessing.connection import Client, Connection
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.torch import count_storage_references
from verl_like.errors import EngineLost, WorkerError, describe_error
from verl_like.platforms import Platform
from verl_like.rollout.transports.buckets import Bucket, BucketPacker, OpenRegions, WeightStream

_NUM_BUFFERS = 2


class IpcWeightSender:
    """The worker's end. It serves one `IpcWeightReceiver`, which connects at its first update."""

    def __init__(self, address: str, platform: Platform) -> None:
        self._platform = platform
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._connection: Connection | None = None
        self._buffers: dict[int, Tensor] = {}  # By slot.
        self._slots_in_flight: deque[int] = deque()
        self._receiver_error: str | None = None

    async def send(self, weights: WeightStream, bucket_bytes: int, dtype: torch.dtype) -> None:
        """Send one whole update, and wait until the engine has read it."""
        if self._connection is None:
            peer, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            peer.setblocking(True)
            self._connection = Connection(peer.detach())
        self._receiver_error = None
        try:
            try:
                with self._platform.ipc_copy_context():
                    packer = BucketPacker(weights, bucket_bytes, dtype, by_reference=True)
                    await self._send_buckets(self._connection, packer)
            finally:  # Also after a failed stream, so that the engine is ready for the next.
                self._connection.send(None)
                await self._wait_for_acks(self._connection, max_in_flight=0)
        except (EOFError, ConnectionError):
            raise EngineLost("The engine's process ended while it took new weights.") from None
        finally:  # The engine lets go of the buffers at the end of any stream, even a failed one.
            if not self._platform.keeps_shared_buffers:
                self._buffers.clear()
                self._platform.release_memory()
        if self._receiver_error:
            raise WorkerError(f"The engine refused the new weights: {self._receiver_error}")

    async def _send_buckets(self, connection: Connection, packer: BucketPacker) -> None:
        slots = cycle(range(_NUM_BUFFERS))
        while num_bytes := packer.next_buffer_bytes():
            await self._wait_for_acks(connection, max_in_flight=_NUM_BUFFERS - 1)
            slot = next(slots)
            handle = None
            if len(self._buffers.get(slot, ())) < num_bytes:
                self._buffers.pop(slot, None)  # Freed before the larger one is allocated.
                self._buffers[slot], handle = self._platform.create_shared_buffer(num_bytes)
            try:
                metadata = packer.fill(self._buffers[slot]).metadata
            except BaseException:
                del self._buffers[slot]  # The engine may never have got its handle.
                raise
            self._platform.synchronize()
            connection.send((slot, handle, metadata))
            self._slots_in_flight.append(slot)

    async def _wait_for_acks(self, connection: Connection, max_in_flight: int) -> None:
        loop = asyncio.get_running_loop()
        while len(self._slots_in_flight) > max_in_flight:
            readable = asyncio.Event()
            loop.add_reader(connection.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(connection.fileno())
            slot = self._slots_in_flight.popleft()
            must_replace_buffer, error = connection.recv()
            self._receiver_error = self._receiver_error or error
            if must_replace_buffer:
                self._buffers.pop(slot, None)  # A failed stream may have dropped it already.

    def close(self) -> None:
        """Close the sockets, and free the buffers."""
        self._listener.close()
        self._buffers.clear()
        if self._connection:
            self._connection.close()


class IpcWeightReceiver:
    """The engine's end, in each of its tensor-parallel ranks."""

    def __init__(self, address: str, platform: Platform) -> None:
        self._connection = Client(address, "AF_UNIX")
        self._platform = platform
        self._buffers: dict[int, Tensor] = {}  # By slot.
        self._regions = OpenRegions()

    def load_buckets(self, load: Callable[[list[tuple[str, Tensor]]], Any]) -> None:
        """Receive one update, and call `load` with the named tensors of each bucket.

        An error in `load` is reported to the sender, since raising it here might end the engine.
        """
        for slot, bucket in self._receive_buckets():
            references_before = count_storage_references(bucket.buffer)
            error = None
            try:
                load(bucket.unpack(self._regions))
            except Exception:
                error = traceback.format_exc(limit=-3)
            # A loader may hold one shard of a fused weight until the other comes. That buffer is then left to it.
            is_retained = count_storage_references(bucket.buffer) > references_before
            self._acknowledge(slot, is_retained=is_retained, error=error)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of one update, for a loader that copies each before it asks for the next."""
        for slot, bucket in self._receive_buckets():
            yield from bucket.unpack(self._regions)
            self._acknowledge(slot, is_retained=False, error=None)

    def _receive_buckets(self) -> Iterator[tuple[int, Bucket]]:
        with ExitStack() as stack:
            while message := self._connection.recv():
                slot, handle, metadata = message
                stack.close()
                if not any(each.region for each in metadata):  # Otherwise the sender has next to nothing to copy.
                    stack.enter_context(self._platform.ipc_copy_context())
                try:
                    if handle is not None:
                        self._buffers.pop(slot, None)
                        self._buffers[slot] = self._platform.open_shared_buffer(handle)
                except Exception as error:
                    # The sender must replace the buffer, so that the slot's next bucket comes with a handle.
                    self._connection.send(
                        (True, f"it cannot open the memory that they are in ({describe_error(error)})")
                    )
                    continue
                yield slot, Bucket(self._buffers[slot], metadata)
        self._regions.finish_update()
        if not self._platform.keeps_shared_buffers:
            self._buffers.clear()

    def _acknowledge(self, slot: int, *, is_retained: bool, error: str | None) -> None:
        self._platform.synchronize()
        if is_retained:
            del self._buffers[slot]
        self._connection.send((is_retained, error))


@cache
def get_weight_receiver(address: str, platform: Platform) -> IpcWeightReceiver:
    """Return this process's receiver for a sender's address. The first call connects it."""
    return IpcWeightReceiver(address, platform)
