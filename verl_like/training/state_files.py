"""Reading a distributed checkpoint without running any code in it, and without a process group."""

import os
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from verl_like.errors import UserError

# What the index is made of. Megatron's own writer adds its plans, which are dataclasses too.
_DATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|planner):_?[A-Z]\w+|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:Size|torch\.serialization:_get_layout|pathlib(\._local)?:PosixPath|megatron\.[\w.]+:MCore(Metadata|SavePlan)"
)


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _DATA_CLASSES.fullmatch(f"{module}:{name}")):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


def _read_index(directory: Path) -> Any:
    try:
        with (directory / ".metadata").open("rb") as file:
            return _IndexReader(file).load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{directory} is no distributed checkpoint that can be read: {error}.") from None


@contextmanager
def data_only(directory: Path) -> Iterator[None]:
    """Around torch's or Megatron's load. Both would unpickle whatever the files name."""
    _read_index(directory)
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        try:
            yield
        except (pickle.UnpicklingError, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            if not isinstance(cause, pickle.UnpicklingError):
                raise
            raise UserError(f"{directory} is no distributed checkpoint of plain data: it names code to run.") from None


class StateFiles:
    """Each tensor whole, whatever the shards in which it was saved."""

    def __init__(self, directory: Path) -> None:
        index = _read_index(directory)
        self._reader = dcp.FileSystemReader(directory)
        self._reader.set_up_storage_reader(index, True)
        self._entries = {k: v for k, v in index.state_dict_metadata.items() if isinstance(v, TensorStorageMetadata)}
        self.shapes = {key: entry.size for key, entry in self._entries.items()}

    def read(self, key: str, at: Sequence[int] = ()) -> Tensor:
        """`at` indexes its first dimensions."""
        entry, rest = self._entries[key], self.shapes[key][len(at) :]
        box = ChunkStorageMetadata(torch.Size([*at, *[0] * len(rest)]), torch.Size([*[1] * len(at), *rest]))
        target = torch.zeros(box.sizes, dtype=entry.properties.dtype, device="cpu")
        plan = dcp.LoadPlan(create_read_items_for_chunk_list(key, entry, [box]))
        self._reader.read_data(plan, _Into(target)).wait()
        return target.view(rest)


class _Into(dcp.DefaultLoadPlanner):
    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._target
