"""Which rows each rank runs, and in which micro-batch. Nothing has to divide evenly."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

from verl_like.batch import Batch
from verl_like.chat.template import shared_length

# Of a chunk's tokens. For less, it is better left free to balance the ranks.
_WORTH_SHARING = 1 / 8


@dataclass(frozen=True)
class Split:
    token_budget: int  # Of a micro-batch. A row or pair that alone is larger runs alone.
    keep_together: str | None = None  # A column whose equal values must share a micro-batch.
    shares_prompts: bool = True  # False for a model that takes padded rows.
    # For each rank, which share of the batch it gets, and whether it answers for it. By default each has its own.
    seats: tuple[tuple[int, bool], ...] | None = None
    stages: int = 1  # Of a pipeline, which needs several micro-batches to keep them busy.
    # Attending to this many keys costs a token as much as all its products with the weights.
    keys_to_a_token: float = math.inf


@dataclass
class _Chunk:
    rows: list[int] = field(default_factory=list)
    tokens: int = 0


def plan(batch: Batch, ranks: int, split: Split) -> list[list[list[int]]]:
    """For each rank, the same number of micro-batches, as lists of rows. Some may be empty."""
    chunks = _chunks(batch, split, split.token_budget)
    if split.stages > 1:
        even = -(-sum(chunk.tokens for chunk in chunks) // (ranks * split.stages * 2))
        split = replace(split, token_budget=min(split.token_budget, even))
        chunks = _chunks(batch, split, split.token_budget)
    if len(chunks) < 2 * ranks and ranks > 1:  # Too coarse to balance: computing a prompt twice beats an idle rank.
        chunks = _chunks(batch, split, min(split.token_budget, -(-sum(chunk.tokens for chunk in chunks) // ranks)))

    schedule: list[list[_Chunk]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    prompts, lengths = batch["prompt_ids"], batch.lengths.tolist()

    def work(chunk: _Chunk) -> float:
        pairs = sum(lengths[row] * (len(prompts[row]) + lengths[row] / 2) for row in chunk.rows)
        once = chunk.tokens - sum(lengths[row] for row in chunk.rows)  # Of the prompts, or of padding.
        return chunk.tokens + (pairs + once * len(prompts[chunk.rows[0]]) / 2) / split.keys_to_a_token

    for chunk in sorted(chunks, key=work, reverse=True):
        rank = loads.index(min(loads))
        loads[rank] += work(chunk)
        home = next((micro for micro in schedule[rank] if micro.tokens + chunk.tokens <= split.token_budget), None)
        if home is None or not split.shares_prompts:
            schedule[rank].append(chunk)
        else:
            home.rows += chunk.rows
            home.tokens += chunk.tokens
    most = max(map(len, schedule))
    return [[micro.rows for micro in rank] + [[] for _ in range(most - len(rank))] for rank in schedule]


def _chunks(batch: Batch, split: Split, limit: int) -> list[_Chunk]:
    """Runs of rows that share a prompt, or much of one, cut at `limit` tokens."""
    prompts, lengths = batch["prompt_ids"], batch.lengths.tolist()
    units = batch.rows_by(split.keep_together) if split.keep_together else [[row] for row in range(len(batch))]

    def cost(rows: list[int]) -> int:
        if not split.shares_prompts:
            return len(rows) * max(len(prompts[row]) + lengths[row] for row in rows)
        return sum(lengths[row] for row in rows) + sum(map(len, {prompts[row] for row in rows}))

    by_prompt: dict[tuple[int, ...], list[_Chunk]] = {}
    for unit in units:
        chunks = by_prompt.setdefault(prompts[unit[0]], [])
        if chunks and (tokens := cost(chunks[-1].rows + unit)) <= limit:
            chunks[-1] = _Chunk(chunks[-1].rows + unit, tokens)
        else:
            chunks.append(_Chunk(unit, cost(unit)))
    return _joined(by_prompt, limit) if split.shares_prompts else [c for chunks in by_prompt.values() for c in chunks]


def _joined(by_prompt: dict[tuple[int, ...], list[_Chunk]], limit: int) -> list[_Chunk]:
    """Sorting brings together the prompts that begin alike: with a system prompt, examples, or earlier turns."""
    joined: list[_Chunk] = []
    for before, prompt in pairwise([(), *sorted(by_prompt)]):
        shared, (first, *rest) = shared_length(before, prompt), by_prompt[prompt]
        if shared > _WORTH_SHARING * first.tokens and (tokens := joined[-1].tokens + first.tokens - shared) <= limit:
            first = _Chunk(joined.pop().rows + first.rows, tokens)
        joined += [first, *rest]
    return joined
