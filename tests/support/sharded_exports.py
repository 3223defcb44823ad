"""Has ranks export a tiny model as they would a large one: from every rank, in many rounds and files."""

import os
import threading

import safetensors.torch
import torch.distributed as dist

from verl_like.cluster import broadcast
from verl_like.models.weights import writer
from verl_like.training import checkpoint_writer

SMALL_FILE_BYTES = 2**14


class SmallExportFiles:
    """A worker that makes its rank's export files small while it lives, and can disturb their writing."""

    def __init__(self, platform):
        self._before = writer.MAX_EXPORT_FILE_BYTES, safetensors.torch.save_file, checkpoint_writer.COPY_HEADROOM
        self._may_write = threading.Event()
        self._fault = None
        self._written = []
        writer.MAX_EXPORT_FILE_BYTES, safetensors.torch.save_file = SMALL_FILE_BYTES, self._save_file

    def _save_file(self, tensors, *arguments):
        if self._fault == "full disk":
            raise OSError("No space left on device")
        if self._fault == "stall":
            self._may_write.wait()
        self._written += tensors
        self._before[1](tensors, *arguments)

    @broadcast
    def disturb(self, rank, fault):
        """Give one rank a `full disk`, a `stall` or `no room` to stage, and end any earlier fault."""
        self._fault = fault if dist.get_rank() == rank else None
        self._may_write.clear() if self._fault == "stall" else self._may_write.set()
        checkpoint_writer.COPY_HEADROOM = 2**60 if fault == "no room" else self._before[2]

    @broadcast
    def take_written(self):
        """Return the names of the tensors that this rank has written since the last call."""
        written, self._written = self._written, []
        return written

    @broadcast
    def process_id(self):
        return os.getpid()

    def close(self):
        self._may_write.set()
        writer.MAX_EXPORT_FILE_BYTES, safetensors.torch.save_file, checkpoint_writer.COPY_HEADROOM = self._before
