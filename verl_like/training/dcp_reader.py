"""Reads a torch distributed checkpoint (DCP) without running any code that it names, and without a process group."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from verl_like.compat.torch import read_dcp_metadata
from verl_like.errors import UserError

# These make every `torch.load` use `weights_only=True`. None unsets a variable.
_WEIGHTS_ONLY_ENVIRONMENT = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": None}


@contextmanager
def weights_only_loading(directory: Path) -> Iterator[None]:
    """Refuse a checkpoint that names code, during torch's or Megatron's load. Both would unpickle anything."""
    _read_metadata(directory)
    previous = {name: os.environ.get(name) for name in _WEIGHTS_ONLY_ENVIRONMENT}
    _update_environment(_WEIGHTS_ONLY_ENVIRONMENT)
    try:
        yield
    except (pickle.UnpicklingError, dcp.CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        if not isinstance(cause, pickle.UnpicklingError):
            raise
        raise UserError(f"{directory} is no distributed checkpoint of plain data: it names code to run.") from None
    finally:
        _update_environment(previous)


class DcpReader:
    """Reads full tensors from a distributed checkpoint, however they were sharded. `shapes` lists them by key."""

    def __init__(self, directory: Path) -> None:
        metadata = _read_metadata(directory)
        self._reader = dcp.FileSystemReader(directory)
        self._reader.set_up_storage_reader(metadata, True)
        self._entries = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        self.shapes = {key: entry.size for key, entry in self._entries.items()}

    def read(self, key: str, index: Sequence[int] = ()) -> Tensor:
        """Read `tensor[index]` to the host, where `index` addresses the leading dimensions."""
        entry = self._entries[key]
        shape = entry.size[len(index) :]
        chunk = ChunkStorageMetadata(
            offsets=torch.Size([*index, *[0] * len(shape)]), sizes=torch.Size([*[1] * len(index), *shape])
        )
        target = torch.zeros(chunk.sizes, dtype=entry.properties.dtype, device="cpu")
        plan = dcp.LoadPlan(create_read_items_for_chunk_list(key, entry, [chunk]))
        self._reader.read_data(plan, _SingleTensorPlanner(target)).wait()
        return target.view(shape)


class _SingleTensorPlanner(dcp.DefaultLoadPlanner):
    """Directs every read into one tensor."""

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._target


def _read_metadata(directory: Path) -> Any:
    try:
        return read_dcp_metadata(directory)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{directory} is no distributed checkpoint that can be read: {error}.") from None


def _update_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
