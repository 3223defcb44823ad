"""Chooses the weights of a model to quantize, replaces them, and converts weight streams to and from their format."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.models.layer_kinds import find_selectors, is_inside, is_linear
from verl_like.models.quantization.layers import DequantizingForward, LinearWeight, QuantizedLinear, WeightFormat
from verl_like.models.quantization.nf4 import NF4
from verl_like.models.weights.names import QUANTIZED_SUFFIX, stacked_expert_names, unstack_experts
from verl_like.models.wrapper import find_decoder_layers

BASE_FORMATS = {"nf4": NF4()}
"""The formats of a LoRA adapter's base, by the value of `model.quantization`."""


def find_linear_weights(model: Any) -> dict[str, LinearWeight]:
    """Return the weights that may be quantized, by name: those of the decoder layers' linear layers and experts.

    That leaves out embeddings, heads, norms, routers, indexers and a vision tower. The model has no LoRA layers yet.
    """
    in_layers = {module for layer in find_decoder_layers(model) for module in layer.modules()}
    selectors, stacked = find_selectors(model), stacked_expert_names(model)
    weights = {}
    for path, module in model.named_modules():
        is_experts = path.endswith("experts") or type(module).__name__.endswith("Experts")
        if module not in in_layers or not (is_linear(module) or is_experts) or is_inside(path, selectors):
            continue
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.ndim != (2 if is_linear(module) else 3):
                continue
            name, meta = f"{path}.{attribute}", torch.empty(parameter.shape, device="meta")
            parts = dict(unstack_experts(name, meta)) if name in stacked else {name: meta}
            weights[name] = LinearWeight(
                module=module,
                attribute=attribute,
                shape=parameter.shape,
                matrix_shape=next(iter(parts.values())).shape[-2:],
                stream_names=list(parts),
            )
    return weights


class QuantizedWeights:
    """Those of a model's `weights` that a format can hold. Each keeps its name in weight streams."""

    def __init__(self, weights: Mapping[str, LinearWeight], weight_format: WeightFormat, dtype: torch.dtype) -> None:
        self._format, self._dtype = weight_format, dtype
        self._weights = {
            name: weight for name, weight in weights.items() if weight_format.packed_shape(weight.matrix_shape, dtype)
        }
        self._by_stream_name = {name: weight for weight in self._weights.values() for name in weight.stream_names}

    def __contains__(self, stream_name: str) -> bool:
        return stream_name in self._by_stream_name

    def replace_parameters(self) -> None:
        """Replace each float parameter with a packed one on the meta device. Tied parameters stay tied."""
        replacements: dict[Tensor, nn.Parameter] = {}
        for weight in self._weights.values():
            module = weight.module
            packed_shape = self._format.packed_shape(weight.matrix_shape, self._dtype)
            assert packed_shape
            rows = packed_shape[0] * weight.shape[-2] // weight.matrix_shape[0]
            packed = torch.empty(*weight.shape[:-2], rows, packed_shape[1], dtype=self._dtype, device="meta")
            parameter = replacements.setdefault(getattr(module, weight.attribute), nn.Parameter(packed, False))
            delattr(module, weight.attribute)
            setattr(module, weight.attribute + QUANTIZED_SUFFIX, parameter)
            if type(module) is nn.Linear:
                QuantizedLinear.convert(module, self._format)

    def wrap_forwards(self, model: nn.Module) -> None:
        """Make the modules other than plain linear layers dequantize their weights. Replace no `forward` after this."""
        by_path: dict[str, list[LinearWeight]] = {}
        for name, weight in self._weights.items():
            if not isinstance(weight.module, QuantizedLinear):
                by_path.setdefault(name.rpartition(".")[0], []).append(weight)
        for path, weights in by_path.items():
            outermost = model.get_submodule(path)  # The LoRA layer, if there is one, which reads the weights too.
            outermost.forward = DequantizingForward(outermost.forward, weights, self._format)

    def quantize(self, weights: Iterable[tuple[str, Tensor]], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Pack the weights of a stream on the device, one matrix at a time. Its other tensors pass unchanged."""
        for name, tensor in weights:
            if name not in self:
                yield name, tensor
            elif tensor.ndim == 2:
                yield name, self._format.quantize(tensor.to(device), self._dtype)
            else:
                yield name, torch.stack([self._format.quantize(matrix.to(device), self._dtype) for matrix in tensor])

    def dequantize(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Unpack the weights of a stream, to the values that the model computes with."""
        for name, tensor in weights:
            if weight := self._by_stream_name.get(name):
                matrices = self._format.dequantize(tensor, weight.matrix_shape)
                yield name, matrices[0] if tensor.ndim == 2 else matrices
            else:
                yield name, tensor
