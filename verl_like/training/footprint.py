"""Estimates the memory that a role takes on its fullest device, from the shapes of its weights alone."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from verl_like.models.expert_parallel import find_expert_modules
from verl_like.models.quantization.weights import BASE_FORMATS, find_linear_weights
from verl_like.models.wrapper import find_decoder_layers
from verl_like.parallel.dims import get_num_experts
from verl_like.training.engine import TrainEngineSpec
from verl_like.training.hidden_matrices import find_hidden_matrices
from verl_like.training.memory import (
    ActivationBytes,
    MemoryFootprint,
    can_stay_unsharded,
    estimate_activations,
    get_top_k,
)

# Bytes per parameter.
_FLOAT32 = 4
_ADAM_MOMENTS = 2 * _FLOAT32
# The size of activations in bfloat16 over that in float32. Norms and the softmax keep float32 values in either case.
_BFLOAT16_ACTIVATION_RATIO = 0.62
# Micro-batches of twice the usual size are fuller, and halve the collectives that each of them repeats.
_LARGE_MICRO_BATCH_SCALE = 2
# Of QLoRA's largest weight. A layer's two stacks of experts are dequantized together, and LoRA adds a copy of each.
_DEQUANTIZED_COPIES = 3


class LayerSize(NamedTuple):
    """The parameter counts of one decoder layer."""

    dense: int
    experts: int


@dataclass(frozen=True)
class ModelSize:
    """The parameter counts of a model, with its Transformers text config."""

    config: Any
    layers: list[LayerSize]
    embedding: int
    outside_layers: int  # Everything that is not in `layers`, the embedding included.
    hidden_matrices: int = 0  # The parameters that Muon would train.
    linear_weights: tuple[int, ...] = ()  # The size of each weight in `layers` that may be quantized.

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Count the parameters of a Transformers model, which may be on the meta device."""

        def count(*modules: Any) -> int:
            return sum(parameter.numel() for module in modules for parameter in module.parameters())

        layers = []
        for layer in find_decoder_layers(model):
            in_experts = count(*find_expert_modules(layer).values())
            layers.append(LayerSize(dense=count(layer) - in_experts, experts=in_experts))
        return cls(
            config=model.config.get_text_config(),
            layers=layers or [LayerSize(0, 0)],
            embedding=count(model.get_input_embeddings()),
            outside_layers=count(model) - sum(map(sum, layers)),
            hidden_matrices=sum(each.weight.numel() for each in find_hidden_matrices(model).values()),
            linear_weights=tuple(weight.shape.numel() for weight in find_linear_weights(model).values()),
        )

    @property
    def total(self) -> int:
        """The number of parameters in the whole model."""
        return self.outside_layers + sum(map(sum, self.layers))

    def weight_bytes(self, itemsize: int, base_quantization: str | None = None) -> float:
        """Return the bytes of the frozen model in a compute dtype, and with its linear layers in QLoRA's format."""
        saved_per_weight = itemsize - BASE_FORMATS[base_quantization].bytes_per_weight if base_quantization else 0
        return itemsize * self.total - saved_per_weight * sum(self.linear_weights)


class _BackendBytes(NamedTuple):
    """What a backend allocates on one rank."""

    weights: float
    optimizer: float
    transient: float  # Only during a forward or backward pass, and without the activations.


def estimate_footprint(
    spec: TrainEngineSpec, size: ModelSize, activations: ActivationBytes | None, itemsize: int, device_memory: int
) -> MemoryFootprint:
    """Estimate a role's memory in each phase of a step.

    `activations` are in float32, and None for a frozen model. `itemsize` is that of the compute dtype.
    """
    parallel = spec.parallel
    is_fsdp = parallel.backend == "fsdp"
    if is_fsdp:
        weights, optimizer, transient = _estimate_fsdp(spec, size, itemsize, device_memory)
    else:
        weights, optimizer, transient = _estimate_megatron(spec, size, itemsize)

    gradients = optimizer / 2  # Under FSDP, as large as one of Adam's moments.
    if is_fsdp and spec.optim and spec.optim.optimizer == "muon":  # It keeps one state for a matrix, and not two.
        optimizer -= gradients if spec.adapter else _FLOAT32 * size.hidden_matrices / parallel.dp_shard
    optimizer_on_device = 0 if parallel.optimizer_offload else optimizer
    optimizer_on_host = optimizer - optimizer_on_device
    active = weights + optimizer_on_device
    idle = optimizer_on_device if parallel.param_offload else active
    if spec.adapter and spec.shares_base:  # Whichever role has the device counts the shared base as its own.
        idle = max(idle - size.weight_bytes(itemsize, spec.adapter.base_quantization) / parallel.dp_shard, 0)
    # Megatron's weights are counted with their gradient buffer, which is neither saved nor copied to the host.
    weights_alone = weights if is_fsdp or not spec.optim else weights * itemsize / (itemsize + _FLOAT32)

    if is_fsdp:
        # Offloaded moments come back one parameter at a time, and the embedding is the largest.
        reloaded_moments = min(optimizer_on_host, _ADAM_MOMENTS * size.embedding / parallel.dp_shard)
        optimizer_step = active + gradients + reloaded_moments
        checkpoint = gradients + optimizer  # The master weights are as large as the gradients.
    else:
        optimizer_step = weights + optimizer
        # In bfloat16 the master weights are counted in `optimizer` already.
        checkpoint = optimizer * (3 / 2 if itemsize == _FLOAT32 else 1) + weights_alone / parallel.dp
    estimated = _scale_activations(estimate_activations(size.config, parallel), itemsize)
    return MemoryFootprint(
        capacity=device_memory,
        idle=idle,
        active=active,
        forward_backward=active + transient,
        optimizer_step=optimizer_step,
        weight_gather=active + 2 * itemsize * size.embedding,
        offloaded=optimizer_on_host + (weights_alone if parallel.param_offload else 0),
        checkpoint=checkpoint if spec.optim else 0,
        activations=activations and _scale_activations(activations, itemsize),
        forward_activations=estimated.without_recompute / len(size.layers),
        num_layers=len(size.layers),
        micro_batch_scale=_estimate_micro_batch_scale(spec, size, device_memory),
    )


def _estimate_micro_batch_scale(spec: TrainEngineSpec, size: ModelSize, device_memory: int) -> float:
    """Return `MemoryFootprint.micro_batch_scale`."""
    parallel = spec.parallel
    # A pipeline needs many micro-batches, and the token budget does not count an image's patches.
    if parallel.backend != "fsdp" or spec.source.images:
        return 1
    if parallel.dp_shard == 1 or can_stay_unsharded(size.total, device_memory):
        return 1 if spec.optim else _LARGE_MICRO_BATCH_SCALE
    # Each micro-batch gathers the weights again. An MoE gathers more of them than a token uses, so it takes more
    # tokens for the matmuls to hide that.
    dense, experts = (sum(counts) for counts in zip(*size.layers, strict=True))
    used_experts = experts * get_top_k(size.config) / max(get_num_experts(size.config), 1)
    return _LARGE_MICRO_BATCH_SCALE * max((dense + experts / parallel.ep) / max(dense + used_experts, 1), 1)


def _scale_activations(activations: ActivationBytes, itemsize: int) -> ActivationBytes:
    """Convert the sizes of float32 activations to those in a compute dtype of `itemsize` bytes."""
    ratio = _BFLOAT16_ACTIVATION_RATIO if itemsize == 2 else 1
    return ActivationBytes(activations.without_recompute * ratio, activations.with_recompute * ratio)


def _estimate_fsdp(spec: TrainEngineSpec, size: ModelSize, itemsize: int, device_memory: int) -> _BackendBytes:
    parallel = spec.parallel
    sharded = size.total / parallel.dp_shard
    layers = [layer.dense + layer.experts / parallel.ep for layer in size.layers]
    stays_unsharded = can_stay_unsharded(size.total, device_memory)
    # Otherwise two layers are unsharded at a time, since the next one is prefetched.
    unsharded = size.outside_layers + (sum(layers) if stays_unsharded else 2 * max(layers))
    if parallel.world_size == 1 and (itemsize == _FLOAT32 or not spec.optim):
        unsharded = 0  # It computes with the weights themselves.
    if not spec.optim:
        return _BackendBytes(weights=itemsize * sharded, optimizer=0, transient=itemsize * unsharded)
    if spec.adapter:
        adapter = sum(map(math.prod, spec.adapter.shapes.values()))
        adapter_shard = adapter / parallel.dp_shard
        base_bytes = size.weight_bytes(itemsize, spec.adapter.base_quantization)
        gathered = itemsize * unsharded
        if spec.adapter.base_quantization:
            in_layers = max(unsharded - size.outside_layers, 0) / max(size.total - size.outside_layers, 1)
            gathered -= in_layers * (itemsize * size.total - base_bytes)
            gathered += _DEQUANTIZED_COPIES * itemsize * max(size.linear_weights, default=0)
        return _BackendBytes(
            weights=base_bytes / parallel.dp_shard + _FLOAT32 * adapter_shard,
            optimizer=_ADAM_MOMENTS * adapter_shard,
            transient=gathered + _FLOAT32 * adapter_shard + (itemsize + _FLOAT32) * adapter,
        )
    # One FSDP module's unsharded gradient, and the float32 copy of it that is reduce-scattered.
    reduce_scatter = (itemsize + _FLOAT32) * max(size.outside_layers, *layers)
    unreduced_gradients = _FLOAT32 * unsharded if stays_unsharded and parallel.world_size > 1 else 0
    return _BackendBytes(
        weights=_FLOAT32 * sharded,
        optimizer=_ADAM_MOMENTS * sharded,
        transient=itemsize * unsharded + _FLOAT32 * sharded + reduce_scatter + unreduced_gradients,
    )


def _estimate_megatron(spec: TrainEngineSpec, size: ModelSize, itemsize: int) -> _BackendBytes:
    parallel = spec.parallel
    # The parameters that one rank holds, by pipeline rank.
    dense, experts = [0.0] * parallel.pp, [0.0] * parallel.pp
    layers = iter(size.layers)
    for stage, num_layers in enumerate(parallel.layers_per_stage(len(size.layers))):
        pp_rank = stage % parallel.pp
        for _ in range(num_layers):
            layer = next(layers)
            dense[pp_rank] += layer.dense / parallel.tp
            experts[pp_rank] += layer.experts / parallel.ep / parallel.etp
    if parallel.pp == 1:
        dense[0] += size.outside_layers / parallel.tp
    else:  # The embeddings, and an LM head of the same size.
        dense[0] += size.embedding / parallel.tp
        dense[-1] += size.embedding / parallel.tp
    by_pp_rank = list(zip(dense, experts, strict=True))
    parameters = max(map(sum, by_pp_rank))
    if not spec.optim:
        return _BackendBytes(weights=itemsize * parameters, optimizer=0, transient=0)

    expert_dp = parallel.world_size / (parallel.pp * parallel.ep * parallel.etp)
    optimizer_shard = max(
        num_dense / parallel.dp / parallel.cp + num_expert / expert_dp for num_dense, num_expert in by_pp_rank
    )
    master_copy = 0 if itemsize == _FLOAT32 else _FLOAT32
    return _BackendBytes(
        weights=(itemsize + _FLOAT32) * parameters,  # With the float32 gradient buffer.
        optimizer=(_ADAM_MOMENTS + master_copy) * optimizer_shard,
        transient=2 * itemsize * size.embedding / parallel.tp,
    )
