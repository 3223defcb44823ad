"""Linear layers whose weights stay as they are until the next update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_like.platforms import Platform

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class FrozenLinears:
    def __init__(self, model: nn.Module, platform: Platform) -> None:
        self._platform, self._is_frozen = platform, False
        self._groups: list[list[nn.Linear]] = []
        for parent in model.modules():
            own = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
            for names in _SAME_INPUT:
                if len({own[name].in_features if name in own else name for name in names}) == 1:
                    self._groups.append([own.pop(name) for name in names])
            self._groups += [[linear] for linear in own.values()]

    def freeze(self) -> None:
        for group in () if self._is_frozen else self._groups:
            if len(group) > 1:
                joint = _Joint(group, self._platform)
                for number, linear in enumerate(group):
                    vars(linear)["forward"] = partial(joint.part, number)
            elif product := self._platform.frozen_linear(group[0].weight, group[0].bias):
                vars(group[0])["forward"] = product
        self._is_frozen = True

    def thaw(self) -> None:
        for linear in (linear for group in self._groups for linear in group):
            vars(linear).pop("forward", None)
        self._is_frozen = False


class _Joint:
    """Layers that read one input, as one product. The first to be called computes all, and the others take theirs."""

    def __init__(self, group: list[nn.Linear], platform: Platform) -> None:
        self._sizes, weight = [len(linear.weight) for linear in group], torch.cat([each.weight for each in group])
        biases: list[Any] = [linear.bias for linear in group]
        filled = [weight.new_zeros(size) if own is None else own for own, size in zip(biases, self._sizes, strict=True)]
        bias = None if all(own is None for own in biases) else torch.cat(filled)
        for linear, rows in zip(group, weight.split(self._sizes), strict=True):
            linear.weight.data = rows
        self._product: Callable[[Tensor], Tensor]
        self._product = platform.frozen_linear(weight, bias) or partial(F.linear, weight=weight, bias=bias)
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, number: int, inputs: Tensor) -> Tensor:
        if inputs is not self._input or number not in self._parts:
            self._input, self._parts = inputs, dict(enumerate(self._product(inputs).split_with_sizes(self._sizes, -1)))
        output = self._parts.pop(number)
        self._input = inputs if self._parts else None
        return output
