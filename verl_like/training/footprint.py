"""The memory that a role takes on its fullest device, from the shapes of its weights alone."""

import math
from dataclasses import dataclass
from typing import Any

from verl_like.models.experts import expert_modules
from verl_like.models.network import repeated_layers
from verl_like.training.engine import EngineSpec
from verl_like.training.memory import estimated_activations, plan_memory, stays_gathered

# Of float32's. Norms and the softmax keep float32 values in either case.
_BFLOAT16_ACTIVATIONS = 0.62


@dataclass(frozen=True)
class Shape:
    """Numbers of parameters."""

    config: Any
    layers: list[tuple[int, int]]  # Outside its experts, and in them.
    embedding: int
    outside_layers: int

    @classmethod
    def of(cls, skeleton: Any) -> "Shape":
        def count(*modules: Any) -> int:
            return sum(parameter.numel() for module in modules for parameter in module.parameters())

        sizes = [(count(layer), count(*expert_modules(layer).values())) for layer in repeated_layers(skeleton)]
        outside = count(skeleton) - sum(whole for whole, _ in sizes)
        layers = [(whole - experts, experts) for whole, experts in sizes] or [(0, 0)]
        return cls(skeleton.config.get_text_config(), layers, count(skeleton.get_input_embeddings()), outside)

    @property
    def total(self) -> int:
        return self.outside_layers + sum(map(sum, self.layers))


@dataclass(frozen=True)
class Footprint:
    """Bytes."""

    idle: float  # While another role has the device.
    holding: float  # While it has the device, and is not computing.
    working: float  # At the peak of its update, or of its forward pass if it is frozen.
    token_budget: int
    recomputes: bool


def footprint(
    spec: EngineSpec, shape: Shape, width: int, memory: int, saturating: int, batch_tokens: int, budget: int | None
) -> Footprint:
    """`width` is the bytes of a number in the compute dtype, and `batch_tokens` the most in a mini-batch."""
    layout, saved = spec.layout, estimated_activations(shape.config, spec.layout)
    plan = plan_memory(spec, saved if spec.optim else None, memory, saturating)
    longest, share = spec.longest_sequence / layout.context, batch_tokens / layout.data / layout.context
    budget = budget or plan.token_budget
    tokens = max(min(budget, share), longest)
    per_token = saved.recomputed if plan.gradient_checkpointing else saved.kept
    activations = tokens * (per_token if spec.optim else saved.kept / len(shape.layers))
    activations *= _BFLOAT16_ACTIVATIONS if width == 2 else 1

    if layout.backend == "fsdp":
        weights, optimizer, transient = _fsdp(spec, shape, width, memory)
    else:
        weights, optimizer, transient = _megatron(spec, shape, width)
    kept = 0 if layout.optimizer_offload else optimizer
    # Megatron's offloaded optimizer comes back whole for its step, when the activations are gone.
    visiting = optimizer - kept if layout.backend == "megatron" else 0
    working = weights + kept + max(transient + activations, visiting)
    idle = kept + (0 if layout.param_offload else weights)
    return Footprint(idle, weights + kept, working, budget, plan.gradient_checkpointing)


def _fsdp(spec: EngineSpec, shape: Shape, width: int, memory: int) -> tuple[float, float, float]:
    layout, shard = spec.layout, shape.total / spec.layout.shards
    layers = [dense + experts / layout.experts for dense, experts in shape.layers]
    resident = stays_gathered(shape.total, memory)
    gathered = shape.outside_layers + (sum(layers) if resident else 2 * max(layers))  # The next is fetched ahead.
    if layout.ranks == 1 and (width == 4 or not spec.optim):  # It computes with the weights themselves.
        gathered = 0
    if not spec.optim:
        return width * shard, 0, width * gathered
    if spec.adapter:
        trained = sum(map(math.prod, spec.adapter.shapes.values()))
        own = trained / layout.shards
        return width * shard + 4 * own, 8 * own, width * gathered + 4 * own + (width + 4) * trained
    # A unit's whole gradient, and the float32 copy of it that is reduced.
    reducing = (width + 4) * max(shape.outside_layers, *layers)
    unreduced = 4 * gathered if resident and layout.ranks > 1 else 0
    return 4 * shard, 8 * shard, width * gathered + 4 * shard + reducing + unreduced


def _megatron(spec: EngineSpec, shape: Shape, width: int) -> tuple[float, float, float]:
    layout, layers = spec.layout, iter(shape.layers)
    dense, experts = [0.0] * layout.stages, [0.0] * layout.stages
    for part, count in enumerate(layout.layers_by_stage(len(shape.layers))):
        for outside, inside in (next(layers) for _ in range(count)):
            dense[part % layout.stages] += outside / layout.tensor
            experts[part % layout.stages] += inside / layout.experts / layout.expert_tensor
    ends = [shape.outside_layers] if layout.stages == 1 else [shape.embedding] * 2
    for stage, parameters in zip((0, -1), ends, strict=False):
        dense[stage] += parameters / layout.tensor
    held = max(map(sum, zip(dense, experts, strict=True)))
    if not spec.optim:
        return width * held, 0, 0
    expert_copies = layout.ranks / (layout.stages * layout.experts * layout.expert_tensor)
    sliced = max(d / layout.data / layout.context + e / expert_copies for d, e in zip(dense, experts, strict=True))
    return (width + 4) * held, (8 if width == 4 else 12) * sliced, 2 * width * shape.embedding / layout.tensor
