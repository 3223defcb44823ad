"""Faster linear layers for inference: fused QKV and gate-up projections, and weights prepacked for the GEMM kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_like.platforms import Platform

# Sibling layers that read the same input.
_FUSABLE_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class InferenceLinears:
    """Swaps the `forward` of a model's linear layers for fused and prepacked ones, until the weights next change."""

    def __init__(self, model: nn.Module, platform: Platform) -> None:
        self._platform = platform
        self._is_prepacked = False
        self._groups: list[list[nn.Linear]] = []  # The layers of a group run as one matmul.
        for parent in model.modules():
            linears = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
            for names in _FUSABLE_PROJECTIONS:
                if all(name in linears for name in names) and len({linears[name].in_features for name in names}) == 1:
                    self._groups.append([linears.pop(name) for name in names])
            self._groups += [[linear] for linear in linears.values()]

    def prepack(self) -> None:
        """Fuse and prepack the current weights, unless that is already done."""
        if self._is_prepacked:
            return
        for group in self._groups:
            if len(group) > 1:
                fused = _FusedLinear(group, self._platform)
                for index, linear in enumerate(group):
                    vars(linear)["forward"] = partial(fused.forward, index)
            elif matmul := self._platform.prepack_linear(group[0].weight, group[0].bias):
                vars(group[0])["forward"] = matmul
        self._is_prepacked = True

    def restore(self) -> None:
        """Give every layer its ordinary `forward` back, and so drop the prepacked weights."""
        for group in self._groups:
            for linear in group:
                vars(linear).pop("forward", None)
        self._is_prepacked = False


class _FusedLinear:
    """Layers that read the same input, as one matmul. The first layer to be called computes the outputs of all."""

    def __init__(self, group: list[nn.Linear], platform: Platform) -> None:
        self._output_sizes = [len(linear.weight) for linear in group]
        weight = torch.cat([linear.weight for linear in group])
        biases: list[Any] = [linear.bias for linear in group]
        bias = None
        if any(each is not None for each in biases):
            sized_biases = zip(biases, self._output_sizes, strict=True)
            bias = torch.cat([weight.new_zeros(size) if each is None else each for each, size in sized_biases])
        for linear, rows in zip(group, weight.split(self._output_sizes), strict=True):
            linear.weight.data = rows  # A view, so that the weights are not held twice.
        self._matmul: Callable[[Tensor], Tensor]
        self._matmul = platform.prepack_linear(weight, bias) or partial(F.linear, weight=weight, bias=bias)
        self._last_input: Tensor | None = None
        self._unclaimed_outputs: dict[int, Tensor] = {}

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        """Return the output of the group's layer at `index`: `[..., in_features]` to `[..., out_features]`."""
        if inputs is not self._last_input or index not in self._unclaimed_outputs:
            outputs = self._matmul(inputs).split_with_sizes(self._output_sizes, -1)
            self._unclaimed_outputs = dict(enumerate(outputs))
        output = self._unclaimed_outputs.pop(index)
        self._last_input = inputs if self._unclaimed_outputs else None
        return output
