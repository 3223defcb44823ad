"""Reshards weights between a rank's Megatron pipeline stages and a stream of full Hugging Face tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from verl_like.errors import ConfigError
from verl_like.parallel.collectives import all_gather
from verl_like.training.megatron.hf_layout import HfLayout
from verl_like.training.megatron.mapping import Partition, WeightMapping, find_mapping, hf_to_megatron, megatron_to_hf


@dataclass(frozen=True)
class _ShardInfo:
    """What the other pipeline ranks need to know of a rank's shard of one Megatron weight."""

    mapping: WeightMapping
    shape: torch.Size
    dtype: torch.dtype
    is_tied_copy: bool  # The last stage's copy of tied embeddings.


class WeightBridge:
    """Loads Hugging Face weights into this rank's stages, and gathers them back for a weight sync or an export.

    Only the text decoder runs. A vision tower stays as it was loaded, in host memory, so that the model stays whole.
    """

    def __init__(self, stages: list[Any], skeleton: Any) -> None:
        config = stages[0].config
        self.layout = HfLayout(skeleton)
        self._text_config = skeleton.config.get_text_config()
        self.vision_weights = {
            name: torch.empty(shape, dtype=config.params_dtype, device="cpu")
            for name, shape in self.layout.vision_shapes.items()
        }
        self._pp_group = parallel_state.get_pipeline_model_parallel_group()
        self._ep_group = parallel_state.get_expert_model_parallel_group()
        self._tp_group = parallel_state.get_tensor_model_parallel_group()
        self._etp_group = parallel_state.get_expert_tensor_parallel_group()
        self._num_local_experts = (config.num_moe_experts or 0) // self._ep_group.size()
        self._local_shards = [shard for stage in stages for shard in _iter_shards(stage)]
        self._shards_by_pp_rank: list[Any] = [None] * self._pp_group.size()
        dist.all_gather_object(self._shards_by_pp_rank, [shard for shard, _ in self._local_shards], self._pp_group)
        self._check_every_weight_is_held()

    def _check_every_weight_is_held(self) -> None:
        shards = [shard for shards in self._shards_by_pp_rank for shard in shards]
        ep_ranks = range(self._ep_group.size())
        held = {name for shard in shards for ep_rank in ep_ranks for name in self._get_hf_names(shard, ep_rank)}
        if differing := held ^ self.layout.part_shapes.keys():
            raise ConfigError(
                f"Megatron's layers and this model differ in {min(differing)}, which only one of them has. "
                "Check megatron.override_transformer_config, or use strategy=fsdp."
            )

    def required_names(self) -> list[str]:
        """Return the names of the Hugging Face weights of which this rank holds a part."""
        names = dict.fromkeys(self.layout.weight_of[part] for part in self._index_local_shards())
        return [*names, *self.vision_weights]

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy this rank's part of each full weight into its stages. Every one of `required_names` must arrive."""
        missing, unfilled = set(self.required_names()), self._index_local_shards()
        pending: dict[str, Tensor] = {}  # Parts of fused weights whose other parts have not arrived yet.
        for name, full in weights:
            if name not in missing:
                continue
            missing.remove(name)
            if name in self.vision_weights:
                self.vision_weights[name].copy_(full)
                continue
            for part, value in self.layout.split(name, full).items():
                if part not in unfilled:
                    continue
                shard, tensor = unfilled.pop(part)
                pending[part] = value
                parts = self._get_hf_names(shard, self._ep_group.rank())
                if not any(other in unfilled for other in parts):
                    tensor.detach().copy_(self._build_shard(shard, [pending.pop(other) for other in parts]))
        if missing:
            raise ValueError(f"no weights came for {', '.join(sorted(missing))}")

    def all_gather_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every full Hugging Face weight on every rank."""
        yield from self.layout.join(self._all_gather_parts())
        device = self._local_shards[0][1].device
        yield from ((name, weight.to(device)) for name, weight in self.vision_weights.items())

    def iter_local_shards(self) -> Iterator[tuple[WeightMapping, list[str], Any, Tensor]]:
        """Yield each shard of this rank but a tied copy: its mapping, its parts' names, its TP group, and its data."""
        for shard, tensor in self._local_shards:
            if not shard.is_tied_copy:
                names = self._get_hf_names(shard, self._ep_group.rank())
                yield shard.mapping, names, self._get_tp_group(shard), tensor.detach()

    def sharded_vision_weights(self) -> dict[str, Any]:
        """Return the vision tower's entries in a sharded state dict, under their Hugging Face names."""
        return {
            name: ShardedTensor.from_rank_offsets(name, weight, replica_id=dist.get_rank())
            for name, weight in self.vision_weights.items()
        }

    def _all_gather_parts(self) -> Iterator[tuple[str, Tensor]]:
        """Broadcast each shard over the pipeline while it is small, and then all-gather it over EP and TP."""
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
                    shapes = [self.layout.part_shapes[name] for name in names]
                    yield from zip(
                        names,
                        megatron_to_hf(shard.mapping.partition, tp_shards, shapes, self._text_config),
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
            text_config=self._text_config,
        )

    def _index_local_shards(self) -> dict[str, tuple[_ShardInfo, Tensor]]:
        """Return this rank's shards by the name of each part in them."""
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
        full_numel = sum(self.layout.part_shapes[name].numel() for name in self._get_hf_names(shard, ep_rank=0))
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
