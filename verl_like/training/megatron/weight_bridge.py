"""Reshards weights between a rank's Megatron pipeline stages and a stream of full Hugging Face tensors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from verl_like.models.weights.names import weight_shapes
from verl_like.parallel.collectives import all_gather
from verl_like.training.megatron.mapping import Partition, WeightMapping, find_mapping, hf_to_megatron, megatron_to_hf


@dataclass(frozen=True)
class _ShardInfo:
    """What the other pipeline ranks need to know of a rank's shard of one Megatron weight."""

    mapping: WeightMapping
    shape: torch.Size
    dtype: torch.dtype
    is_tied_copy: bool  # The last stage's copy of tied embeddings.


class WeightBridge:
    """Loads Hugging Face weights into this rank's stages, and gathers them back for a weight sync or an export."""

    def __init__(self, stages: list[Any], skeleton: Any) -> None:
        config = stages[0].config
        self._hf_shapes = weight_shapes(skeleton)
        self._num_kv_heads = config.num_query_groups
        self._pp_group = parallel_state.get_pipeline_model_parallel_group()
        self._ep_group = parallel_state.get_expert_model_parallel_group()
        self._tp_group = parallel_state.get_tensor_model_parallel_group()
        self._etp_group = parallel_state.get_expert_tensor_parallel_group()
        self._num_local_experts = (config.num_moe_experts or 0) // self._ep_group.size()
        self._local_shards = [shard for stage in stages for shard in _iter_shards(stage)]
        self._shards_by_pp_rank: list[Any] = [None] * self._pp_group.size()
        dist.all_gather_object(self._shards_by_pp_rank, [shard for shard, _ in self._local_shards], self._pp_group)

    def required_names(self) -> list[str]:
        """Return the names of the Hugging Face weights of which this rank holds a part."""
        return list(self._index_local_shards())

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy this rank's part of each full weight into its stages. Every one of `required_names` must arrive."""
        missing = self._index_local_shards()
        pending: dict[str, Tensor] = {}  # Parts of fused weights whose other parts have not arrived yet.
        for name, full in weights:
            if name not in missing:
                continue
            shard, tensor = missing.pop(name)
            pending[name] = full
            names = self._get_hf_names(shard, self._ep_group.rank())
            if not any(other in missing for other in names):
                tensor.detach().copy_(self._build_shard(shard, [pending.pop(other) for other in names]))
        if missing:
            raise ValueError(f"no weights came for {', '.join(missing)}")

    def all_gather_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every full Hugging Face weight on every rank.

        Each shard is broadcast over the pipeline while it is small, and then all-gathered over EP and TP.
        """
        for pp_rank, shards in enumerate(self._shards_by_pp_rank):
            for index, shard in enumerate(shards):
                if shard.is_tied_copy:
                    continue
                tensor = self._broadcast_over_pipeline(pp_rank, index)
                tp_group = self._get_tp_group(shard)
                by_ep_rank = [tensor] if shard.mapping.local_expert is None else all_gather(tensor, self._ep_group)
                for ep_rank, tp_shard in enumerate(by_ep_rank):
                    tp_shards = all_gather(tp_shard, tp_group) if tp_group else [tp_shard]
                    names = self._get_hf_names(shard, ep_rank)
                    shapes = [self._hf_shapes[name] for name in names]
                    yield from zip(
                        names,
                        megatron_to_hf(shard.mapping.partition, tp_shards, shapes, self._num_kv_heads),
                        strict=True,
                    )

    def _broadcast_over_pipeline(self, source_rank: int, index: int) -> Tensor:
        if source_rank == self._pp_group.rank():
            tensor = self._local_shards[index][1].detach()
        else:
            shard = self._shards_by_pp_rank[source_rank][index]
            tensor = torch.empty(shard.shape, dtype=shard.dtype, device=self._local_shards[0][1].device)
        if self._pp_group.size() > 1:
            dist.broadcast(tensor, group=self._pp_group, group_src=source_rank)
        return tensor

    def _build_shard(self, shard: _ShardInfo, hf_weights: list[Tensor]) -> Tensor:
        tp_group = self._get_tp_group(shard)
        return hf_to_megatron(
            shard.mapping.partition,
            hf_weights,
            shard.shape,
            tp_rank=tp_group.rank() if tp_group else 0,
            tp_size=tp_group.size() if tp_group else 1,
            num_kv_heads=self._num_kv_heads,
        )

    def _index_local_shards(self) -> dict[str, tuple[_ShardInfo, Tensor]]:
        """Return this rank's shards by the name of each Hugging Face weight in them."""
        return {
            name: (shard, tensor)
            for shard, tensor in self._local_shards
            for name in self._get_hf_names(shard, self._ep_group.rank())
        }

    def _get_hf_names(self, shard: _ShardInfo, ep_rank: int) -> list[str]:
        return shard.mapping.hf_names(first_expert=ep_rank * self._num_local_experts)

    def _get_tp_group(self, shard: _ShardInfo) -> Any:
        """Return the group over which a weight is split, or None if it is replicated.

        The shard's size decides, since Transformer Engine replicates some weights that Megatron's own layers split.
        """
        full_numel = sum(math.prod(self._hf_shapes[name]) for name in self._get_hf_names(shard, ep_rank=0))
        if shard.mapping.partition is not Partition.VOCAB and shard.shape.numel() >= full_numel:
            return None
        return self._tp_group if shard.mapping.local_expert is None else self._etp_group


def _iter_shards(stage: Any) -> Iterator[tuple[_ShardInfo, Tensor]]:
    """Yield a stage's parameters and its routers' expert biases, which are buffers."""
    first_layer = stage.decoder.layers[0].layer_number - 1
    tensors = dict(stage.named_parameters())
    tensors |= {name: buffer for name, buffer in stage.named_buffers() if name.endswith("expert_bias")}
    for name, tensor in tensors.items():
        is_tied_copy = name == "output_layer.weight" and stage.share_embeddings_and_output_weights
        mapped_name = "embedding.word_embeddings.weight" if is_tied_copy else name
        mapping = find_mapping(mapped_name, first_layer, stage.config.multi_latent_attention)
        if mapping is None:
            raise ValueError(f"Megatron's {name} has no Hugging Face name")
        yield _ShardInfo(mapping, tensor.shape, tensor.dtype, is_tied_copy), tensor
