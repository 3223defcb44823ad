"""The column of routing replay: the experts that the rollout engine chose for every token that it ran."""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from verl_like.batch.columns import BatchError

if TYPE_CHECKING:
    from verl_like.batch.container import Batch

ROUTED_EXPERTS = "routed_experts"
"""The name of a list column, which has each sequence's `RoutedExperts`, or None if no engine generated it."""
ROUTING_MISMATCH = "routing_mismatch"
"""A model output, `[num_tokens]`: the share of MoE layers in which the trainer's router disagrees with the engine's."""
NO_EXPERT = -1
"""Stands for the experts of a token that has no record, such as padding. The trainer's router chooses those."""

RoutedExperts = tuple[np.ndarray, ...]
"""The experts of a prompt and of all but the last token of its response, in consecutive parts.

A part is `[num_tokens, num_decoder_layers, top_k]`, in ascending order along `top_k`, and 0 in a dense layer. Parts are
held by reference and never written to, so selecting rows copies none, and a group's rows share their prompt's.
"""


def compact_expert_ids(experts: np.ndarray) -> np.ndarray:
    """Sort each token's experts, `[..., top_k]`, and store them in one byte each if all fit, or else in two."""
    return np.sort(experts, -1).astype(np.uint8 if experts.max(initial=0) < 2**8 else np.int16)


def count_routed_tokens(parts: RoutedExperts | None) -> int:
    """Count the tokens whose experts are recorded."""
    return sum(map(len, parts or ()))


def share_prompt_part(parts: RoutedExperts, prompt_length: int, seen: dict[bytes, np.ndarray]) -> RoutedExperts:
    """Cut a record into its prompt's part and its response's. Equal prompt parts become one array, kept in `seen`."""
    experts = np.concatenate(parts)
    digest = hashlib.blake2b(experts[:prompt_length].tobytes()).digest()
    if digest not in seen:
        seen[digest] = experts[:prompt_length].copy()
    return seen[digest], experts[prompt_length:].copy()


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
            if placed is None:
                placed = np.full((num_tokens, *parts[0].shape[1:]), NO_EXPERT, np.int16)
            placed[index] = np.concatenate(parts)
    return placed


def mix_in_routing(token_ids: np.ndarray, parts: RoutedExperts | None) -> np.ndarray:
    """Return keys for a sequence's first tokens, which are equal where both the ids and the experts are.

    Sequences may share a prefix only as far as these agree. An engine that ran a token twice may have routed it in two
    ways, and each sequence must be trained with its own.
    """
    hashes, num_left = [np.zeros(0, np.int64)], len(token_ids)
    for part in parts or ():
        if rows := min(len(part), num_left):
            hashes.append((part[:rows].reshape(rows, -1) + np.int64(1)) @ _hash_multipliers(part[0].size))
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


@cache
def _hash_multipliers(count: int) -> np.ndarray:
    """The coefficients of a universal hash modulo 2**64."""
    return np.frombuffer(hashlib.shake_128(b"routed experts").digest(8 * count), np.int64)
