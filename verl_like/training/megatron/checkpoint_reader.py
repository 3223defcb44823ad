"""Reads Hugging Face weights from a distributed checkpoint of Megatron's. It does not import Megatron."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from verl_like.errors import UserError
from verl_like.training.dcp_reader import DcpReader
from verl_like.training.megatron.hf_layout import HfLayout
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
        self._text_config = hf_config = skeleton.config.get_text_config()
        self._directory = directory
        self._reader = DcpReader(directory)
        self._layout = HfLayout(skeleton)
        self._stored: dict[str, _StoredWeight] = {}  # By the name of each part in it.
        for key, shape in self._reader.shapes.items():
            master_key = _MASTER_WEIGHT_PREFIX + key
            key_to_read = master_key if master_weights and master_key in self._reader.shapes else key
            for name, stack_index in _unstack(key, shape):
                if mapping := find_mapping(name, first_layer=0, is_mla=hasattr(hf_config, "kv_lora_rank")):
                    self._stored |= dict.fromkeys(mapping.hf_names(), _StoredWeight(key_to_read, stack_index, mapping))

    def __contains__(self, name: str) -> bool:
        if name in self._layout.vision_shapes:
            return name in self._reader.shapes
        return all(part in self._stored for part in self._layout.part_names([name]))

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the named weights. A fused weight is read once for all of its parts that are named consecutively."""
        text_names = []
        for name in names:
            if name not in self:
                raise UserError(f"{self._directory} has no weight for {name}, so it is of another model.")
            if name in self._layout.vision_shapes:
                yield name, self._reader.read(name)
            else:
                text_names.append(name)
        yield from self._layout.join(self._read_parts(self._layout.part_names(text_names)))

    def _read_parts(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for stored, group in groupby(names, self._stored.__getitem__):
            parts = self._read_and_unfuse(stored)
            yield from ((name, parts[name]) for name in group)

    def _read_and_unfuse(self, stored: _StoredWeight) -> dict[str, Tensor]:
        fused = self._reader.read(stored.key, stored.stack_index)
        names, partition = stored.mapping.hf_names(), stored.mapping.partition
        shapes = [self._layout.part_shapes[name] for name in names]
        num_rows = sum(shape[0] for shape in shapes)
        rows_match = len(fused) >= num_rows if partition is Partition.VOCAB else len(fused) == num_rows
        if not rows_match or fused.shape[1:] != shapes[0][1:]:
            raise UserError(f"{self._directory} has {stored.key} in another shape than this model's.")
        return dict(zip(names, megatron_to_hf(partition, [fused], shapes, self._text_config), strict=True))


def _unstack(key: str, shape: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each weight of a stored tensor: its name in a single-rank Megatron model, and its index in the tensor."""
    stackings = [(pattern, template) for pattern, template in _STACKED_KEYS if pattern.search(key)]
    for stack_index in product(*map(range, shape[: len(stackings)])):
        name = key
        for (pattern, template), position in zip(stackings, stack_index, strict=True):
            name = pattern.sub(template.format(position), name)
        yield name, stack_index
