"""The `files` transport of a disaggregated weight sync: a safetensors file for each bucket, where both pools see it."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from verl_like.errors import WorkerError
from verl_like.rollout.transports.buckets import Bucket
from verl_like.rollout.transports.buffers import BufferRing
from verl_like.rollout.transports.disaggregated import WeightSender


class FileSender(WeightSender):
    """A trainer rank's end, which writes on a thread."""

    def __init__(self, directory: Path, rank: int, num_senders: int) -> None:
        super().__init__(rank, num_senders)
        self._directory = directory
        self._buffers = BufferRing(self._num_buffers, torch.device("cpu"))
        self._writer = ThreadPoolExecutor(1)

    def _start_update(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)

    def _get_free_buffer(self, num_bytes: int) -> Tensor:
        return self._buffers.take(num_bytes).buffer

    def _send_bucket(self, number: int, bucket: Bucket) -> None:
        if bucket.metadata:
            self._buffers.latest.wait_until_free = self._writer.submit(self._write_file, number, bucket).result
        else:
            self._write_file(number, bucket)

    def _finish_update(self) -> None:
        self._buffers.release()

    def _write_file(self, number: int, bucket: Bucket) -> None:
        path = _name_file(self._directory, number)
        partial_path = path.with_suffix(".part")  # A receiver must never see half a file.
        safetensors.torch.save_file(dict(bucket.unpack()), partial_path)
        partial_path.rename(path)


class FileReceiver:
    """An engine rank's end. The files are memory-mapped, so the ranks of a node share one read of each."""

    def __init__(self, directory: Path, timeout: float) -> None:
        self._directory, self._timeout = directory, timeout
        self._bucket_numbers = count()

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        while tensors := safetensors.torch.load_file(self._wait_for_next_file()):
            yield from tensors.items()

    def _wait_for_next_file(self) -> Path:
        path = _name_file(self._directory, next(self._bucket_numbers))
        deadline = time.monotonic() + self._timeout
        while not path.exists():
            if time.monotonic() > deadline:
                raise WorkerError(f"{path} did not appear. Both pools must see trainer.default_local_dir.")
            time.sleep(0.01)
        return path


def _name_file(directory: Path, number: int) -> Path:
    return directory / f"{number}.safetensors"
