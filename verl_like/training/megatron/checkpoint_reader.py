"""Reads Hugging Face weights from a distributed checkpoint of Megatron's. It does not import Megatron."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from verl_like.errors import UserError
from verl_like.models.weights.names import weight_shapes
from verl_like.parallel.dims import get_num_kv_heads
from verl_like.training.dcp_reader import DcpReader
from verl_like.training.megatron.mapping import Partition, WeightMapping, find_mapping, megatron_to_hf

_MASTER_WEIGHT_PREFIX = "optimizer.state.param."
# Megatron stacks weights along leading dimensions: the layers, if all are alike, and then a layer's experts. Each pair
# is the pattern of a stacked key, and what replaces it in the name of one weight.
_STACKED_KEYS = (
    (re.compile(r"^decoder\.layers\.(?!\d)"), "decoder.layers.{}."),
    (re.compile(r"(?<=mlp\.experts\.)experts\."), "local_experts.{}."),
)


class _StoredWeight(NamedTuple):
    """Where a checkpoint has one Megatron weight."""

    key: str
    stack_index: tuple[int, ...]
    mapping: WeightMapping


class MegatronCheckpointReader:
    """The weights of a checkpoint, by their Hugging Face names.

    With `master_weights`, it reads the optimizer's float32 copy of each weight that has one.
    """

    def __init__(self, directory: Path, skeleton: Any, master_weights: bool = False) -> None:
        hf_config = skeleton.config
        self._directory = directory
        self._reader = DcpReader(directory)
        self._hf_shapes = weight_shapes(skeleton)
        self._num_kv_heads = get_num_kv_heads(hf_config)
        self._stored: dict[str, _StoredWeight] = {}
        for key, shape in self._reader.shapes.items():
            master_key = _MASTER_WEIGHT_PREFIX + key
            key_to_read = master_key if master_weights and master_key in self._reader.shapes else key
            for name, stack_index in _unstack(key, shape):
                if mapping := find_mapping(name, first_layer=0, is_mla=hasattr(hf_config, "kv_lora_rank")):
                    self._stored |= dict.fromkeys(mapping.hf_names(), _StoredWeight(key_to_read, stack_index, mapping))

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the named weights. A fused weight is read once for all of its parts that are named consecutively."""
        for stored, group in groupby(names, self._stored.get):
            group_names = list(group)
            if stored is None:
                raise UserError(f"{self._directory} has no weight for {group_names[0]}, so it is of another model.")
            weights = self._read_and_unfuse(stored)
            yield from ((name, weights[name]) for name in group_names)

    def _read_and_unfuse(self, stored: _StoredWeight) -> dict[str, Tensor]:
        fused = self._reader.read(stored.key, stored.stack_index)
        names, partition = stored.mapping.hf_names(), stored.mapping.partition
        shapes = [self._hf_shapes[name] for name in names]
        num_rows = sum(shape[0] for shape in shapes)
        rows_match = len(fused) >= num_rows if partition is Partition.VOCAB else len(fused) == num_rows
        if not rows_match or fused.shape[1:] != shapes[0][1:]:
            raise UserError(f"{self._directory} has {stored.key} in another shape than this model's.")
        return dict(zip(names, megatron_to_hf(partition, [fused], shapes, self._num_kv_heads), strict=True))


def _unstack(key: str, shape: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each weight of a stored tensor: its name in a single-rank Megatron model, and its index in the tensor."""
    stackings = [(pattern, template) for pattern, template in _STACKED_KEYS if pattern.search(key)]
    for stack_index in product(*map(range, shape[: len(stackings)])):
        name = key
        for (pattern, template), position in zip(stackings, stack_index, strict=True):
            name = pattern.sub(template.format(position), name)
        yield name, stack_index
