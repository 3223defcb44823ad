"""The memory that a role takes on its fullest device, from the shapes of its weights alone."""

import math
from dataclasses import dataclass
from typing import Any

from verl_like.models.expert_parallel import expert_modules
from verl_like.models.network import repeated_layers
from verl_like.training.engine import EngineSpec
from verl_like.training.memory import Activations, Footprint, stays_gathered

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


def footprint(spec: EngineSpec, shape: Shape, saved: Activations | None, width: int, memory: int) -> Footprint:
    """`saved` is in float32, `width` is the bytes of a number in the compute dtype, and `memory` those of a device."""
    layout, is_fsdp = spec.layout, spec.layout.backend == "fsdp"
    weights, optimizer, transient = _fsdp(spec, shape, width, memory) if is_fsdp else _megatron(spec, shape, width)
    kept = 0 if layout.optimizer_offload else optimizer
    idle = kept + (0 if layout.param_offload else weights)
    if spec.adapter and spec.shares_base:  # Whichever role has the device counts the base as its own.
        idle = max(idle - width * shape.total / layout.shards, 0)
    # Megatron's weights are counted with their gradients, which are neither saved nor copied to the host.
    stored = weights if is_fsdp or not spec.optim else weights * width / (width + 4)
    if is_fsdp:  # An offloaded optimizer comes back a tensor at a time, beside the gradients.
        stepping = weights + kept + optimizer / 2 + min(optimizer - kept, 8 * shape.embedding / layout.shards)
        state = optimizer * 3 / 2  # The master weights, beside two moments.
    else:
        stepping = weights + optimizer
        state = optimizer * (3 / 2 if width == 4 else 1) + stored / layout.data
    return Footprint(
        device=memory,
        idle=idle,
        holding=weights + kept,
        computing=weights + kept + transient,
        stepping=stepping,
        streaming=weights + kept + 2 * width * shape.embedding,
        offloaded=optimizer - kept + (stored if layout.param_offload else 0),
        checkpoint=state if spec.optim else 0,
        activations=saved and in_dtype(saved, width),
    )


def in_dtype(saved: Activations, width: int) -> Activations:
    scale = _BFLOAT16_ACTIVATIONS if width == 2 else 1
    return Activations(saved.kept * scale, saved.recomputed * scale)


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
