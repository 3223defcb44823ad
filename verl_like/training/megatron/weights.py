"""Moving weights between a rank's stages and a stream of whole Hugging Face tensors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as groups
from torch import Tensor

from verl_like.models.weights.names import weight_shapes
from verl_like.parallel.collectives import gather
from verl_like.training.megatron.mapping import Join, Match, from_shards, match, to_shard


@dataclass(frozen=True)
class _Slot:
    match: Match
    shape: torch.Size
    dtype: torch.dtype
    is_copy: bool  # The last stage's copy of tied embeddings.


class Weights:
    def __init__(self, stages: list[Any], skeleton: Any) -> None:
        self._shapes, self._key_heads = weight_shapes(skeleton), stages[0].config.num_query_groups
        self._held: list[tuple[_Slot, Tensor]] = []
        for stage in stages:
            first_layer, latent = stage.decoder.layers[0].layer_number - 1, stage.config.multi_latent_attention
            tensors = dict(stage.named_parameters())
            tensors |= {name: value for name, value in stage.named_buffers() if name.endswith("expert_bias")}
            for name, tensor in tensors.items():
                is_copy = name == "output_layer.weight" and stage.share_embeddings_and_output_weights
                found = match("embedding.word_embeddings.weight" if is_copy else name, first_layer, latent)
                if found is None:
                    raise ValueError(f"Megatron's {name} has no Hugging Face name")
                self._held.append((_Slot(found, tensor.shape, tensor.dtype, is_copy), tensor))

        self._pipeline, self._experts = (
            groups.get_pipeline_model_parallel_group(),
            groups.get_expert_model_parallel_group(),
        )
        self._splits = groups.get_tensor_model_parallel_group(), groups.get_expert_tensor_parallel_group()
        self._experts_held = (stages[0].config.num_moe_experts or 0) // self._experts.size()
        self._by_stage: list[Any] = [None] * self._pipeline.size()
        dist.all_gather_object(self._by_stage, [slot for slot, _ in self._held], self._pipeline)

    def needed(self) -> list[str]:
        return list(dict.fromkeys(name for slot, _ in self._held for name in self._names(slot, self._experts.rank())))

    def _names(self, slot: _Slot, expert_rank: int) -> list[str]:
        return slot.match.names(expert_rank * self._experts_held)

    def _split(self, slot: _Slot) -> Any:
        """The ranks that share the weight, or None. Transformer Engine leaves some whole that other layers split."""
        whole = sum(math.prod(self._shapes[name]) for name in self._names(slot, 0))
        is_words = slot.match.join is Join.WORDS
        return self._splits[slot.match.expert is not None] if is_words or slot.shape.numel() < whole else None

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        missing = {
            name: (slot, tensor) for slot, tensor in self._held for name in self._names(slot, self._experts.rank())
        }
        early: dict[str, Tensor] = {}
        for name, whole in weights:
            if name not in missing:
                continue
            slot, tensor = missing.pop(name)
            names = self._names(slot, self._experts.rank())
            if any(other in missing for other in names):
                early[name] = whole
                continue
            parts, group = [whole if other == name else early.pop(other) for other in names], self._split(slot)
            rank, ranks = (group.rank(), group.size()) if group else (0, 1)
            tensor.detach().copy_(to_shard(slot.match.join, parts, slot.shape, rank, ranks, self._key_heads))
        if missing:
            raise ValueError(f"no weights came for {', '.join(missing)}")

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Each piece goes along the pipeline while it is small, and is then joined with its fellows on every stage."""
        device = self._held[0][1].device
        for stage, slots in enumerate(self._by_stage):
            for at, slot in enumerate(slots):
                if slot.is_copy:
                    continue
                is_mine = stage == self._pipeline.rank()
                piece = (
                    self._held[at][1].detach() if is_mine else torch.empty(slot.shape, dtype=slot.dtype, device=device)
                )
                if self._pipeline.size() > 1:
                    dist.broadcast(piece, group=self._pipeline, group_src=stage)
                group = self._split(slot)
                for expert_rank, held in enumerate(
                    [piece] if slot.match.expert is None else gather(piece, self._experts)
                ):
                    names = self._names(slot, expert_rank)
                    shards, shapes = gather(held, group) if group else [held], [self._shapes[name] for name in names]
                    yield from zip(names, from_shards(slot.match.join, shards, shapes, self._key_heads), strict=True)
