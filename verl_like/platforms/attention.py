"""Variable-length causal attention in plain matmuls. It runs anywhere, and is the reference for the faster kernels.

Under GQA, `group_size` is the number of query heads that share one KV head.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from verl_like.platforms.transfer import upload

# Past this many keys, the probabilities are recomputed in the backward pass, so that memory stays linear in length.
_MAX_KEYS_WITHOUT_RECOMPUTE = 256


@dataclass(frozen=True)
class AttentionOptions:
    """One layer's settings of attention.

    An `AttentionKernel` only ever gets the first three. `Platform.attention` applies the others around it.
    """

    scale: float  # The softmax scale, usually head_dim ** -0.5.
    window: int | None = None  # The sliding window: a token sees this many tokens, itself included.
    softcap: float | None = None  # Scores become softcap * tanh(scores / softcap), as in Gemma 2.
    chunk_size: int | None = None  # Chunked attention, as in Llama 4: a token sees only its own chunk of positions.
    sinks: Tensor | None = None  # [num_heads]: a learned score in each softmax, with a value of zero, as in gpt-oss.
    # Sparse attention. [num_tokens, top_k], int32: the only positions of its sequence that a token sees, then -1s.
    selected_keys: Tensor | None = None


@dataclass(frozen=True)
class BlockSizes:
    """How `blocked_attention` cuts its work into blocks. The defaults stay in a CPU's cache."""

    max_queries: int = 128  # In a block. A block with many keys has fewer, down to `min_queries`.
    min_queries: int = 128
    max_pairs: int = 2**18  # The target number of (query, key) pairs in one batched matmul.
    # Blocks share a bucket if their numbers of queries and keys round up to the same multiples of these.
    bucket_multiples: tuple[int, int] = (32, 64)


class _Block(NamedTuple):
    """Consecutive queries of one sequence, and the keys that they can see."""

    queries: range
    keys: range  # Indices into `key_index`.


class _Bucket(NamedTuple):
    """Blocks of about one size that run as one batched matmul. Each is padded by repeating its last entry."""

    query_index: Tensor  # [num_blocks, num_queries]
    key_index: Tensor  # [num_blocks, num_keys]
    diagonal: Tensor  # [num_blocks, num_queries]: the column of each query's own key, the last that it sees.


class VarlenMetadata:
    """The sequences of a packed batch, for variable-length attention.

    Sequence i has `seqlens_k[i]` keys, and its last `seqlens_q[i]` tokens are its queries. `key_index`,
    `[sum(seqlens_k)]`, lists the rows of `key` and `value` that each sequence attends to, sequence after sequence.
    Sequences with a shared prefix list the same rows. To let a flash kernel find those and read them once, give
    `key_index` on the host, and name the `device` of the keys.
    """

    def __init__(
        self, seqlens_q: Sequence[int], seqlens_k: Sequence[int], key_index: Tensor, device: torch.device | None = None
    ) -> None:
        self.seqlens_q = seqlens_q
        self.seqlens_k = seqlens_k
        self.device = device or key_index.device
        self._given_key_index = key_index
        self.plans: dict[tuple[object, ...], Any] = {}  # What kernels have derived from this, for the later layers.

    @property
    def host_key_index(self) -> np.ndarray | None:
        """`key_index` as an array, if it was given on the host."""
        return self._given_key_index.numpy() if self._given_key_index.is_cpu else None

    @cached_property
    def key_index(self) -> Tensor:
        """The rows that the sequences attend to, on the device."""
        given = self._given_key_index
        return upload([given], self.device)[0] if given.is_cpu else given

    @cached_property
    def cu_seqlens(self) -> tuple[Tensor, Tensor]:
        """The cumulative lengths of the queries and of the keys, each int32 of `[num_sequences + 1]`."""
        queries, keys = upload([cumulative_lengths(self.seqlens_q), cumulative_lengths(self.seqlens_k)], self.device)
        return queries, keys

    @property
    def max_seqlens(self) -> tuple[int, int]:
        """The most queries and the most keys that a sequence has."""
        return max(self.seqlens_q), max(self.seqlens_k)

    def split_into_chunks(self, chunk_size: int) -> "VarlenMetadata":
        """Make each chunk of a sequence's positions a sequence of its own, and drop those that have no query."""
        if max(self.seqlens_k) <= chunk_size:
            return self
        if (case := ("chunks", chunk_size)) not in self.plans:
            seqlens_q, parts = [], []
            key_index = self._given_key_index.split(list(self.seqlens_k))
            for seqlen_q, rows in zip(self.seqlens_q, key_index, strict=True):
                first_query = len(rows) - seqlen_q
                for start in range(first_query - first_query % chunk_size, len(rows), chunk_size):
                    parts.append(rows[start : start + chunk_size])
                    seqlens_q.append(len(parts[-1]) - max(first_query - start, 0))
            self.plans[case] = VarlenMetadata(seqlens_q, list(map(len, parts)), torch.cat(parts), self.device)
        return self.plans[case]

    def slice_queries(self, start: int, stop: int) -> "VarlenMetadata":
        """Keep only the queries from `start` to before `stop`, and the keys that they see."""
        if (case := ("queries", start, stop)) not in self.plans:
            seqlens_q, parts = [], []
            key_index = self._given_key_index.split(list(self.seqlens_k))
            for seqlen_q, end, rows in zip(self.seqlens_q, accumulate(self.seqlens_q), key_index, strict=True):
                if (num_kept := min(end, stop) - max(end - seqlen_q, start)) > 0:
                    parts.append(rows[: len(rows) - max(end - stop, 0)])
                    seqlens_q.append(num_kept)
            self.plans[case] = VarlenMetadata(seqlens_q, list(map(len, parts)), torch.cat(parts), self.device)
        return self.plans[case]

    def plan_buckets(self, window: int | None, sizes: BlockSizes) -> tuple[list[_Bucket], Tensor]:
        """Return `blocked_attention`'s buckets, and each query's row in their concatenated outputs, `[num_tokens]`.

        The plan is cached, since every layer uses the same.
        """
        if (case := ("buckets", window, sizes)) not in self.plans:
            buckets = []
            output_rows = np.zeros(sum(self.seqlens_q), np.int64)
            row = 0
            for blocks in self._group_blocks(window, sizes):
                buckets.append(self._build_bucket(blocks))
                for queries, _ in blocks:
                    output_rows[queries.start : queries.stop] = np.arange(row, row + len(queries))
                    row += buckets[-1].query_index.shape[1]
            self.plans[case] = buckets, upload([output_rows], self.device)[0]
        return self.plans[case]

    def _group_blocks(self, window: int | None, sizes: BlockSizes) -> list[list[_Block]]:
        """Cut each sequence's queries into blocks, and return the blocks of each bucket."""
        groups_by_shape: dict[tuple[int, int], list[list[_Block]]] = {}
        query_multiple, key_multiple = sizes.bucket_multiples
        ends = zip(accumulate(self.seqlens_q), accumulate(self.seqlens_k), strict=True)
        for seqlen_q, seqlen_k, (query_end, key_end) in zip(self.seqlens_q, self.seqlens_k, ends, strict=True):
            visible_keys = max(min(seqlen_k, window or seqlen_k), 1)
            block_length = min(max(sizes.max_pairs // visible_keys, sizes.min_queries), sizes.max_queries)
            query_to_key = key_end - query_end
            for start in range(query_end - seqlen_q, query_end, block_length):
                stop = min(start + block_length, query_end)
                window_start = start + query_to_key + 1 - window if window else 0
                block = _Block(range(start, stop), range(max(key_end - seqlen_k, window_start), stop + query_to_key))
                shape = round_up(len(block.queries), query_multiple), round_up(len(block.keys), key_multiple)
                groups = groups_by_shape.setdefault(shape, [[]])
                if len(groups[-1]) * shape[0] * shape[1] >= sizes.max_pairs:
                    groups.append([])
                groups[-1].append(block)
        return [group for groups in groups_by_shape.values() for group in groups]

    def _build_bucket(self, blocks: list[_Block]) -> _Bucket:
        def pad(ranges: list[range], multiple: int) -> np.ndarray:
            start, last = np.array([[r.start for r in ranges], [r[-1] for r in ranges]])[:, :, None]
            return np.minimum(start + np.arange(round_up(max(map(len, ranges)), multiple)), last)

        queries = pad([block.queries for block in blocks], 8)
        keys = pad([block.keys for block in blocks], 16)
        query_to_column = np.array([len(block.keys) - block.queries.stop for block in blocks])
        query_index, key_entries, diagonal = upload([queries, keys, queries + query_to_column[:, None]], self.device)
        return _Bucket(query_index, self.key_index[key_entries], diagonal)


def cumulative_lengths(lengths: Sequence[int]) -> np.ndarray:
    """Return where each sequence starts and the last one ends, as a kernel's `cu_seqlens`."""
    return np.cumsum([0, *lengths], dtype=np.int32)


AttentionKernel = Callable[[Tensor, Tensor, Tensor, VarlenMetadata, AttentionOptions], Tensor]
"""An implementation of `Platform.dense_attention`."""


class _SelectShared(torch.autograd.Function):
    """`index_select` along dimension 0, whose backward pass accumulates in float32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape = rows.shape
        ctx.save_for_backward(index)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape, dtype=torch.float).index_add_(0, ctx.saved_tensors[0], grads[0].float())
        return total.to(grads[0].dtype), None


def select_shared(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]`, where a row may be taken many times, as a shared prompt's are.

    The copies' gradients are summed in float32. Torch's `index_select` would sum them in bfloat16.
    """
    needs_grad = rows.requires_grad and torch.is_grad_enabled()
    if needs_grad and rows.dtype.itemsize < 4:
        return _SelectShared.apply(rows, index)
    return rows.index_select(0, index)


def _apply_causal_mask(scores: Tensor, diagonal: Tensor, window: int | None) -> Tensor:
    """Add -inf to the scores past the diagonal or before the window. Shapes are as in `causal_softmax`."""
    diagonal = diagonal[:, :, None, None]
    columns = torch.arange(scores.shape[-1], device=scores.device)
    is_masked = columns > diagonal
    if window:
        is_masked = is_masked | (columns <= diagonal - window)
    return scores + scores.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)


def _hide_unselected(scores: Tensor, selected_keys: Tensor) -> Tensor:
    """Mask all but the columns `[num_blocks, num_queries, top_k]` of `scores`, shaped as in `causal_softmax`."""
    num_keys = scores.shape[-1]
    is_hidden = scores.new_ones(*selected_keys.shape[:2], num_keys + 1, dtype=torch.bool)
    is_hidden.scatter_(2, selected_keys.long() + 1, False)  # The first column takes the -1s.
    return scores.masked_fill(is_hidden[:, :, None, 1:], torch.finfo(scores.dtype).min)


def causal_softmax(scores: Tensor, diagonal: Tensor, window: int | None) -> Tensor:
    """Compute the masked softmax of `scores`, `[num_kv_heads, num_blocks, num_queries, group_size, num_keys]`.

    `diagonal`, `[num_blocks, num_queries]`, is the column of each query's own key.
    """
    return _apply_causal_mask(scores, diagonal, window).softmax(-1)


def blocked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    options: AttentionOptions,
    *,
    sizes: BlockSizes = BlockSizes(),
    append_lse: bool = False,
    softmax: Callable[..., Tensor] = causal_softmax,
) -> Tensor:
    """Compute `Platform.attention` block by block, with blocks of about one size batched into one matmul.

    With `append_lse`, the log-sum-exp of the keys' scores is one more entry after the output's head_dim.
    """
    if options.chunk_size:
        varlen = varlen.split_into_chunks(options.chunk_size)
    buckets, output_rows = varlen.plan_buckets(options.window, sizes)
    num_kv_heads = key.shape[1]
    query_index = torch.cat([bucket.query_index.flatten() for bucket in buckets])
    queries = query.index_select(0, query_index).split([bucket.query_index.numel() for bucket in buckets])
    attend = partial(_attend_bucket, options=options, append_lse=append_lse, softmax=softmax)
    outputs = []
    for bucket, bucket_query in zip(buckets, queries, strict=True):
        args = bucket_query.unflatten(1, (num_kv_heads, -1)).transpose(0, 1), key, value, bucket
        recompute = bucket.key_index.shape[1] > _MAX_KEYS_WITHOUT_RECOMPUTE and torch.is_grad_enabled()
        outputs.append(checkpoint(attend, *args, use_reentrant=False) if recompute else attend(*args))
    return torch.cat(outputs).index_select(0, output_rows).flatten(1, 2)


def blocked_attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions, *, sizes: BlockSizes
) -> tuple[Tensor, Tensor]:
    """Return `blocked_attention`'s output and its log-sum-exp, `[num_tokens, num_heads]`, computed in float32."""
    both = blocked_attention(query.float(), key.float(), value.float(), varlen, options, sizes=sizes, append_lse=True)
    return both[..., :-1], both[..., -1]


def _attend_bucket(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bucket: _Bucket,
    *,
    options: AttentionOptions,
    append_lse: bool,
    softmax: Callable[..., Tensor],
) -> Tensor:
    """Compute one bucket's attention.

    `query` is `[num_kv_heads, num_blocks * num_queries, group_size, head_dim]`. The result has the first two swapped.
    """
    num_kv_heads, _, group_size, head_dim = query.shape
    num_blocks, num_keys = bucket.key_index.shape

    def gather(tensor: Tensor) -> Tensor:
        """Return `[num_kv_heads, num_blocks, num_keys, head_dim]`."""
        rows = select_shared(tensor, bucket.key_index.flatten())
        return rows.unflatten(0, (num_blocks, num_keys)).permute(2, 0, 1, 3).contiguous()

    key, value = gather(key), gather(value)
    # The query heads of a GQA group become rows of their KV head's matmul.
    scores = (query.reshape(num_kv_heads, num_blocks, -1, head_dim) * options.scale) @ key.mT
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores.unflatten(2, (-1, group_size))
    if options.selected_keys is not None:  # With no window or chunks, a key's column is its position.
        scores = _hide_unselected(scores, options.selected_keys[bucket.query_index])
    output = softmax(scores, bucket.diagonal, options.window).flatten(2, 3) @ value
    if append_lse or options.sinks is not None:
        lse = _apply_causal_mask(scores.float(), bucket.diagonal, options.window).logsumexp(-1, keepdim=True)
        if options.sinks is not None:
            share = (lse - options.sinks.view(num_kv_heads, 1, 1, group_size, 1)).sigmoid()
            output = output * share.flatten(2, 3).to(output.dtype)
        if append_lse:
            output = torch.cat([output, lse.flatten(2, 3)], -1)
    return output.view(num_kv_heads, -1, group_size, output.shape[-1]).transpose(0, 1)


def round_up(number: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `number`."""
    return -(-number // multiple) * multiple
