"""Dynamic micro-batching: which rows of a batch each data-parallel rank runs, and in which micro-batch.

Micro-batches are cut by a token budget, and ranks are balanced by estimated FLOPs, as with verl's `use_dynamic_bsz`
and sequence length balancing. Rows that share a prompt stay together, so that sequence packing computes the prompt
once. Nothing has to divide evenly.
"""

import math
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from verl_like.batch import Batch
from verl_like.batch.routed_experts import routed_prompt_keys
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


class _Unit(NamedTuple):
    """Rows that cannot be parted: one row, or a pair."""

    rows: list[int]
    response_tokens: int
    longest_sequence: int
    prompt_lengths: dict[int, int]  # Of its distinct prompts, each by the first row of the batch that has it.


class _PromptGroup(NamedTuple):
    """The units whose first row has the same prompt."""

    units: list[_Unit]
    prefix_length: int  # What that prompt has in common with the previous group's.


def plan_micro_batches(batch: Batch, dp_size: int, spec: MicroBatchSpec) -> list[list[list[int]]]:
    """Return each data-parallel rank's micro-batches, as lists of row indices.

    Every rank gets the same number of micro-batches, since they run collectives together. Some may be empty.
    """
    token_budget = spec.token_budget
    prompt_groups = _group_by_prompt(batch, spec)
    chunks = _build_chunks(prompt_groups, spec, token_budget)
    if spec.pp_size > 1:
        token_budget = min(token_budget, _divide_tokens(chunks, dp_size * spec.pp_size * 2))
        chunks = _build_chunks(prompt_groups, spec, token_budget)
    if dp_size > 1 and len(chunks) < 2 * dp_size:  # Too coarse to balance: computing a prompt twice beats an idle rank.
        chunks = _build_chunks(prompt_groups, spec, min(token_budget, _divide_tokens(chunks, dp_size)))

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
    for cost, chunk in sorted(zip(map(estimate_cost, chunks), chunks, strict=True), key=itemgetter(0), reverse=True):
        dp_rank = loads.index(min(loads))
        loads[dp_rank] += cost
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


def _group_by_prompt(batch: Batch, spec: MicroBatchSpec) -> list[_PromptGroup]:
    """Group the rows by prompt. Only this reads the prompts' tokens, which costs more than all the other planning.

    With sequence packing the groups are sorted, so that prompts with a long common prefix are neighbours.
    """
    prompts, response_lengths = routed_prompt_keys(batch), batch.lengths.tolist()
    first_rows: dict[tuple[int, ...], int] = {}
    prompt_keys = [first_rows.setdefault(prompt, row) for row, prompt in enumerate(prompts)]
    units_by_prompt: dict[int, list[_Unit]] = {}
    for rows in batch.rows_by(spec.keep_together) if spec.keep_together else [[row] for row in range(len(batch))]:
        unit = _Unit(
            rows=rows,
            response_tokens=sum(response_lengths[row] for row in rows),
            longest_sequence=max(len(prompts[row]) + response_lengths[row] for row in rows),
            prompt_lengths={prompt_keys[row]: len(prompts[row]) for row in rows},
        )
        units_by_prompt.setdefault(prompt_keys[rows[0]], []).append(unit)
    if not spec.uses_packing:
        return [_PromptGroup(units, prefix_length=0) for units in units_by_prompt.values()]
    groups = []
    previous_prompt: tuple[int, ...] = ()
    for key in sorted(units_by_prompt, key=prompts.__getitem__):
        groups.append(_PromptGroup(units_by_prompt[key], common_prefix_length(previous_prompt, prompts[key])))
        previous_prompt = prompts[key]
    return groups


def _build_chunks(prompt_groups: list[_PromptGroup], spec: MicroBatchSpec, max_tokens: int) -> list[_Chunk]:
    """Group the rows that share a prompt, or a long prefix of one, into chunks of at most `max_tokens`.

    Such a prefix is a system prompt, few-shot examples or earlier turns.
    """
    cut = _cut_packed if spec.uses_packing else _cut_padded
    chunks: list[_Chunk] = []
    for units, prefix_length in prompt_groups:
        first, *rest = cut(units, max_tokens)
        new_tokens = first.num_tokens - prefix_length
        is_worth_merging = prefix_length > _MIN_SHARED_FRACTION * first.num_tokens
        if is_worth_merging and chunks[-1].num_tokens + new_tokens <= max_tokens:
            chunks[-1].extend(_Chunk(first.rows, new_tokens))
        else:
            chunks.append(first)
        chunks += rest
    return chunks


def _cut_packed(units: list[_Unit], max_tokens: int) -> list[_Chunk]:
    """Cut one prompt's units into chunks, in which each distinct prompt takes its tokens once."""
    chunks = [_Chunk()]
    held_prompts: set[int] = set()

    def count_new_tokens(unit: _Unit) -> int:
        return unit.response_tokens + sum(size for key, size in unit.prompt_lengths.items() if key not in held_prompts)

    for unit in units:
        if chunks[-1].rows and chunks[-1].num_tokens + count_new_tokens(unit) > max_tokens:
            chunks.append(_Chunk())
            held_prompts.clear()
        chunks[-1].extend(_Chunk(unit.rows, count_new_tokens(unit)))
        held_prompts.update(unit.prompt_lengths)
    return chunks


def _cut_padded(units: list[_Unit], max_tokens: int) -> list[_Chunk]:
    """Cut one prompt's units into chunks, in which every row takes as many tokens as the longest."""
    chunks = [_Chunk()]
    width = 0
    for unit in units:
        width = max(width, unit.longest_sequence)
        if chunks[-1].rows and (len(chunks[-1].rows) + len(unit.rows)) * width > max_tokens:
            chunks.append(_Chunk())
            width = unit.longest_sequence
        chunks[-1].rows += unit.rows
        chunks[-1].num_tokens = len(chunks[-1].rows) * width
    return chunks
