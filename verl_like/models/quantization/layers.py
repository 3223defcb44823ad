"""Modules that compute with quantized weights, and hold no dequantized copy from the forward to the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from verl_like.models.weights.names import QUANTIZED_SUFFIX


class WeightFormat(Protocol):
    """A way to pack a matrix, with its scales, into one 2-D tensor.

    That tensor's bytes are viewed as the compute dtype, so that FSDP, offloading and weight streams move them as they
    move any frozen weight, with no cast.
    """

    def packed_shape(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, int] | None:
        """Return the shape of a packed matrix, or None if the format cannot hold one of this shape."""

    def quantize(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        """Pack one matrix."""

    def dequantize(self, packed: Tensor, shape: Sequence[int]) -> Tensor:
        """Unpack consecutive matrices of this shape, to `[num_matrices, rows, columns]` in the dtype of `packed`."""

    def linear(self, inputs: Tensor, packed: Tensor, shape: Sequence[int]) -> Tensor:
        """Compute `inputs @ matrix.T`."""


class QuantizedLinear(nn.Linear):
    """A linear layer whose parameter is `weight_quantized`. `convert` makes one of a plain layer, in place."""

    weight_format: WeightFormat
    weight_quantized: nn.Parameter

    @classmethod
    def convert(cls, linear: Any, weight_format: WeightFormat) -> None:
        """Change the class of a layer whose weight has been replaced, so that every reference to it stays valid."""
        vars(linear).pop("forward", None)  # A platform's kernel for float weights.
        linear.__class__ = cls
        linear.weight_format = weight_format

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantized copy, for a model that reads the weight and does not call the layer."""
        return self.weight_format.dequantize(self.weight_quantized, (self.out_features, self.in_features))[0]

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.weight_format.linear(inputs, self.weight_quantized, (self.out_features, self.in_features))
        return outputs if self.bias is None else outputs + self.bias


@dataclass(frozen=True, kw_only=True)
class LinearWeight:
    """A linear layer's weight, or a stack of one for each expert."""

    module: nn.Module
    attribute: str
    shape: torch.Size
    matrix_shape: torch.Size  # Of what is quantized at once: an expert's matrix, or one projection of it.
    stream_names: list[str]  # Its name in a weight stream, or those of its experts' projections.


class DequantizingForward:
    """The `forward` of any other module, such as fused experts, which has its float weights only during the call.

    With gradients, the call runs again in the backward pass, since autograd would otherwise save those weights.
    """

    def __init__(self, forward: Callable[..., Any], weights: list[LinearWeight], weight_format: WeightFormat) -> None:
        self._forward, self._weights, self._format = forward, weights, weight_format

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return checkpoint(self._run, *args, use_reentrant=False, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        parameters = [nn.Parameter(self._dequantize(weight), requires_grad=False) for weight in self._weights]
        for weight, parameter in zip(self._weights, parameters, strict=True):
            setattr(weight.module, weight.attribute, parameter)
        try:
            return self._forward(*args, **kwargs)
        finally:
            for weight in self._weights:
                delattr(weight.module, weight.attribute)

    def _dequantize(self, weight: LinearWeight) -> Tensor:
        packed = getattr(weight.module, weight.attribute + QUANTIZED_SUFFIX)
        if isinstance(packed, DTensor):  # Under expert parallelism a rank has only its own experts.
            packed = packed.to_local()
        return self._format.dequantize(packed, weight.matrix_shape).view(-1, *weight.shape[1:])
