"""Context parallelism (CP): the tokens of a packed batch, shared prefixes included, are sharded over ranks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.context_parallel.ring_attention import KVBlockMetadata, ring_attention
from verl_like.models.packing import HeadFunction, PackedBatch
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.parallel.collectives import all_reduce, all_to_all
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, select_shared
from verl_like.platforms.transfer import upload


@dataclass(frozen=True)
class ContextParallel:
    """A CP process group and its attention algorithm, "ulysses" or "ring". The default is no context parallelism."""

    group: Any = None
    mode: str = "ulysses"

    def pack_and_shard(self, batch: Batch, platform: Platform, device: torch.device, multiple: int = 1) -> PackedBatch:
        """Pack a batch and return this rank's shard. All shards have one length, a multiple of `multiple`."""
        if self.group is None or self.group.size() == 1:
            return PackedBatch(batch, platform, device, multiple)
        shard_class = _UlyssesShard if self.mode == "ulysses" else _RingShard
        return shard_class(batch, platform, device, multiple=multiple, group=self.group)


class _Shard(PackedBatch):
    """One CP rank's tokens. Its `logit_indices` are -1 where another rank holds the token.

    Each rank runs the head on its own tokens. The outputs are then all-reduced, so that a loss sees whole sequences.
    """

    _group: Any

    def _keep_tokens(self, indices: np.ndarray, padded_length: int) -> None:
        """Drop all but the tokens at these indices of the packed row, and pad those to `padded_length`."""
        tree = self._tree
        global_to_local = np.full(tree.num_tokens, -1)
        global_to_local[indices] = np.arange(len(indices))
        logit_indices = global_to_local[tree.logit_indices]
        # A dummy token is added and dropped: a rank that holds only prompt tokens must still join the backward pass.
        head_tokens = np.append(np.flatnonzero(logit_indices >= 0), 0)
        inputs = (np.pad(each[indices], (0, padded_length - len(indices))) for each in (tree.token_ids, tree.positions))
        self.token_ids, self.positions, self.logit_indices, self._global_indices, self._head_tokens = upload(
            [*inputs, logit_indices, indices, head_tokens], self.token_ids.device
        )

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        local = super().mrope_positions(vision)[:, self._global_indices]
        return F.pad(local, (0, len(self.token_ids) - len(self._global_indices)))

    def apply_head(self, hidden: Tensor, head: HeadFunction) -> dict[str, Tensor]:
        tokens = self._head_tokens
        local_outputs = head(select_shared(hidden, self.logit_indices[tokens].clamp(min=0)), tokens)
        outputs = {}
        for name, local in local_outputs.items():
            zeros = local.new_zeros(len(self.logit_indices), *local.shape[1:])
            outputs[name] = all_reduce(zeros.index_copy(0, tokens[:-1], local[:-1]), self._group)
        return outputs


class _UlyssesShard(_Shard):
    """DeepSpeed-Ulysses: a rank holds a contiguous slice of the tokens, and attends over all tokens for some heads."""

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, *, multiple: int, group: Any) -> None:
        super().__init__(batch, platform, device, multiple * group.size())
        self._group = group
        length = len(self.token_ids) // group.size()
        self._keep_tokens(np.arange(length) + length * group.rank(), length)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cp_size, num_kv_heads = self._group.size(), key.shape[1]
        if (repeats := cp_size // math.gcd(cp_size, num_kv_heads)) > 1:  # Under GQA the KV heads may not split evenly.
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        query, key, value = (
            all_to_all(x.unflatten(1, (cp_size, -1)).transpose(0, 1), self._group).flatten(0, 1)
            for x in (query, key, value)
        )
        output = super().attend(query, key, value, options).unflatten(0, (cp_size, -1))
        return all_to_all(output, self._group).transpose(0, 1).flatten(1, 2)


class _RingShard(_Shard):
    """Striped ring attention: rank r holds the tokens at positions r, r + cp_size, r + 2 * cp_size and so on.

    Striping gives every rank the same work, and its attention to any rank's KV block is again plain causal attention.
    """

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, *, multiple: int, group: Any) -> None:
        super().__init__(batch, platform, device)
        self._group = group
        cp_size = group.size()
        indices_per_rank = [np.flatnonzero(self._tree.positions % cp_size == rank) for rank in range(cp_size)]
        global_to_local = np.empty(self._tree.num_tokens, np.int64)
        for indices in indices_per_rank:
            global_to_local[indices] = np.arange(len(indices))
        self._blocks = [self._build_block_metadata(kv_rank, global_to_local) for kv_rank in range(cp_size)]
        max_length = max(map(len, indices_per_rank))
        self._keep_tokens(indices_per_rank[group.rank()], max_length + -max_length % multiple)

    def _build_block_metadata(self, kv_rank: int, global_to_local: np.ndarray) -> KVBlockMetadata | None:
        """Work out which local queries see which of `kv_rank`'s keys. Return None if no query sees any."""
        cp_rank, cp_size = self._group.rank(), self._group.size()
        queries, keys = [], []
        for path, prefix_length in self._tree.segments:
            start = max(prefix_length, kv_rank)
            if positions := range(start + (cp_rank - start) % cp_size, len(path), cp_size):
                queries.append(global_to_local[path[positions.start :: cp_size]])
                keys.append(global_to_local[path[kv_rank : positions[-1] + 1 : cp_size]])
        if not queries:
            return None
        device, key_index = self.token_ids.device, torch.from_numpy(np.concatenate(keys))
        sequences = VarlenMetadata(list(map(len, queries)), list(map(len, keys)), key_index, device)
        return KVBlockMetadata(upload([np.concatenate(queries)], device)[0], sequences)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return ring_attention(
            query, key, value, blocks=self._blocks, options=options, platform=self._platform, group=self._group
        )
