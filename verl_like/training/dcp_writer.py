"""Writes a rank's part of a torch distributed checkpoint (DCP), in files of a bounded size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from verl_like.compat.torch import extend_dcp_file_prefix

MAX_STATE_FILE_BYTES = 2**30


def save_dcp(state: dict[str, Any], directory: Path, planner: Any, process_group: Any) -> list[Path]:
    """Run `dcp.save`, and return the data files that this rank wrote. They are flushed to disk."""
    storage = _BoundedFileWriter(directory)
    storage.fs = file_system = _RecordingFileSystem()
    dcp.save(state, storage_writer=storage, planner=planner, process_group=process_group)
    return [path for path in file_system.opened if path.suffix == ".distcp"]


class _RecordingFileSystem(FileSystem):
    """Remembers the files that it opens. To find them later, every rank would have to list every rank's."""

    def __init__(self) -> None:
        self.opened: list[Path] = []

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        self.opened.append(Path(path))
        with super().create_stream(path, mode) as stream:
            yield stream


class _BoundedFileWriter(dcp.FileSystemWriter):
    """Writes files of a bounded size, because torch keeps a host copy of each tensor until its file is closed."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, per_thread_copy_ahead=0)  # Copying ahead would pin memory, and keep it.

    def write_data(self, plan: Any, planner: Any) -> Any:
        results = []
        for index, items in enumerate(_split_into_files(plan.items)):
            file_plan = extend_dcp_file_prefix(replace(plan, items=items), f"{index}_" if index else "")
            results += super().write_data(file_plan, planner).wait()
        written = torch.futures.Future[Any]()
        written.set_result(results)
        return written


def _split_into_files(write_items: list[Any]) -> list[list[Any]]:
    files: list[list[Any]] = [[]]
    file_bytes = 0
    for item in write_items:
        data = item.tensor_data
        item_bytes = math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0
        if files[-1] and file_bytes + item_bytes > MAX_STATE_FILE_BYTES:
            files.append([])
            file_bytes = 0
        files[-1].append(item)
        file_bytes += item_bytes
    return files
