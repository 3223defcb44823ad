"""Context parallelism (CP): the tokens of a packed batch, shared prefixes included, are sharded over ranks."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.batch import Batch
from verl_like.batch.routed_experts import NO_EXPERT
from verl_like.errors import ConfigError
from verl_like.models.context_parallel.ring_attention import KVBlockMetadata, ring_attention
from verl_like.models.packing import HeadFunction, PackedBatch
from verl_like.models.recurrent.recurrence import Recurrence
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.parallel.collectives import all_gather, all_reduce, all_to_all
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, select_shared
from verl_like.platforms.sparse_attention import Indexer, select_varlen_keys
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
        if self._routed_experts is not None:
            padding = [(0, padded_length - len(indices)), (0, 0), (0, 0)]
            self._routed_experts = np.pad(self._routed_experts[indices], padding, constant_values=NO_EXPERT)

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Scan all tokens for some of the heads, as Ulysses attends. Round a ring, ranks would wait for a state."""
        cp_rank, cp_size, num_heads = self._group.rank(), self._group.size(), inputs[0].shape[1]
        # Heads that do not split evenly are made up with zeros, for which each group must first become its heads.
        num_extra = -num_heads % cp_size

        def split_heads(rows: Tensor) -> Tensor:
            """Map `[n, num_groups, ...]` to `[cp_size, n, groups of one rank, ...]`."""
            num_groups = rows.shape[1]
            if num_extra and num_groups > 1:
                rows = rows.repeat_interleave(num_heads // num_groups, 1)
                rows = F.pad(rows, (0, 0) * (rows.ndim - 2) + (0, num_extra))
            elif (repeats := cp_size // math.gcd(cp_size, num_groups)) > 1:
                rows = rows.repeat_interleave(repeats, 1)
            return rows.unflatten(1, (cp_size, -1)).transpose(0, 1)

        recurrence = recurrence.map_weights(lambda weight: split_heads(weight[None])[cp_rank, 0])
        inputs = tuple(self._to_row_order(all_to_all(split_heads(x), self._group).flatten(0, 1)) for x in inputs)
        output = self._to_rank_order(super().recur(recurrence, *inputs)).unflatten(0, (cp_size, -1))
        return all_to_all(output, self._group).transpose(0, 1).flatten(1, 2)[:, :num_heads]

    def _to_row_order(self, rows: Tensor) -> Tensor:
        """Turn every rank's tokens, one rank after another, into the packed row."""
        return rows

    def _to_rank_order(self, rows: Tensor) -> Tensor:
        """The inverse of `_to_row_order`."""
        return rows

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
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(cp_size)[self._group.rank()])
        output = super().attend(query, key, value, options).unflatten(0, (cp_size, -1))
        return all_to_all(output, self._group).transpose(0, 1).flatten(1, 2)

    def _select_top_k(self, indexer: Indexer) -> Tensor:
        """Select for this rank's tokens, and return the selection of all ranks' tokens, which `attend` needs."""
        start = len(self.token_ids) * self._group.rank()
        varlen = self._varlen_metadata.slice_queries(start, start + len(self.token_ids))
        keys = torch.cat(all_gather(indexer.compute_keys(), self._group))
        selected = select_varlen_keys(indexer, keys, varlen, self._platform.attention_blocks)
        return torch.cat(all_gather(selected, self._group))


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
        self._global_to_local = global_to_local
        self._blocks_by_chunk_size: dict[int | None, list[KVBlockMetadata | None]] = {}
        max_length = max(map(len, indices_per_rank))
        padded_length = max_length + -max_length % multiple
        self._keep_tokens(indices_per_rank[group.rank()], padded_length)
        (self._gathered_indices,) = upload([self._tree.positions % cp_size * padded_length + global_to_local], device)

    def _to_row_order(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._gathered_indices)

    def _to_rank_order(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(len(self.token_ids) * self._group.size(), *rows.shape[1:])
        return padded.index_copy(0, self._gathered_indices, rows)

    def _build_block_metadata(self, kv_rank: int, chunk_size: int | None) -> KVBlockMetadata | None:
        """Work out which local queries see which of `kv_rank`'s keys. Return None if no query sees any."""
        cp_rank, cp_size = self._group.rank(), self._group.size()
        queries, keys = [], []
        for path, prefix_length in self._tree.segments:
            size = chunk_size or len(path)  # Without chunked attention, a sequence is one chunk.
            for chunk_start in range(prefix_length - prefix_length % size, len(path), size):
                first_key = chunk_start + (kv_rank - chunk_start) % cp_size
                start, stop = max(prefix_length, first_key), min(chunk_start + size, len(path))
                if positions := range(start + (cp_rank - start) % cp_size, stop, cp_size):
                    queries.append(self._global_to_local[path[positions.start : stop : cp_size]])
                    keys.append(self._global_to_local[path[first_key : positions[-1] + 1 : cp_size]])
        if not queries:
            return None
        device, key_index = self.token_ids.device, torch.from_numpy(np.concatenate(keys))
        sequences = VarlenMetadata(list(map(len, queries)), list(map(len, keys)), key_index, device)
        return KVBlockMetadata(upload([np.concatenate(queries)], device)[0], sequences)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if (blocks := self._blocks_by_chunk_size.get(options.chunk_size)) is None:
            blocks = [self._build_block_metadata(kv_rank, options.chunk_size) for kv_rank in range(self._group.size())]
            self._blocks_by_chunk_size[options.chunk_size] = blocks
        return ring_attention(
            query, key, value, blocks=blocks, options=options, platform=self._platform, group=self._group
        )

    def select_keys(self, indexer: Indexer) -> Tensor | None:
        raise ConfigError(
            "context_parallel_mode=ring cannot run this model's sparse attention, in which a token selects its keys "
            "from the whole sequence. Set context_parallel_mode=ulysses."
        )
