"""Chooses a micro-batch's token budget, and the layers for activation recomputation (gradient checkpointing)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.models.wrapper import HFModelWrapper, find_decoder_layers
from verl_like.parallel.dims import ParallelDims, get_num_experts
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

    def per_token(self, recomputed_share: float) -> float:
        """Return the bytes when this fraction of the layers is recomputed."""
        return self.without_recompute + recomputed_share * (self.with_recompute - self.without_recompute)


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
    forward_activations: float  # Per token, in a pass without gradients, which holds one layer's at a time.
    num_layers: int
    micro_batch_scale: float  # How many times the platform's usual tokens a micro-batch can hold with a gain in speed.


@dataclass(frozen=True)
class MemoryPlan:
    """The settings with which a role's passes fit on its device."""

    token_budget: int  # The most tokens in one rank's micro-batch.
    recomputed_layers: int = 0  # How many decoder layers, from the first on, run again in the backward pass.
    num_layers: int = 1

    @property
    def gradient_checkpointing(self) -> bool:
        """Whether any layer is recomputed."""
        return self.recomputed_layers > 0

    @property
    def recomputed_share(self) -> float:
        """The fraction of the layers that are recomputed."""
        return self.recomputed_layers / self.num_layers

    def __str__(self) -> str:
        recomputing = ", recomputing activations" if self.recomputed_layers else ""
        if 0 < self.recomputed_layers < self.num_layers:
            recomputing += f" in {self.recomputed_layers} of {self.num_layers} layers"
        return f"{self.token_budget} tokens a micro-batch{recomputing}"


def plan_memory(
    role: MemoryFootprint,
    others: float,
    longest: int,
    platform: Platform,
    budget: int | None,
    recompute: bool | str,
    limit: float = math.inf,
) -> MemoryPlan:
    """Choose the token budget (if `budget` is None) and how many layers to recompute (if `recompute` is "auto").

    `others` is the bytes that other roles keep on the device. `longest` is one rank's tokens of the longest sequence.
    `limit` is a budget not to exceed: a checkpoint's, or what is left after running out of memory.
    """
    free_bytes = USABLE_MEMORY_FRACTION * role.capacity - role.forward_backward - others
    available_bytes = min(_SAFETY_FACTOR * free_bytes, platform.max_activation_fraction * role.capacity)
    scale = min(role.micro_batch_scale, platform.max_micro_batch_scale)
    # Leave room beside the longest prompt for more of its responses, so that they share one pass over it.
    sharing_tokens = longest * 3 // 2
    preferred_tokens = max(int(scale * platform.saturating_tokens), sharing_tokens)
    if (activations := role.activations) is None:
        fitting = min(preferred_tokens, int(available_bytes / role.forward_activations))
        return MemoryPlan(int(min(budget or max(fitting, platform.saturating_tokens, sharing_tokens), limit)))

    def count_fitting_tokens(recomputed_layers: int) -> int:
        return int(available_bytes / activations.per_token(recomputed_layers / role.num_layers))

    if recompute != AUTO:
        layers = role.num_layers if recompute else 0
    elif limit < min(longest, budget or longest):
        layers = role.num_layers  # The plan has proved wrong, and a lower budget cannot shorten a sequence.
    elif count_fitting_tokens(0) >= max(longest, budget or platform.min_training_tokens):
        layers = 0
    else:
        wanted = max(int(scale * platform.min_training_tokens), sharing_tokens)
        if limit <= preferred_tokens:  # A resumed run keeps its budget, though it may take more layers.
            wanted = max(wanted, int(limit))
        wanted = max(longest, budget or wanted)
        enough = (count for count in range(1, role.num_layers) if count_fitting_tokens(count) >= wanted)
        layers = next(enough, role.num_layers)
    # A budget below `longest` would not lower the peak, since a sequence is never split over micro-batches.
    budget = budget or max(min(preferred_tokens, count_fitting_tokens(layers)), longest)
    return MemoryPlan(int(min(budget, limit)), layers, role.num_layers)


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
    num_heads = _get_size(hf_config, "num_attention_heads") or 1
    num_kv_heads = _get_size(hf_config, "num_key_value_heads") or num_heads
    head_dim = _get_size(hf_config, "qk_head_dim") or _get_size(hf_config, "head_dim")
    # Values per token and layer.
    attention = (2 * num_heads + 2 * num_kv_heads) * (head_dim or hidden_size // num_heads)
    intermediate_size = _get_size(hf_config, "intermediate_size") or 4 * hidden_size
    mlp = 4 * intermediate_size
    if get_num_experts(hf_config):
        expert_size = _get_size(hf_config, "moe_intermediate_size") or intermediate_size
        num_shared = _get_size(hf_config, "n_shared_experts") or _get_size(hf_config, "num_shared_experts")
        mlp = get_top_k(hf_config) * (4 * expert_size + 3 * hidden_size) + num_shared * 4 * expert_size
    sequence_shards = parallel.tp if parallel.megatron.sequence_parallel else 1
    per_layer = _FLOAT32_BYTES * (4 * hidden_size / sequence_shards + (attention + mlp) / parallel.tp)
    layer_inputs = num_layers * hidden_size * _FLOAT32_BYTES / sequence_shards
    return ActivationBytes(num_layers * per_layer, per_layer + layer_inputs)


def get_top_k(hf_config: Any) -> int:
    """Return the number of experts that a token is routed to. If the config does not say, assume the common 8."""
    return _get_size(hf_config, "num_experts_per_tok") or 8


def _get_size(hf_config: Any, name: str) -> int:
    """Return a size from a config: 0 if the family has no such field, and the largest if it has one for each layer."""
    if name in (getattr(hf_config, "per_layer_attributes", None) or ()):
        return max(_get_size(layer_config, name) for layer_config in hf_config.per_layer_config)
    size = getattr(hf_config, name, None) or 0
    return max(size) if isinstance(size, list | tuple) else size
