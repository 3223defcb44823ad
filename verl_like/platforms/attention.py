"""Variable-length causal attention in plain matrix products. It runs anywhere, and checks the faster kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Past this many keys, the probabilities are recomputed in the backward pass, so that memory stays linear in length.
_KEPT_KEYS = 256


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None  # A token sees this many, itself included.
    softcap: float | None = None


@dataclass(frozen=True)
class BlockSizes:
    """How `blocked_attention` cuts its work. The defaults stay in a CPU's cache."""

    most_queries: int = 128  # In a block. One with many keys has fewer, down to `least_queries`.
    least_queries: int = 128
    pairs: int = 2**18  # Of a query and a key, in one matmul.
    similar: tuple[int, int] = (32, 64)  # Blocks whose queries and keys round up to the same multiples are batched.


class _Block(NamedTuple):
    queries: range
    keys: range  # Those that its queries can see, as places in `key_index`.


class _Bucket(NamedTuple):
    """Blocks of about one size, padded to exactly one by repeating their last entry."""

    queries: Tensor  # [blocks, rows]
    keys: Tensor  # [blocks, columns]
    own_column: Tensor  # [blocks, rows]


class Spans:
    """The sequences of a packed row. Each one's queries are its last tokens, and its keys may be shared with others.

    `key_index` lists where each sequence's keys lie in the row, sequence after sequence.
    """

    def __init__(self, queries: Sequence[int], keys: Sequence[int], key_index: Tensor) -> None:
        self.queries, self.keys, self.key_index = queries, keys, key_index
        self._plans: dict[tuple[int | None, BlockSizes], tuple[list[_Bucket], Tensor]] = {}

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        on_device = partial(torch.tensor, dtype=torch.int32, device=self.key_index.device)
        return on_device([0, *accumulate(self.queries)]), on_device([0, *accumulate(self.keys)])

    def buckets(self, window: int | None, sizes: BlockSizes) -> tuple[list[_Bucket], Tensor]:
        """And where each query lies among the buckets' rows. Every layer uses the same."""
        if (window, sizes) not in self._plans:
            buckets, places, rows = [], [0] * sum(self.queries), 0
            for blocks in self._similar_blocks(window, sizes):
                buckets.append(self._bucket(blocks))
                for block in blocks:
                    places[block.queries.start : block.queries.stop] = range(rows, rows + len(block.queries))
                    rows += buckets[-1].queries.shape[1]
            self._plans[window, sizes] = buckets, self.key_index.new_tensor(places)
        return self._plans[window, sizes]

    def _similar_blocks(self, window: int | None, sizes: BlockSizes) -> list[list[_Block]]:
        by_size: dict[tuple[int, int], list[list[_Block]]] = {}
        ends = zip(accumulate(self.queries), accumulate(self.keys), strict=True)
        for queries, keys, (query_end, key_end) in zip(self.queries, self.keys, ends, strict=True):
            height = min(max(sizes.pairs // max(min(keys, window or keys), 1), sizes.least_queries), sizes.most_queries)
            for start in range(query_end - queries, query_end, height):
                stop, shift = min(start + height, query_end), key_end - query_end
                first_key = max(key_end - keys, start + shift + 1 - window if window else 0)
                block = _Block(range(start, stop), range(first_key, stop + shift))
                size = round_up(len(block.queries), sizes.similar[0]), round_up(len(block.keys), sizes.similar[1])
                runs = by_size.setdefault(size, [[]])
                if len(runs[-1]) * size[0] * size[1] >= sizes.pairs:
                    runs.append([])
                runs[-1].append(block)
        return [run for runs in by_size.values() for run in runs]

    def _bucket(self, blocks: list[_Block]) -> _Bucket:
        def padded(ranges: list[range], multiple: int) -> Tensor:
            start, last = self.key_index.new_tensor([[r.start for r in ranges], [r[-1] for r in ranges]])[:, :, None]
            return (start + torch.arange(round_up(max(map(len, ranges)), multiple), device=last.device)).minimum(last)

        queries, keys = padded([block.queries for block in blocks], 8), padded([block.keys for block in blocks], 16)
        shift = queries.new_tensor([len(block.keys) - block.queries.stop for block in blocks])
        return _Bucket(queries, self.key_index[keys], queries + shift[:, None])


class _SelectShared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape = rows.shape
        ctx.save_for_backward(index)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return sum_of_copies(grads[0], ctx.saved_tensors[0], ctx.shape).to(grads[0].dtype), None


def select_shared(rows: Tensor, index: Tensor) -> Tensor:
    """`index_select` of rows that may be taken many times. Torch's own would sum their gradients in bfloat16."""
    is_exact = rows.dtype.itemsize >= 4 or not (rows.requires_grad and torch.is_grad_enabled())
    return rows.index_select(0, index) if is_exact else _SelectShared.apply(rows, index)


def sum_of_copies(copies: Tensor, index: Tensor, shape: Sequence[int]) -> Tensor:
    """The transpose of `index_select`, in float32."""
    return copies.new_zeros(shape, dtype=torch.float).index_add_(0, index, copies.float())


def _masked(scores: Tensor, own_column: Tensor, window: int | None) -> Tensor:
    """Scores of [key heads, blocks, rows, sharing heads, columns], and for each block and row its token's column."""
    own, columns = own_column[:, :, None, None], torch.arange(scores.shape[-1], device=scores.device)
    hidden = (columns > own) | (columns <= own - window) if window else columns > own
    return scores + scores.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def causal_softmax(scores: Tensor, own_column: Tensor, window: int | None) -> Tensor:
    return _masked(scores, own_column, window).softmax(-1)


def normalized_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions, sizes: BlockSizes
) -> tuple[Tensor, Tensor]:
    """In float32, with the log of each softmax's sum."""
    both = blocked_attention(query.float(), key.float(), value.float(), spans, options, sizes, with_normalizer=True)
    return both[..., :-1], both[..., -1]


def blocked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    options: AttentionOptions,
    sizes: BlockSizes = BlockSizes(),
    with_normalizer: bool = False,
    softmax: Callable[..., Tensor] = causal_softmax,
) -> Tensor:
    buckets, places = spans.buckets(options.window, sizes)
    heads, rows = key.shape[1], torch.cat([bucket.queries.flatten() for bucket in buckets])
    queries = query.index_select(0, rows).split([bucket.queries.numel() for bucket in buckets])
    attend, outputs = partial(_attend, options, with_normalizer, softmax), []
    for bucket, part in zip(buckets, queries, strict=True):
        arguments = part.unflatten(1, (heads, -1)).transpose(0, 1), key, value, bucket
        recompute = bucket.keys.shape[1] > _KEPT_KEYS and torch.is_grad_enabled()
        outputs.append(checkpoint(attend, *arguments, use_reentrant=False) if recompute else attend(*arguments))
    return torch.cat(outputs).index_select(0, places).flatten(1, 2)


def attention_scores(query: Tensor, key: Tensor, options: AttentionOptions) -> Tensor:
    scores = (query * options.scale) @ key.mT
    return (scores / options.softcap).tanh() * options.softcap if options.softcap else scores


def _attend(
    options: AttentionOptions,
    with_normalizer: bool,
    softmax: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bucket: _Bucket,
) -> Tensor:
    """From queries of [key heads, blocks * rows, sharing heads, size] to outputs with the first two swapped."""
    heads, _, sharing, size = query.shape
    key, value = (
        select_shared(tensor, bucket.keys.flatten()).unflatten(0, bucket.keys.shape).permute(2, 0, 1, 3).contiguous()
        for tensor in (key, value)
    )
    # The query heads that share a key head become rows of its product.
    scores = attention_scores(query.reshape(heads, len(bucket.keys), -1, size), key, options)
    masking = scores.unflatten(2, (-1, sharing)), bucket.own_column, options.window
    output = softmax(*masking).flatten(2, 3) @ value
    if with_normalizer:
        output = torch.cat([output, _masked(*masking).logsumexp(-1, keepdim=True).flatten(2, 3)], -1)
    return output.view(heads, -1, sharing, output.shape[-1]).transpose(0, 1)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
