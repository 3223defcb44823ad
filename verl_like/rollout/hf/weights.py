"""The built-in engine's weights: allocating, loading and freeing them, with LoRA, QLoRA or FP8."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.lora.base import adapt_meta_model, get_shared_base
from verl_like.models.quantization.fp8 import FP8
from verl_like.models.quantization.weights import QuantizedWeights, find_linear_weights
from verl_like.models.weights.dummy import replace_parameters
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import WeightIndex, unique_state_dict, weight_shapes, weight_views
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.cpu.weight_copy import copy_weight
from verl_like.platforms.fp8 import has_fp8_matmul, round_rows
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.buckets import WeightStream, validate_weights


class EngineWeights:
    """Owns the parameters of an engine's model. They can run a forward pass from the start, until `free`."""

    def __init__(self, wrapper: HFModelWrapper, spec: RolloutSpec) -> None:
        self._model = wrapper.model
        dtype = wrapper.platform.compute_dtype(spec.dtype)
        wrapper.init_empty_weights(dtype, trainable=False)
        wrapper.cast_matrix_buffers(dtype)
        self._loader: _MergedLoader | _QLoraLoader
        if spec.adapter and spec.adapter.base_quantization:
            self._loader = _QLoraLoader(wrapper, spec, spec.adapter, dtype)
        else:
            self._loader = _MergedLoader(wrapper, spec, dtype)

    def load(self, weights: WeightStream) -> None:
        """Load what a weight sync sends: every weight, or the adapter alone if the spec has one."""
        self._loader.load(weights)

    def free(self) -> None:
        """Give back the parameters' memory."""
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)


class _MergedLoader:
    """Loads a plain model. An adapter is merged into the base's files, after which it costs nothing for each token.

    Under FP8 every linear weight is rounded. Those that the device can multiply in FP8 are also held in it.
    """

    def __init__(self, wrapper: HFModelWrapper, spec: RolloutSpec, dtype: torch.dtype) -> None:
        self._model = model = wrapper.model
        self._device, self._dtype, self._adapter = wrapper.platform.device, dtype, spec.adapter
        self._weight_shapes = weight_shapes(model)  # By the names that weight sync uses.
        if spec.adapter:
            self._base_files = WeightFiles(spec.source, "lm", model)

        in_fp8 = find_linear_weights(model) if spec.engine_kwargs.get("quantization") else {}
        packable = {}
        if in_fp8 and has_fp8_matmul(self._device, dtype):
            packable = {name: weight for name, weight in in_fp8.items() if type(weight.module) is nn.Linear}
        self._packed = QuantizedWeights(packable, FP8(), dtype)
        self._packed.replace_parameters()
        self._rounded = {name for each in in_fp8.values() for name in each.stream_names if name not in self._packed}

        replace_parameters(model, lambda meta: torch.zeros_like(meta, device=self._device))
        self._index = WeightIndex(model)
        self._parameter_shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def load(self, weights: WeightStream) -> None:
        if adapter := self._adapter:
            factors = _receive_adapter(weights, adapter, self._device, torch.float32)
            weights = adapter.merge_into(self._base_files.read(self._weight_shapes), factors)
        for name, parameter in self._model.named_parameters():
            parameter.data = parameter.new_empty(self._parameter_shapes[name])
        views = self._index.get_views(self._model)
        for name, tensor in self._packed.quantize(validate_weights(weights, self._weight_shapes), self._device):
            copy_weight(views[name], tensor)
            if name in self._rounded:
                views[name].copy_(round_rows(views[name]))


class _QLoraLoader:
    """Keeps the base in 4 bits, with the adapter beside it in LoRA layers, as the trainer does.

    If a trainer in this process holds the whole base, the engine computes with those very tensors. Otherwise it
    quantizes the model's files once, and keeps the result on the host while it sleeps.
    """

    def __init__(self, wrapper: HFModelWrapper, spec: RolloutSpec, adapter: LoraAdapter, dtype: torch.dtype) -> None:
        self._model = model = wrapper.model
        self._device, self._dtype, self._adapter = wrapper.platform.device, dtype, adapter
        files = WeightFiles(spec.source, "lm", model)
        quantized = adapt_meta_model(model, adapter, dtype)
        assert quantized
        quantized.wrap_forwards(model)
        model.requires_grad_(False)

        shared = get_shared_base(spec.source, "lm", dtype, adapter)
        names = {id(tensor): name for name, tensor in unique_state_dict(model).items()}

        def materialize(meta: Tensor) -> Tensor:
            name = names[id(meta)]
            if name in shared:
                return shared[name]
            return torch.zeros_like(meta, dtype=dtype if name in adapter.shapes else None, device=self._device)

        replace_parameters(model, materialize)
        views = weight_views(model)
        buffers = dict(model.named_buffers())  # A shared base has only the parameters.
        unread = [name for name in views if name in buffers or not (shared or name in adapter.shapes)]
        if unread:  # Files that need converting would be loaded even for none.
            for name, tensor in quantized.quantize(files.read(unread), self._device):
                views[name].copy_(tensor)
        self._base = shared or {
            name: parameter.detach().cpu() for name, parameter in self._parameters() if name not in adapter.shapes
        }

    def load(self, weights: WeightStream) -> None:
        factors = _receive_adapter(weights, self._adapter, self._device, self._dtype)
        for name, parameter in self._parameters():
            parameter.data = factors[name] if name in factors else self._base[name].to(self._device)

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, each) for name, each in unique_state_dict(self._model).items() if isinstance(each, nn.Parameter))


def _receive_adapter(
    weights: WeightStream, adapter: LoraAdapter, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Copy an adapter's tensors from a stream, in which each is valid only until the next."""
    return {name: tensor.to(device, dtype, copy=True) for name, tensor in validate_weights(weights, adapter.shapes)}
