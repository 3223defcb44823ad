"""Writes one Hugging Face model from many ranks. Each weight is gathered only to the rank whose file holds it."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.models.weights.names import HubNameConverter, weight_shapes
from verl_like.models.weights.shares import plan_shares
from verl_like.models.weights.unloaded import UnloadedWeights
from verl_like.models.weights.writer import (
    WeightFile,
    copy_for_export,
    rename_weight_files,
    write_index_and_configs,
    write_weight_files,
)
from verl_like.training.digests import fsync
from verl_like.training.weight_shards import ShardedWeights, WeightShard, exchange_shards


class ShardedExport:
    """One rank's part in a model's exports. Only the constructor reads the skeleton's state, so `write` may run while
    the model trains.

    The weights travel in rounds, in each of which every writer gets one bucket. So a rank holds one file, one bucket,
    and its own shards of the other writers' buckets.
    """

    def __init__(self, skeleton: Any, dtype: torch.dtype, unloaded: UnloadedWeights | None) -> None:
        self._skeleton, self._dtype, self._unloaded = skeleton, dtype, unloaded
        self._converter = HubNameConverter(skeleton)
        self._shapes = weight_shapes(skeleton)
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        shares = plan_shares(self._shapes, self._converter, dtype, self._world_size)
        # Evenly spaced, so that few writers use the links and the memory of many nodes.
        by_rank = {index * self._world_size // len(shares): share for index, share in enumerate(shares)}
        self._buckets = by_rank.get(self._rank, [])
        self._num_rounds = max(map(len, shares))
        self._round_and_writer = {
            name: (number, rank)
            for rank, share in by_rank.items()
            for number, bucket in enumerate(share)
            for name in bucket
        }

    def write(self, weights: ShardedWeights, directory: Path, group: Any) -> list[Path]:
        """Write this rank's weight files, flush them and return them. Rank 0 adds the index and the configs.

        Every rank of the gloo `group` must call this. One that fails goes on with the collectives, and only it raises.
        """
        rounds = self._gather(weights.shards, group)
        count = None
        counts: list[Any] = [None] * self._world_size
        try:
            files = self._write_files(self._assemble(weights, rounds), directory)
            count = len(files)
        finally:
            deque(rounds, maxlen=0)
            dist.all_gather_object(counts, count, group)
        if None in counts:
            return []
        files_by_rank: Any = None if self._rank else [None] * self._world_size
        try:
            files = rename_weight_files(files, num_before=sum(counts[: self._rank]), total=sum(counts))
        finally:
            dist.gather_object(files, files_by_rank, group=group)
        for file in files:
            fsync(file.path)
        if self._rank == 0:
            write_index_and_configs(self._skeleton, list(chain(*files_by_rank)), self._dtype, directory)
        return [file.path for file in files]

    def _gather(self, shards: list[WeightShard], group: Any) -> Iterator[list[WeightShard]]:
        """Run the rounds, and yield the shards that each brings to this rank."""
        to_send: list[list[tuple[int, WeightShard]]] = [[] for _ in range(self._num_rounds)]
        for shard in shards:  # A fused shard goes to each bucket that has one of its weights.
            for number, writer in {self._round_and_writer[name] for name in shard.names}:
                to_send[number].append((writer, shard))
        for addressed in to_send:
            outgoing: list[list[WeightShard]] = [[] for _ in range(self._world_size)]
            for writer, shard in addressed:
                outgoing[writer].append(shard)
            yield exchange_shards(outgoing, group)

    def _assemble(self, weights: ShardedWeights, rounds: Iterator[list[WeightShard]]) -> Iterator[tuple[str, Tensor]]:
        for names, shards in zip(self._buckets, rounds, strict=False):
            missing = {name: self._shapes[name] for name in names}
            for name, tensor in weights.assemble(names, shards):
                if tensor.shape == missing.get(name):
                    del missing[name]
                    yield name, tensor
            if missing:
                raise ValueError(f"the ranks' shards do not make up {min(missing)}")
        deque(rounds, maxlen=0)  # Before the last file is written, for which the other ranks need not wait.

    def _write_files(self, weights: Iterator[tuple[str, Tensor]], directory: Path) -> list[WeightFile]:
        if not self._buckets:
            return []
        copies = copy_for_export(self._converter, weights, self._dtype)
        return write_weight_files(chain(copies, self._unloaded.read() if self._unloaded else ()), directory, self._rank)
