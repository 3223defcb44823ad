"""Chooses a micro-batch's token budget, and whether to use activation recomputation (gradient checkpointing)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.models.wrapper import HFModelWrapper, find_decoder_layers
from verl_like.parallel.dims import ParallelDims, get_num_experts, get_num_kv_heads
from verl_like.platforms import Platform

# Of a device's memory. The rest goes to the driver's context, the collectives' buffers and fragmentation.
USABLE_MEMORY_FRACTION = 0.9
# Of the memory left for activations. With several workers, running out costs a restart from the last checkpoint.
_SAFETY_FACTOR = 0.8
_PROBE_TOKENS = 32
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class ActivationBytes:
    """The bytes per token that one rank saves for the backward pass."""

    without_recompute: float
    with_recompute: float  # Only each layer's input is saved, and one layer at a time is recomputed.


@dataclass(frozen=True, kw_only=True)
class MemoryFootprint:
    """The bytes that a role takes on its fullest rank, in each phase of a step."""

    capacity: int  # The device's total memory.
    idle: float  # While another role has the device.
    active: float  # While this role has the device and is not computing.
    forward_backward: float  # In a forward or backward pass, without the activations.
    optimizer_step: float  # With the gradients, and any optimizer state that is offloaded at other times.
    weight_gather: float  # While it gathers its weights, for a weight sync or for a checkpoint's export.
    offloaded: float  # On the host, for as long as the run lasts.
    checkpoint: float  # This rank's shard of the saved state.
    activations: ActivationBytes | None  # In the compute dtype. A frozen model saves none.


@dataclass(frozen=True)
class MemoryPlan:
    """The settings with which a role's passes fit on its device."""

    token_budget: int  # The most tokens in one rank's micro-batch.
    gradient_checkpointing: bool

    def __str__(self) -> str:
        recomputing = ", recomputing activations" if self.gradient_checkpointing else ""
        return f"{self.token_budget} tokens a micro-batch{recomputing}"


def plan_memory(
    role: MemoryFootprint, others: float, longest: int, platform: Platform, budget: int | None, recompute: bool | str
) -> MemoryPlan:
    """Choose the token budget (if `budget` is None) and activation recomputation (if `recompute` is "auto").

    `others` is the bytes that other roles keep on the device. `longest` is one rank's tokens of the longest sequence.
    """
    # Leave room beside the longest prompt for more of its responses, so that they share one pass over it.
    preferred_tokens = max(platform.saturating_tokens, longest * 3 // 2)
    if (activations := role.activations) is None:
        return MemoryPlan(budget or preferred_tokens, gradient_checkpointing=False)
    free_bytes = USABLE_MEMORY_FRACTION * role.capacity - role.forward_backward - others
    available_bytes = min(_SAFETY_FACTOR * free_bytes, platform.max_activation_fraction * role.capacity)
    if recompute == AUTO:
        min_tokens = max(longest, budget or platform.min_training_tokens)
        recompute = activations.without_recompute * min_tokens > available_bytes
    max_tokens = int(available_bytes / (activations.with_recompute if recompute else activations.without_recompute))
    # A budget below `longest` would not lower the peak, since a sequence is never split over micro-batches.
    return MemoryPlan(budget or max(min(preferred_tokens, max_tokens), longest), bool(recompute))


def can_stay_unsharded(num_parameters: int, device_memory: int) -> bool:
    """Return whether a model is small enough for FSDP to keep it unsharded through all micro-batches of a call.

    It is then cast and all-gathered once per call. The cost is 6 bytes a parameter: bfloat16 weights and float32
    gradients.
    """
    return num_parameters * 6 < device_memory / 8


def measure_activations(wrapper: HFModelWrapper) -> ActivationBytes:
    """Measure float32 activations in a short forward pass, on the dummy weights that a model has before loading."""
    weight_pointers = {parameter.untyped_storage().data_ptr() for parameter in wrapper.parameters()}
    saved: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> None:
        if (pointer := tensor.untyped_storage().data_ptr()) not in weight_pointers:
            saved[pointer] = tensor

    def unpack(_: Any) -> Tensor:
        raise AssertionError("the probe has no backward pass")

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        wrapper(Batch.from_token_ids([[0]], [[0] * _PROBE_TOKENS]))
    per_token = sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) / _PROBE_TOKENS
    saved.clear()  # Breaks a cycle: the graph holds the hook, which holds these tensors, which hold the graph.
    num_layers = max(len(find_decoder_layers(wrapper.model)), 1)
    layer_inputs = num_layers * wrapper.model.config.get_text_config().hidden_size * _FLOAT32_BYTES
    return ActivationBytes(per_token, per_token / num_layers + layer_inputs)


def estimate_activations(hf_config: Any, parallel: ParallelDims) -> ActivationBytes:
    """Estimate float32 activations from a Transformers config alone.

    Pipeline parallelism does not lower them: the first of pp stages has pp micro-batches in flight.
    """
    hidden_size = hf_config.hidden_size
    num_layers = hf_config.num_hidden_layers
    num_heads = hf_config.num_attention_heads
    num_kv_heads = get_num_kv_heads(hf_config)
    head_dim = getattr(hf_config, "qk_head_dim", None) or getattr(hf_config, "head_dim", None)
    # Values per token and layer.
    attention = (2 * num_heads + 2 * num_kv_heads) * (head_dim or hidden_size // num_heads)
    mlp = 4 * (getattr(hf_config, "intermediate_size", None) or 4 * hidden_size)
    if get_num_experts(hf_config):
        expert_size = getattr(hf_config, "moe_intermediate_size", None) or hf_config.intermediate_size
        num_shared = getattr(hf_config, "n_shared_experts", 0) or getattr(hf_config, "num_shared_experts", 0)
        mlp = hf_config.num_experts_per_tok * (4 * expert_size + 3 * hidden_size) + num_shared * 4 * expert_size
    sequence_shards = parallel.tp if parallel.megatron.sequence_parallel else 1
    per_layer = _FLOAT32_BYTES * (4 * hidden_size / sequence_shards + (attention + mlp) / parallel.tp)
    layer_inputs = num_layers * hidden_size * _FLOAT32_BYTES / sequence_shards
    return ActivationBytes(num_layers * per_layer, per_layer + layer_inputs)
