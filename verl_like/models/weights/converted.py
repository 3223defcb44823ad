"""Reads files that name or lay out their weights otherwise than the model's modules do, one weight at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.transformers_weights import StoredKeys
from verl_like.models.weights.names import stacked_expert_names, unstack_experts


class ConvertedWeights:
    """Transformers' conversions of a model's stored tensors, each run only when one of its weights is read.

    `shapes` has the weights that the files give, by their names in a weight stream.
    """

    def __init__(self, skeleton: Any, stored_shapes: Mapping[str, Sequence[int]]) -> None:
        self._stacked = stacked_expert_names(skeleton)
        self._conversions = StoredKeys(skeleton).plan_conversions(stored_shapes)
        self.shapes: dict[str, torch.Size] = {}
        self._conversion_indices: dict[str, int] = {}
        for index in range(len(self._conversions)):
            for name, weight in self._run(index, lambda key: torch.empty(stored_shapes[key], device="meta")).items():
                self.shapes[name], self._conversion_indices[name] = weight.shape, index

    def build_reader(self, load: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
        """Return the function from a weight's name to its value. `load` gives the tensor of a stored key."""
        # Two are kept, since a layer's experts are two stacks, which a caller may read expert by expert.
        run = lru_cache(2)(lambda index: self._run(index, load))
        return lambda name: run(self._conversion_indices[name])[name]

    def _run(self, index: int, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for name, weight in self._conversions[index].run(load).items():
            weights.update(unstack_experts(name, weight) if name in self._stacked else {name: weight})
        return weights
