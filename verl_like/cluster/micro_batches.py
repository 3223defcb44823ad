"""Dynamic micro-batching: which rows of a batch each data-parallel rank runs, and in which micro-batch.

Micro-batches are cut by a token budget, and ranks are balanced by estimated FLOPs, as with verl's `use_dynamic_bsz`
and sequence length balancing. Rows that share a prompt stay together, so that sequence packing computes the prompt
once. Nothing has to divide evenly.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from verl_like.batch import Batch
from verl_like.prefix import common_prefix_length

# Two chunks are merged only if their common prefix is more than this fraction of the second one's tokens. For a
# smaller saving, they are better left apart, to balance the ranks.
_MIN_SHARED_FRACTION = 1 / 8


@dataclass(frozen=True)
class MicroBatchSpec:
    """How to cut a batch into micro-batches, and which ranks run them."""

    token_budget: int  # The most tokens in a micro-batch. A row or pair that alone is larger runs alone.
    keep_together: str | None = None  # A column whose rows with equal values must share a micro-batch.
    uses_packing: bool = True  # False for a model that takes padded rows, and so cannot share a prompt.
    # Each rank's (dp_rank, is_output_rank). By default every rank is a data-parallel rank of its own.
    dp_assignments: tuple[tuple[int, bool], ...] | None = None
    pp_size: int = 1  # A pipeline needs several micro-batches to keep its stages busy.
    # A token's FLOPs in the linear layers, divided by its FLOPs to attend to one key.
    linear_to_attention_flops: float = math.inf


@dataclass
class _Chunk:
    """Rows that run in one micro-batch, and the tokens that they take there."""

    rows: list[int] = field(default_factory=list)
    num_tokens: int = 0

    def extend(self, other: "_Chunk") -> None:
        self.rows += other.rows
        self.num_tokens += other.num_tokens


def plan_micro_batches(batch: Batch, dp_size: int, spec: MicroBatchSpec) -> list[list[list[int]]]:
    """Return each data-parallel rank's micro-batches, as lists of row indices.

    Every rank gets the same number of micro-batches, since they run collectives together. Some may be empty.
    """
    token_budget = spec.token_budget
    chunks = _build_chunks(batch, spec, token_budget)
    if spec.pp_size > 1:
        token_budget = min(token_budget, _divide_tokens(chunks, dp_size * spec.pp_size * 2))
        chunks = _build_chunks(batch, spec, token_budget)
    if dp_size > 1 and len(chunks) < 2 * dp_size:  # Too coarse to balance: computing a prompt twice beats an idle rank.
        chunks = _build_chunks(batch, spec, min(token_budget, _divide_tokens(chunks, dp_size)))

    prompts, response_lengths = batch["prompt_ids"], batch.lengths.tolist()

    def estimate_cost(chunk: _Chunk) -> float:
        """The chunk's FLOPs, in units of one token's FLOPs in the linear layers."""
        response_pairs = sum(
            response_lengths[row] * (len(prompts[row]) + response_lengths[row] / 2) for row in chunk.rows
        )
        prompt_tokens = chunk.num_tokens - sum(response_lengths[row] for row in chunk.rows)  # Padding included.
        query_key_pairs = response_pairs + prompt_tokens * len(prompts[chunk.rows[0]]) / 2
        return chunk.num_tokens + query_key_pairs / spec.linear_to_attention_flops

    # The costliest chunk goes first, to the least loaded rank, and there into the first micro-batch that has room.
    micro_batches_by_rank: list[list[_Chunk]] = [[] for _ in range(dp_size)]
    loads = [0.0] * dp_size
    for chunk in sorted(chunks, key=estimate_cost, reverse=True):
        dp_rank = loads.index(min(loads))
        loads[dp_rank] += estimate_cost(chunk)
        micro_batches = micro_batches_by_rank[dp_rank]
        first_fit = next((each for each in micro_batches if each.num_tokens + chunk.num_tokens <= token_budget), None)
        if first_fit is None or not spec.uses_packing:
            micro_batches.append(chunk)
        else:
            first_fit.extend(chunk)

    num_micro_batches = max(map(len, micro_batches_by_rank))
    for micro_batches in micro_batches_by_rank:
        micro_batches.extend(_Chunk() for _ in range(num_micro_batches - len(micro_batches)))
    return [[each.rows for each in micro_batches] for micro_batches in micro_batches_by_rank]


def _divide_tokens(chunks: list[_Chunk], num_parts: int) -> int:
    """The tokens in each of `num_parts` equal parts, rounded up."""
    return -(-sum(chunk.num_tokens for chunk in chunks) // num_parts)


def _build_chunks(batch: Batch, spec: MicroBatchSpec, max_tokens: int) -> list[_Chunk]:
    """Group the rows that share a prompt, or a long prefix of one, into chunks of at most `max_tokens`."""
    prompts, response_lengths = batch["prompt_ids"], batch.lengths.tolist()
    units = batch.rows_by(spec.keep_together) if spec.keep_together else [[row] for row in range(len(batch))]

    def count_tokens(rows: list[int]) -> int:
        if not spec.uses_packing:
            return len(rows) * max(len(prompts[row]) + response_lengths[row] for row in rows)
        return sum(response_lengths[row] for row in rows) + sum(map(len, {prompts[row] for row in rows}))

    chunks_by_prompt: dict[tuple[int, ...], list[_Chunk]] = {}
    for unit in units:
        chunks = chunks_by_prompt.setdefault(prompts[unit[0]], [])
        if chunks and (num_tokens := count_tokens(chunks[-1].rows + unit)) <= max_tokens:
            chunks[-1] = _Chunk(chunks[-1].rows + unit, num_tokens)
        else:
            chunks.append(_Chunk(unit, count_tokens(unit)))
    if spec.uses_packing:
        return _merge_by_prefix(chunks_by_prompt, max_tokens)
    return [chunk for chunks in chunks_by_prompt.values() for chunk in chunks]


def _merge_by_prefix(chunks_by_prompt: dict[tuple[int, ...], list[_Chunk]], max_tokens: int) -> list[_Chunk]:
    """Merge the chunks of prompts with a long common prefix: a system prompt, few-shot examples or earlier turns.

    Sorting makes such prompts neighbours.
    """
    merged: list[_Chunk] = []
    for previous_prompt, prompt in pairwise([(), *sorted(chunks_by_prompt)]):
        first, *rest = chunks_by_prompt[prompt]
        prefix_length = common_prefix_length(previous_prompt, prompt)
        if prefix_length > _MIN_SHARED_FRACTION * first.num_tokens:
            num_tokens = merged[-1].num_tokens + first.num_tokens - prefix_length
            if num_tokens <= max_tokens:
                first = _Chunk(merged.pop().rows + first.rows, num_tokens)
        merged += [first, *rest]
    return merged
