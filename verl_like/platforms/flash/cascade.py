"""Planning cascade attention: the calls of a flash kernel with which sequences read a shared prefix's keys once.

A flash kernel gives each sequence a slice of the keys that no other has. So the queries of neighbouring sequences that
share a prefix attend to it as one sequence, with no mask, and a causal pass covers the keys that are left. A system
prompt and the prompts after it take one shared pass each, however many prompts and responses there are.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_like.platforms.attention import VarlenMetadata, cumulative_lengths
from verl_like.platforms.transfer import upload
from verl_like.prefix import common_array_prefix_length

# A pass reads and writes every query's output, so for small savings it is cheaper to copy the keys. Responses often
# begin with the same few tokens by chance.
_MIN_SHARED_KEYS = 16
_MAX_QUERIES_PER_SAVED_KEY = 32
_MAX_SHARED_PASSES = 4


class KernelPass(NamedTuple):
    """One call of a variable-length kernel."""

    queries: slice
    key_index: Tensor | None  # The rows of the keys and values that it reads. None for the leading rows, in order.
    cu_seqlens: tuple[Tensor, Tensor]
    max_seqlens: tuple[int, int]
    num_keys: int
    # `[num_queries]`: the queries that only lie between those of the pass. They get one key, and the result is ignored.
    is_filler: Tensor | None = None


class _Sequence(NamedTuple):
    """Consecutive queries, and the rows of the keys that they attend to in one pass."""

    num_queries: int
    keys: np.ndarray
    is_filler: bool = False


class _Group(NamedTuple):
    """The sequences from `start` to before `stop`, which have their next `num_keys` keys in common."""

    start: int
    stop: int
    num_keys: int


@dataclass
class _Node:
    """A node of the prefix tree while its sequences are being visited, and the best groups found below it."""

    depth: int
    start: int
    groups: list[_Group] = field(default_factory=list)


def plan_single_pass(varlen: VarlenMetadata) -> list[KernelPass]:
    """Plan one causal pass, in which each sequence has its own copy of the keys that it shares."""
    queries, num_keys = slice(0, sum(varlen.seqlens_q)), sum(varlen.seqlens_k)
    return [KernelPass(queries, varlen.key_index, varlen.cu_seqlens, varlen.max_seqlens, num_keys)]


def plan_cascade(varlen: VarlenMetadata, window: int | None) -> list[KernelPass]:
    """Plan the causal pass, and after it the shared ones. The plan is cached, since every layer uses the same."""
    if varlen.host_key_index is None:  # Reading it would wait for the device.
        return plan_single_pass(varlen)
    if (case := ("cascade", window)) not in varlen.plans:
        keys = np.split(varlen.host_key_index, list(accumulate(varlen.seqlens_k))[:-1])
        sequences = [_Sequence(*each) for each in zip(varlen.seqlens_q, keys, strict=True) if each[0]]
        shared = _take_shared_passes(sequences, window)
        passes = [(0, _trim_to_window(_join_chains(sequences), window)), *shared]
        varlen.plans[case] = [_build_pass(first_query, each, varlen.device) for first_query, each in passes]
    return varlen.plans[case]


def _take_shared_passes(sequences: list[_Sequence], window: int | None) -> list[tuple[int, list[_Sequence]]]:
    """Remove shared keys from the sequences, in place. Return the first query and the sequences of each shared pass."""
    # The keys that all of a sequence's queries see. In a sequence that outgrows the window, that differs by query.
    prefixes = [keys[: 0 if window and len(keys) > window else len(keys) - count] for count, keys, _ in sequences]
    common = [0, *(common_array_prefix_length(*pair) for pair in pairwise(prefixes)), 0]
    query_starts = [0, *accumulate(each.num_queries for each in sequences)]
    passes: list[tuple[int, list[_Sequence]]] = []
    for passes_left in reversed(range(_MAX_SHARED_PASSES)):
        groups = _choose_groups(common, query_starts, has_spare_passes=passes_left > 1)
        if not groups or not _is_worth_a_pass(_count_saved_keys(groups), groups, query_starts):
            break
        first_query = next_query = query_starts[groups[0].start]
        shared = []
        for start, stop, num_keys in groups:
            keys = sequences[start].keys[:num_keys]
            if gap := query_starts[start] - next_query:  # Cheaper than gathering the other queries.
                shared.append(_Sequence(gap, keys[:1], is_filler=True))
            next_query = query_starts[stop]
            shared.append(_Sequence(next_query - query_starts[start], keys))
            sequences[start:stop] = [each._replace(keys=each.keys[num_keys:]) for each in sequences[start:stop]]
            common[start : stop + 1] = [0, *(length - num_keys for length in common[start + 1 : stop]), 0]
        passes.append((first_query, shared))
    return passes


def _choose_groups(common: list[int], query_starts: list[int], has_spare_passes: bool) -> list[_Group]:
    """Choose the disjoint groups of the next pass, from the leaves of the prefix tree up.

    Sequence i has `common[i]` keys in common with the one before it. The first and the last entry are 0.
    """

    def is_better(whole: _Group, below: list[_Group]) -> bool:
        """Whether a node should be one group. If not, its keys are copied once for each branch below it."""
        copies = _count_saved_keys([whole]) - _count_saved_keys([x._replace(num_keys=whole.num_keys) for x in below])
        if has_spare_passes and _is_worth_a_pass(copies, [whole], query_starts):  # Those below get a later pass.
            return True
        return _count_saved_keys([whole]) >= _count_saved_keys(below)

    path = [_Node(0, 0)]
    for stop, depth in enumerate(common[1:], 1):
        start, groups = stop - 1, list[_Group]()
        while path[-1].depth > depth:
            node = path.pop()
            start, groups = node.start, node.groups + groups
            if node.depth >= _MIN_SHARED_KEYS and is_better(whole := _Group(start, stop, node.depth), groups):
                groups = [whole]
        if path[-1].depth < depth:
            path.append(_Node(depth, start))
        path[-1].groups += groups
    return path[0].groups


def _is_worth_a_pass(saved_keys: int, groups: list[_Group], query_starts: list[int]) -> bool:
    return saved_keys * _MAX_QUERIES_PER_SAVED_KEY >= query_starts[groups[-1].stop] - query_starts[groups[0].start]


def _count_saved_keys(groups: list[_Group]) -> int:
    return sum((stop - start - 1) * num_keys for start, stop, num_keys in groups)


def _join_chains(sequences: list[_Sequence]) -> list[_Sequence]:
    """Join each sequence to the one before it if it just continues that one, as a prompt's only response does."""
    joined: list[_Sequence] = []
    for sequence in sequences:
        if joined and np.array_equal(sequence.keys[: -sequence.num_queries], joined[-1].keys):
            sequence = sequence._replace(num_queries=joined.pop().num_queries + sequence.num_queries)
        joined.append(sequence)
    return joined


def _trim_to_window(sequences: list[_Sequence], window: int | None) -> list[_Sequence]:
    """Drop the keys that not even a sequence's first query sees."""
    if not window:
        return sequences
    return [each._replace(keys=each.keys[-(each.num_queries + window - 1) :]) for each in sequences]


def _build_pass(first_query: int, sequences: list[_Sequence], device: torch.device) -> KernelPass:
    seqlens_q, seqlens_k = [each.num_queries for each in sequences], [len(each.keys) for each in sequences]
    rows = np.concatenate([each.keys for each in sequences])
    fillers = np.repeat([each.is_filler for each in sequences], seqlens_q)
    arrays = cumulative_lengths(seqlens_q), cumulative_lengths(seqlens_k), rows, fillers
    cu_seqlens_q, cu_seqlens_k, key_index, is_filler = upload(arrays, device)
    return KernelPass(
        queries=slice(first_query, first_query + sum(seqlens_q)),
        key_index=None if np.array_equal(rows, np.arange(len(rows))) else key_index,
        cu_seqlens=(cu_seqlens_q, cu_seqlens_k),
        max_seqlens=(max(seqlens_q), max(seqlens_k)),
        num_keys=len(rows),
        is_filler=is_filler if fillers.any() else None,
    )
