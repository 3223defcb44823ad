"""How many tokens fit in a micro-batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.models.network import Network, repeated_layers
from verl_like.parallel.dims import Layout, expert_count
from verl_like.platforms import Platform

# Of a device. The rest goes to the driver's context, collectives' buffers and fragmentation.
USABLE_SHARE = 0.9
# Of what is then left. With several workers, a budget that is too high costs a restart from the last checkpoint.
_MARGIN = 0.8
_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Activations:
    """Bytes that the backward pass keeps for a token on one rank. They are measured and estimated in float32."""

    kept: float
    recomputed: float  # When only each layer's input is kept, and one layer is redone at a time.


@dataclass(frozen=True)
class Footprint:
    """The bytes that a role takes on its fullest rank."""

    device: int  # All that its device has.
    idle: float  # While another role has the device.
    holding: float  # While it has the device, and is not computing.
    computing: float  # In a forward or backward pass, but for the activations.
    stepping: float  # In its optimizer's step.
    streaming: float  # While it gathers its weights, for an engine or for a checkpoint's export.
    offloaded: float  # On the host, for as long as the run lasts.
    checkpoint: float  # Its share of the state that is saved.
    activations: Activations | None  # In the compute dtype. A frozen model keeps none.


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int  # Of one rank.
    gradient_checkpointing: bool

    def __str__(self) -> str:
        recomputing = ", recomputing activations" if self.gradient_checkpointing else ""
        return f"{self.token_budget} tokens a micro-batch{recomputing}"


def plan_memory(
    role: Footprint, others: float, longest: int, platform: Platform, budget: int | None, recompute: bool | str
) -> MemoryPlan:
    """The token budget and recomputation, where the user has left them open, that fit beside `others` bytes.

    `longest` is a rank's share of the longest sequence.
    """
    # Room beside the longest prompt for more of its responses, so that they share one pass over it.
    wanted = max(platform.saturating_tokens, longest * 3 // 2)
    if (saved := role.activations) is None:
        return MemoryPlan(budget or wanted, False)
    left = USABLE_SHARE * role.device - role.computing - others
    room = min(_MARGIN * left, platform.activation_share * role.device)
    if recompute == AUTO:
        recompute = saved.kept * max(longest, budget or platform.least_training_tokens) > room
    fitting = int(room / (saved.recomputed if recompute else saved.kept))
    # A smaller budget would not lower the peak, since a sequence is never cut.
    return MemoryPlan(budget or max(min(wanted, fitting), longest), bool(recompute))


def stays_gathered(parameters: int, memory: int) -> bool:
    """FSDP keeps a small model whole through a call, so it is cast and sent once, not once per micro-batch."""
    return parameters * 6 < memory / 8


def measured_activations(network: Network) -> Activations:
    """On the model itself, with the stand-in weights that it has before it is loaded."""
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
