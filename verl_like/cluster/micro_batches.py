"""Dynamic micro-batching: which rows of a batch each data-parallel rank runs, and in which micro-batch.

Micro-batches are cut by a token budget, and ranks are balanced by estimated FLOPs, as with verl's `use_dynamic_bsz`
and sequence length balancing. Rows that share a prompt stay together, so that sequence packing computes the prompt
once. Nothing has to divide evenly.
"""

import heapq
import math
import struct
from dataclasses import dataclass, field
from functools import reduce
from operator import itemgetter, or_
from typing import NamedTuple

import numpy as np

from verl_like.batch import Batch
from verl_like.batch.columns import find_first_equal
from verl_like.batch.routed_experts import routed_prompt_keys
from verl_like.prefix import common_array_prefix_length, sort_key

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


_Unit = tuple[tuple[int, ...], int, int, dict[int, int]]
"""Rows that cannot be parted, which are one row or a pair. A plain tuple, since a batch makes one for each row.

It has the rows, their response tokens, their longest sequence, and the lengths of their distinct prompts, each by the
first row of the batch that has it.
"""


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

    prompt_lengths, response_lengths = list(map(len, batch["prompt_ids"])), batch.lengths.tolist()
    response_pairs = [size * (prompt + size / 2) for prompt, size in zip(prompt_lengths, response_lengths, strict=True)]

    def estimate_cost(chunk: _Chunk) -> float:
        """The chunk's FLOPs, in units of one token's FLOPs in the linear layers."""
        prompt_tokens = chunk.num_tokens - sum(map(response_lengths.__getitem__, chunk.rows))  # Padding included.
        prompt_pairs = prompt_tokens * prompt_lengths[chunk.rows[0]] / 2
        query_key_pairs = sum(map(response_pairs.__getitem__, chunk.rows)) + prompt_pairs
        return chunk.num_tokens + query_key_pairs / spec.linear_to_attention_flops

    # The costliest chunk goes first, to the least loaded rank, and there into the first micro-batch that has room.
    micro_batches_by_rank: list[list[_Chunk]] = [[] for _ in range(dp_size)]
    loads = [(0.0, dp_rank) for dp_rank in range(dp_size)]  # A heap.
    for cost, chunk in sorted(zip(map(estimate_cost, chunks), chunks, strict=True), key=itemgetter(0), reverse=True):
        load, dp_rank = loads[0]
        heapq.heapreplace(loads, (load + cost, dp_rank))
        micro_batches_by_rank[dp_rank].append(chunk)
    if spec.uses_packing:
        micro_batches_by_rank = [_pack_first_fit(each, token_budget) for each in micro_batches_by_rank]

    num_micro_batches = max(map(len, micro_batches_by_rank))
    for micro_batches in micro_batches_by_rank:
        micro_batches.extend(_Chunk() for _ in range(num_micro_batches - len(micro_batches)))
    return [[each.rows for each in micro_batches] for micro_batches in micro_batches_by_rank]


def _pack_first_fit(chunks: list[_Chunk], token_budget: int) -> list[_Chunk]:
    """Put each chunk in turn into the first micro-batch that has room for it, or else into a new one."""
    micro_batches: list[_Chunk] = []
    # A segment tree: leaf i has the room in micro-batch i, and node n the most of nodes 2n and 2n + 1.
    first_leaf = 1 << (len(chunks) - 1).bit_length()
    room = [0] * (2 * first_leaf)
    for chunk in chunks:
        if room[1] < chunk.num_tokens:
            node = first_leaf + len(micro_batches)
            micro_batches.append(chunk)
        else:
            node = 1
            while node < first_leaf:
                node = 2 * node + (room[2 * node] < chunk.num_tokens)
            micro_batches[node - first_leaf].extend(chunk)
        room[node] = token_budget - micro_batches[node - first_leaf].num_tokens
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return micro_batches


def _divide_tokens(chunks: list[_Chunk], num_parts: int) -> int:
    """The tokens in each of `num_parts` equal parts, rounded up."""
    return -(-sum(chunk.num_tokens for chunk in chunks) // num_parts)


def _group_by_prompt(batch: Batch, spec: MicroBatchSpec) -> list[_PromptGroup]:
    """Group the rows by prompt. Only this reads tokens: those of each distinct prompt.

    With sequence packing the groups are sorted, so that prompts with a long common prefix are neighbours.
    """
    prompts = routed_prompt_keys(batch)
    prompt_keys = find_first_equal(prompts)
    own_prompt = {key: {key: len(prompts[key])} for key in set(prompt_keys)}
    rows = enumerate(zip(prompt_keys, batch.lengths.tolist(), strict=True))
    units: list[_Unit] = [((row,), size, len(prompts[row]) + size, own_prompt[key]) for row, (key, size) in rows]
    if spec.keep_together:
        units = [_join_units([units[row] for row in pair]) for pair in batch.rows_by(spec.keep_together)]
    units_by_prompt: dict[int, list[_Unit]] = {}
    for unit in units:
        first_row = unit[0][0]
        units_by_prompt.setdefault(prompt_keys[first_row], []).append(unit)
    if not spec.uses_packing:
        return [_PromptGroup(units, prefix_length=0) for units in units_by_prompt.values()]
    token_ids = {key: _to_array(prompts[key]) for key in units_by_prompt}
    groups, previous = [], _to_array(())
    for key in sorted(token_ids, key=lambda key: sort_key(token_ids[key])):
        groups.append(_PromptGroup(units_by_prompt[key], common_array_prefix_length(previous, token_ids[key])))
        previous = token_ids[key]
    return groups


def _join_units(units: list[_Unit]) -> _Unit:
    rows, response_tokens, longest_sequences, prompt_lengths = zip(*units, strict=True)
    return sum(rows, ()), sum(response_tokens), max(longest_sequences), reduce(or_, prompt_lengths)


def _to_array(token_ids: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(struct.pack(f"{len(token_ids)}q", *token_ids), np.int64)  # Faster than NumPy reads a tuple.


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
    chunks = [chunk := _Chunk()]
    held_prompts: dict[int, int] = {}
    for rows, response_tokens, _, prompt_lengths in units:
        new_tokens = response_tokens
        if prompt_lengths != held_prompts:
            new_tokens += sum(length for key, length in prompt_lengths.items() if key not in held_prompts)
            held_prompts = held_prompts | prompt_lengths
        if chunk.rows and chunk.num_tokens + new_tokens > max_tokens:
            chunks.append(chunk := _Chunk())
            new_tokens, held_prompts = response_tokens + sum(prompt_lengths.values()), prompt_lengths
        chunk.rows += rows
        chunk.num_tokens += new_tokens
    return chunks


def _cut_padded(units: list[_Unit], max_tokens: int) -> list[_Chunk]:
    """Cut one prompt's units into chunks, in which every row takes as many tokens as the longest."""
    chunks = [_Chunk()]
    width = 0
    for rows, _, longest_sequence, _ in units:
        width = max(width, longest_sequence)
        if chunks[-1].rows and (len(chunks[-1].rows) + len(rows)) * width > max_tokens:
            chunks.append(_Chunk())
            width = longest_sequence
        chunks[-1].rows += rows
        chunks[-1].num_tokens = len(chunks[-1].rows) * width
    return chunks
