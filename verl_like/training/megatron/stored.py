"""The weights in a distributed checkpoint of Megatron's, under Hugging Face's names. This needs no Megatron."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any

from torch import Tensor

from verl_like.errors import UserError
from verl_like.models.weights.names import weight_shapes
from verl_like.training.megatron.mapping import Join, Match, from_shards, match
from verl_like.training.state_files import StateFiles

_MASTER = "optimizer.state.param."
# Megatron stacks these along leading dimensions: the layers, if all are alike, and then a layer's experts.
_STACKED = (
    (re.compile(r"^decoder\.layers\.(?!\d)"), "decoder.layers.{}."),
    (re.compile(r"(?<=mlp\.experts\.)experts\."), "local_experts.{}."),
)


class StoredWeights:
    """A checkpoint's weights. With `masters`, the optimizer's float32 copy of each that has one."""

    def __init__(self, directory: Path, skeleton: Any, masters: bool = False) -> None:
        self._directory, self._files, self._shapes = directory, StateFiles(directory), weight_shapes(skeleton)
        config, shapes = skeleton.config, self._files.shapes
        self._key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self._places: dict[str, tuple[str, tuple[int, ...], Match]] = {}
        for key in shapes:
            for name, at in _unstacked(key, shapes[key]):
                if found := match(name, 0, hasattr(config, "kv_lora_rank")):
                    stored = _MASTER + key if masters and _MASTER + key in shapes else key
                    self._places |= dict.fromkeys(found.names(), (stored, at, found))

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """A fused weight is read once for all its parts that are asked for in a row."""
        for place, same in groupby(names, self._places.get):
            parts = list(same)
            if place is None:
                raise UserError(f"{self._directory} has no weight for {parts[0]}, so it is of another model.")
            key, at, found = place
            whole, shapes = self._files.read(key, at), [self._shapes[each] for each in found.names()]
            rows = sum(shape[0] for shape in shapes)
            has_rows = len(whole) >= rows if found.join is Join.WORDS else len(whole) == rows
            if not has_rows or whole.shape[1:] != shapes[0][1:]:
                raise UserError(f"{self._directory} has {key} in another shape than this model's.")
            tensors = dict(zip(found.names(), from_shards(found.join, [whole], shapes, self._key_heads), strict=True))
            yield from ((name, tensors[name]) for name in parts)


def _unstacked(key: str, shape: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name that each weight in a stored tensor has in a model on one rank, with its index."""
    stacked = [(pattern, form) for pattern, form in _STACKED if pattern.search(key)]
    for at in product(*map(range, shape[: len(stacked)])):
        name = key
        for (pattern, form), number in zip(stacked, at, strict=True):
            name = pattern.sub(form.format(number), name)
        yield name, at
