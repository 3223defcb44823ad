"""How many tokens fit in a micro-batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.models.network import Network, repeated_layers
from verl_like.training.engine import EngineSpec
from verl_like.training.layout import Layout, expert_count

# The rest is for weights, gradients, the optimizer and the other roles on the device.
_ACTIVATION_SHARE = 0.3
_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Activations:
    """Bytes that the backward pass keeps for a token on one rank, in float32."""

    kept: float
    recomputed: float  # When only each layer's input is kept, and one layer is redone at a time.


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int  # Of one rank.
    gradient_checkpointing: bool


def plan_memory(spec: EngineSpec, saved: Activations | None, memory: int, saturating_tokens: int) -> MemoryPlan:
    """Recompute activations only if the longest sequence would not fit otherwise. A frozen model keeps none."""
    longest = -(-spec.longest_sequence // spec.layout.context)
    # Room beside the longest prompt for more of its responses, so that they share one pass over it.
    wanted = max(saturating_tokens, longest * 3 // 2)
    if saved is None:
        return MemoryPlan(wanted, False)
    room, recompute = memory * _ACTIVATION_SHARE, spec.gradient_checkpointing
    if recompute == AUTO:
        recompute = saved.kept * longest > room
    return MemoryPlan(max(min(wanted, int(room / (saved.recomputed if recompute else saved.kept))), 1), bool(recompute))


def stays_gathered(parameters: int, memory: int) -> bool:
    """FSDP keeps a small model whole through a call, so it is cast and sent once, not once per micro-batch."""
    return parameters * 6 < memory / 8


def measured_activations(network: Network) -> Activations:
    """On the model itself. Float32 also bounds bfloat16 with its longer attention rows."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor

    def never_unpacked(_: Any) -> Tensor:
        raise AssertionError("the probe has no backward pass")

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, never_unpacked):
        network(Batch.of([[0]], [[0] * _PROBE_TOKENS]))
    kept = sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) / _PROBE_TOKENS
    saved.clear()  # The graph holds the hook, which holds these, which hold the graph.
    layers, width = max(len(repeated_layers(network.model)), 1), network.model.config.get_text_config().hidden_size
    return Activations(kept, kept / layers + layers * width * 4)


def estimated_activations(config: Any, layout: Layout) -> Activations:
    """From a config alone. The first stage of a pipeline has as many micro-batches in flight as there are stages."""
    width, layers, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or width // heads
    attention = (2 * heads + 2 * (getattr(config, "num_key_value_heads", None) or heads)) * size
    feed_forward = 4 * (getattr(config, "intermediate_size", None) or 4 * width)
    if expert_count(config):
        inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        shared = getattr(config, "n_shared_experts", 0) or getattr(config, "num_shared_experts", 0)
        feed_forward = config.num_experts_per_tok * (4 * inner + 3 * width) + shared * 4 * inner
    spread = layout.tensor if layout.megatron.sequence_parallel else 1
    layer = 4 * (4 * width / spread + (attention + feed_forward) / layout.tensor)
    return Activations(layers * layer, layer + layers * width * 4 / spread)
