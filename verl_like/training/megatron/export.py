"""A Megatron model's shards for an export, and putting them together again."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from verl_like.training.megatron.hf_layout import HfLayout
from verl_like.training.megatron.mapping import Partition, megatron_to_hf
from verl_like.training.megatron.weight_bridge import WeightBridge
from verl_like.training.weight_shards import ShardedWeights, WeightShard


class _Place(NamedTuple):
    parts: tuple[str, ...]
    partition: Partition
    tp_rank: int


def collect_export_shards(bridge: WeightBridge, text_config: Any) -> ShardedWeights:
    """Return this rank's shards. The data-parallel ranks, which hold the same ones, take turns."""
    dense_replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    shards = []
    for index, (mapping, parts, tp_group, tensor) in enumerate(bridge.iter_local_shards()):
        if mapping.local_expert is None:
            replicas, tp_rank = dense_replicas, parallel_state.get_tensor_model_parallel_rank()
        else:
            replicas = parallel_state.get_expert_data_parallel_group()
            tp_rank = parallel_state.get_expert_tensor_parallel_rank()
        if index % replicas.size() == replicas.rank() and (tp_group or tp_rank == 0):
            names = tuple(bridge.layout.weight_of[part] for part in parts)
            shards.append(WeightShard(names, _Place(tuple(parts), mapping.partition, tp_rank), tensor, tensor.dtype))
    for index, (name, weight) in enumerate(bridge.vision_weights.items()):
        if index % dist.get_world_size() == dist.get_rank():
            shards.append(WeightShard((name,), None, weight, weight.dtype))
    return ShardedWeights(shards, partial(_assemble, bridge.layout, text_config))


def _assemble(
    layout: HfLayout, text_config: Any, names: list[str], shards: list[WeightShard]
) -> Iterator[tuple[str, Tensor]]:
    wanted = set(names)
    by_parts = defaultdict[tuple[str, ...], list[WeightShard]](list)
    for shard in shards:
        if shard.place:
            by_parts[shard.place.parts].append(shard)
        else:
            yield shard.names[0], shard.tensor

    def unfuse() -> Iterator[tuple[str, Tensor]]:
        for parts, tp_shards in by_parts.items():
            tensors = [shard.tensor for shard in sorted(tp_shards, key=lambda shard: shard.place.tp_rank)]
            shapes = [layout.part_shapes[part] for part in parts]
            whole = megatron_to_hf(tp_shards[0].place.partition, tensors, shapes, text_config)
            yield from (
                (part, each) for part, each in zip(parts, whole, strict=True) if layout.weight_of[part] in wanted
            )

    yield from layout.join(unfuse())
