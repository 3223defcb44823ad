"""LoraBase: one rank's part of the frozen model under an adapter, which may be shared, and may be quantized."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.compat.torch import local_shard
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.lora.base import SharedBase, adapt_meta_model, get_shared_base
from verl_like.models.weights.dtypes import cast_to_float32
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import is_lora_weight, unique_state_dict, weight_shapes
from verl_like.training.engine import TrainEngineSpec
from verl_like.training.fsdp.export import collect_export_shards
from verl_like.training.fsdp.sharding import all_gather_weights
from verl_like.training.weight_shards import ShardedWeights, WeightShard

_Weights = Iterable[tuple[str, Tensor]]
# The dtypes of safetensors files that each compute dtype rounds.
_ROUNDED_FILE_DTYPES = {torch.bfloat16: {"F32", "F16"}, torch.float16: {"F32", "BF16"}}


class LoraBase:
    """Adds the LoRA layers to a meta model, and converts between its base's form and plain Hugging Face weights."""

    def __init__(self, model: Any, spec: TrainEngineSpec, dtype: torch.dtype, device: torch.device) -> None:
        assert spec.adapter
        self._model, self._dtype, self._device = model, dtype, device
        self._weight_names = list(weight_shapes(model))
        self._quantized = adapt_meta_model(model, spec.adapter, dtype)
        self._unrounded: dict[str, Tensor] = {}
        self._parallel = parallel = spec.parallel
        self._is_shared = not parallel.param_offload
        # The shards that another model in this process has loaded already.
        self.shared = SharedBase()
        if self._is_shared:
            self.shared = get_shared_base(
                spec.source, spec.head, dtype, spec.adapter, dp_shard=parallel.dp_shard, ep=parallel.ep
            )

    def finish_loading(self, files: WeightFiles) -> None:
        """Make the model ready to run once it is sharded and loaded, and offer its base to later models."""
        if self._is_shared:
            for name, tensor in unique_state_dict(self._model).items():
                if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                    self.shared.setdefault(name, local_shard(tensor))
        if self._quantized:
            self._quantized.wrap_forwards(self._model)
        elif files.needs_no_conversion and files.stored_dtypes & _ROUNDED_FILE_DTYPES.get(self._dtype, set()):
            # Memory-mapped, so that an export merges into the exact weights.
            self._unrounded = dict(files.read(self._weight_names))

    def quantize(self, weights: _Weights) -> _Weights:
        """Convert full weights to the form in which the model holds them."""
        return self._quantized.quantize(weights, self._device) if self._quantized else weights

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the full weights that the model computes with when its adapter is off, on every rank."""
        weights = all_gather_weights(self._model, self._dtype, include=lambda name: not is_lora_weight(name))
        return self._quantized.dequantize(weights) if self._quantized else weights

    def collect_for_export(self, adapter: LoraAdapter, trained: Mapping[str, Tensor]) -> ShardedWeights:
        """Return this rank's shards of the base. Whoever assembles them merges in the adapter's `trained` tensors."""
        shards = collect_export_shards(self._model, self._dtype, self._parallel)

        def assemble(names: list[str], received: list[WeightShard]) -> _Weights:
            if self._unrounded:
                base: _Weights = [(name, self._unrounded[name]) for name in names]
            else:
                base = shards.assemble(names, received)
            if self._quantized:
                base = self._quantized.dequantize(base)
            return cast_to_float32(adapter.merge_into(base, trained))

        return ShardedWeights([] if self._unrounded else shards.shards, assemble)
