"""Transformers' private API for sparse attention: the functions that its indexers and attention modules call."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from verl_like.compat.transformers import clone_forward

_BUILD_MASK = "build_attention_mask_from_topk"

KeySwap = Callable[[Tensor], Tensor]
"""Gets the indexer's keys of the given tokens, `[batch_size, length, key_size]`, and returns those to score."""


class IndexerScores(NamedTuple):
    """What an indexer hands to its top-k selection."""

    scores: Tensor  # [batch_size, length, num_key_groups]
    top_k: int  # In tokens.
    group_size: int = 1


def _prepare_groups(keys: Tensor, swap: KeySwap, group_size: int, tail: None) -> tuple[Tensor, None]:
    keys = swap(keys)
    return F.pad(keys, (0, 0, 0, -keys.shape[1] % group_size)).unflatten(1, (-1, group_size)), None


def _select_groups(
    scores: Tensor, _: KeySwap, budget: int, group_size: int, include_tail: bool = True
) -> IndexerScores:
    if not include_tail:
        raise NotImplementedError("its indexer hides a token's latest keys from it")
    return IndexerScores(scores, budget, group_size)


# The functions that an indexer calls before and after scoring, and their replacements. Each gets the mask as its second
# argument, so the `KeySwap` travels in its place.
_INDEXER_KINDS: list[dict[str, Callable[..., Any]]] = [
    {
        "prepare_indexer_keys": lambda keys, swap: swap(keys),
        "select_indexer_tokens": lambda scores, _, budget: IndexerScores(scores, budget),
    },
    {"prepare_compression_groups": _prepare_groups, "select_compression_indices": _select_groups},
]


def has_known_indexer(attention: Any) -> bool:
    """Return whether an attention module sees the top-k keys or groups of keys, by its indexer or an earlier layer's.

    These are the kinds of DeepSeek-V3.2 and Qwen4 in Transformers 5.27. Up to 5.25, indexers read the whole row's mask.
    """
    indexer = attention.indexer
    is_known = indexer is None or any(_calls(indexer, *kind) for kind in _INDEXER_KINDS)
    return is_known and _calls(attention, _BUILD_MASK)


def clone_forward_without_mask(attention: Any) -> Callable[..., Any]:
    """Return a copy of a sparse attention module's bound `forward` that builds no mask of `[length, length]`."""
    return clone_forward(attention, {_BUILD_MASK: lambda *args, **kwargs: None})


def build_indexer_scorer(indexer: Any) -> tuple[Callable[..., IndexerScores], list[str]]:
    """Return an indexer's `forward` as a function that scores any keys, and the names of its per-token arguments.

    The function takes a `KeySwap`, and then those arguments by keyword.
    """
    forward = clone_forward(indexer, next(kind for kind in _INDEXER_KINDS if _calls(indexer, *kind)))
    names = [
        name for name in inspect.signature(forward).parameters if name not in ("attention_mask", "cache", "kwargs")
    ]
    return lambda swap, **inputs: forward(attention_mask=swap, **inputs), names


def _calls(module: Any, *names: str) -> bool:
    forward = inspect.unwrap(type(module).forward)
    return isinstance(forward, FunctionType) and set(names) <= set(forward.__code__.co_names)
