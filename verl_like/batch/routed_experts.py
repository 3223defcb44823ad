"""The column of routing replay: the experts that the rollout engine chose for every token that it ran."""

import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from verl_like.batch.columns import BatchError
from verl_like.batch.references import Bulk, Rows
from verl_like.errors import WorkerLost

if TYPE_CHECKING:
    from verl_like.batch.container import Batch

ROUTED_EXPERTS = "routed_experts"
"""The name of a list column, which has each sequence's `RoutedExperts`, or None if no engine generated it."""
ROUTING_MISMATCH = "routing_mismatch"
"""A model output, `[num_tokens]`: the share of MoE layers in which the trainer's router disagrees with the engine's."""
NO_EXPERT = -1
"""Stands for the experts of a token that has no record, such as padding. The trainer's router chooses those."""

RoutedExperts = tuple[Any, ...]
"""The experts of a prompt and of all but the last token of its response, in consecutive parts.

A part is `[num_tokens, num_decoder_layers, top_k]`, in ascending order along `top_k`, and 0 in a dense layer. It is an
array in an engine, and `Rows` once it has left the rollout worker. A group's rows share their prompt's part.
"""


def compact_expert_ids(experts: np.ndarray) -> np.ndarray:
    """Sort each token's experts, `[..., top_k]`, and store them in one byte each if all fit, or else in two."""
    return np.sort(experts, -1).astype(np.uint8 if experts.max(initial=0) < 2**8 else np.int16)


def count_routed_tokens(parts: RoutedExperts | None) -> int:
    """Count the tokens whose experts are recorded."""
    return sum(map(len, parts or ()))


def pack_routed_experts(requests: Sequence[tuple[RoutedExperts, int]]) -> list[RoutedExperts]:
    """Move the records of finished requests into one `Bulk`. Each comes with its request's number of sampled tokens.

    The part for a request's input has digests, by which the controller plans. Equal ones are stored once.
    """
    arrays: list[np.ndarray] = []
    input_parts: dict[bytes, tuple[int, np.ndarray]] = {}
    layouts = []
    for parts, num_sampled in requests:
        experts = np.concatenate(parts)
        given, sampled = np.split(experts, [len(experts) - num_sampled + 1])
        if (key := given.tobytes()) not in input_parts:
            input_parts[key] = len(arrays), _hash_tokens(given)
            arrays.append(given)
        layouts.append((input_parts[key], (len(arrays), None)))
        arrays.append(sampled)
    bulk, bounds = Bulk(np.concatenate(arrays)), [0, *accumulate(map(len, arrays))]
    return [tuple(Rows(bulk, bounds[at], bounds[at + 1], digests) for at, digests in layout) for layout in layouts]


def share_prompt_part(parts: RoutedExperts, prompt_length: int, seen: dict[bytes, Any]) -> RoutedExperts:
    """Cut a record's first part where the prompt ends. Equal prompt parts become one object, kept in `seen`."""
    first, *others = parts
    prompt_part = first[:prompt_length]
    shared = seen.setdefault(_hash_tokens(prompt_part).tobytes(), prompt_part)
    return shared, *filter(len, (first[prompt_length:], *others))


def find_lost_bulk(batches: Sequence["Batch"]) -> set[object]:
    """Bring the batches' experts to this node, and return the keys of the arrays that no node has any more."""
    bulks = {bulk for batch in batches for parts in batch.get(ROUTED_EXPERTS, ()) for bulk in _list_bulk(parts)}
    for bulk in bulks:
        bulk.prefetch()
    lost = set()
    for bulk in bulks:
        try:
            bulk.load()
        except WorkerLost:
            lost.add(bulk.key)
    return lost


def drop_lost_records(batch: "Batch", lost: Collection[object]) -> list[bool]:
    """Put None in place of each record that needs a lost array, and tell for each sequence whether it was one."""
    records = batch[ROUTED_EXPERTS]
    is_lost = [any(bulk.key in lost for bulk in _list_bulk(parts)) for parts in records]
    batch[ROUTED_EXPERTS] = [None if drops else parts for parts, drops in zip(records, is_lost, strict=True)]
    return is_lost


def _list_bulk(parts: RoutedExperts | None) -> Iterator[Bulk]:
    return (part.bulk for part in parts or () if isinstance(part, Rows))


def check_routed_experts(batch: "Batch") -> None:
    """Refuse records that cannot describe their sequences, as after a dataflow has changed the prompts."""
    for prompt, length, parts in zip(batch["prompt_ids"], batch.lengths.tolist(), batch[ROUTED_EXPERTS], strict=True):
        if parts is not None and count_routed_tokens(parts) != len(prompt) + length - 1:
            raise BatchError(
                f"column {ROUTED_EXPERTS!r} describes other tokens than the batch has. After changing its prompts or "
                f"responses, remove it with del batch[{ROUTED_EXPERTS!r}]."
            )


def place_routed_experts(batch: "Batch", indices: Sequence[np.ndarray | slice], num_tokens: int) -> np.ndarray | None:
    """Lay the experts out as a forward pass's tokens are: `[num_tokens, num_decoder_layers, top_k]`, in int16.

    `indices` says where each sequence's tokens are in the pass. Returns None if no sequence has a record.
    """
    placed = None
    for parts, index in zip(batch.get(ROUTED_EXPERTS, ()), indices, strict=False):
        if parts is not None:
            experts = np.concatenate(parts)
            if placed is None:
                placed = np.full((num_tokens, *experts.shape[1:]), NO_EXPERT, np.int16)
            placed[index] = experts
    return placed


def mix_in_routing(token_ids: np.ndarray, parts: RoutedExperts | None) -> np.ndarray:
    """Return keys for a sequence's first tokens, which are equal where both the ids and the experts are.

    Sequences may share a prefix only as far as these agree. An engine that ran a token twice may have routed it in two
    ways, and each sequence must be trained with its own.
    """
    hashes, num_left = [np.zeros(0, np.int64)], len(token_ids)
    for part in parts or ():
        if rows := min(len(part), num_left):
            hashes.append(_hash_tokens(part[:rows]))
            num_left -= rows
    return token_ids ^ np.pad(np.concatenate(hashes), (0, num_left))


def routed_prompt_keys(batch: "Batch") -> list[tuple[int, ...]]:
    """Each sequence's prompt under `mix_in_routing`. Without routed experts, these are the prompts themselves."""
    if ROUTED_EXPERTS not in batch:
        return batch["prompt_ids"]
    known: dict[tuple[int, int], tuple[int, ...]] = {}
    keys = []
    for prompt, parts in zip(batch["prompt_ids"], batch[ROUTED_EXPERTS], strict=True):
        is_one_part = parts is not None and len(parts[0]) == len(prompt)
        identity = id(prompt), id(parts[0] if is_one_part else parts)  # A group's rows share both objects.
        if identity not in known:
            known[identity] = tuple(mix_in_routing(np.array(prompt, np.int64), parts).tolist())
        keys.append(known[identity])
    return keys


def _hash_tokens(part: np.ndarray | Rows) -> np.ndarray:
    """Hash each token's experts, giving `[num_tokens]`. Rows that have digests are not loaded."""
    if isinstance(part, Rows) and part.digests is not None:
        return part.digests
    experts = np.asarray(part)
    width = math.prod(experts.shape[1:])
    return (experts.reshape(len(experts), width) + np.int64(1)) @ _hash_multipliers(width)


@cache
def _hash_multipliers(count: int) -> np.ndarray:
    """The coefficients of a universal hash modulo 2**64."""
    return np.frombuffer(hashlib.shake_128(b"routed experts").digest(8 * count), np.int64)
