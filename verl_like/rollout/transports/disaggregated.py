"""Weight sync for disaggregated rollout: from rank 0 of the trainer's pool to every rank of another pool."""

import json
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.errors import WorkerError
from verl_like.platforms import Platform
from verl_like.rollout.transports.buckets import Bucket, BucketPacker, TensorMetadata

_MAX_BUCKETS_IN_FLIGHT = 2  # One is filled while the other is sent.


class WeightTransport(Protocol):
    """One rank's end of a channel that carries weight updates between two pools."""

    def send(self, packer: BucketPacker) -> None:
        """On the sender: send one whole update."""

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """On a receiver: yield one whole update. A tensor is valid only until the next is asked for."""


class BroadcastTransport:
    """Sends weights by broadcast, over a process group of its own in which the sender is rank 0.

    Each bucket's metadata goes ahead of it through the store. Empty metadata ends an update.
    """

    def __init__(self, platform: Platform, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._receiver_ranks = range(1, world_size)
        self._group, self._device = platform.process_group(
            dist.PrefixStore("group", store), rank, world_size, timedelta(seconds=timeout)
        )

    def send(self, packer: BucketPacker) -> None:
        in_flight: deque[tuple[Tensor, Any]] = deque()
        while num_bytes := packer.next_buffer_bytes():
            buffer = None
            if len(in_flight) == _MAX_BUCKETS_IN_FLIGHT:
                buffer, work = in_flight.popleft()
                work.wait()
            bucket = packer.fill(_reuse_or_allocate(buffer, num_bytes, self._device))
            self._send_metadata(bucket.metadata)
            in_flight.append((bucket.buffer, self._group.broadcast(bucket.buffer[: bucket.used_bytes], 0)))
        self._send_metadata([])
        for _, work in in_flight:
            work.wait()

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        buffer = None
        while metadata := self._receive_metadata():
            buffer = _reuse_or_allocate(buffer, metadata[-1].end, self._device)
            bucket = Bucket(buffer, metadata)
            self._group.broadcast(buffer[: bucket.used_bytes], 0).wait()
            yield from bucket.unpack()

    def _send_metadata(self, metadata: list[TensorMetadata]) -> None:
        message = json.dumps(metadata, default=str)
        for rank in self._receiver_ranks:
            self._store.queue_push(f"metadata/{rank}", message)

    def _receive_metadata(self) -> list[TensorMetadata]:
        message = self._store.queue_pop(f"metadata/{self._rank}", True)
        return [
            TensorMetadata(name, getattr(torch, dtype.removeprefix("torch.")), shape, offset)
            for name, dtype, shape, offset in json.loads(message)
        ]


class FileTransport:
    """Sends weights as numbered safetensors files, in a directory that both pools see. An empty one ends an update."""

    def __init__(self, directory: Path, timeout: float) -> None:
        self._directory = directory
        self._timeout = timeout
        self._file_numbers = count()

    def send(self, packer: BucketPacker) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        in_flight: deque[tuple[Tensor, Future[None]]] = deque()
        with ThreadPoolExecutor(1) as writer:
            while num_bytes := packer.next_buffer_bytes():
                buffer = None
                if len(in_flight) == _MAX_BUCKETS_IN_FLIGHT:
                    buffer, written = in_flight.popleft()
                    written.result()
                bucket = packer.fill(_reuse_or_allocate(buffer, num_bytes, torch.device("cpu")))
                in_flight.append((bucket.buffer, writer.submit(self._write_file, dict(bucket.unpack()))))
        for _, written in in_flight:
            written.result()
        self._write_file({})

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        while tensors := safetensors.torch.load_file(self._wait_for_next_file()):
            yield from tensors.items()

    def _write_file(self, tensors: dict[str, Tensor]) -> None:
        path = self._take_next_path()
        partial_path = path.with_suffix(".part")  # A receiver must never see half a file.
        safetensors.torch.save_file(tensors, partial_path)
        partial_path.rename(path)

    def _wait_for_next_file(self) -> Path:
        path = self._take_next_path()
        deadline = time.monotonic() + self._timeout
        while not path.exists():
            if time.monotonic() > deadline:
                raise WorkerError(f"{path} did not appear. Both pools must see trainer.default_local_dir.")
            time.sleep(0.01)
        return path

    def _take_next_path(self) -> Path:
        return self._directory / f"{next(self._file_numbers)}.safetensors"


def _reuse_or_allocate(buffer: Tensor | None, num_bytes: int, device: torch.device) -> Tensor:
    if buffer is not None and len(buffer) >= num_bytes:
        return buffer
    return torch.empty(num_bytes, dtype=torch.uint8, device=device)
