"""Transformers' private API for sparse attention: the functions that its indexers and attention modules call."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

_PREPARE_KEYS, _SELECT_TOKENS = "prepare_indexer_keys", "select_indexer_tokens"
_BUILD_MASK = "build_attention_mask_from_topk"

KeySwap = Callable[[Tensor], Tensor]
"""Gets the indexer's keys of the given tokens, `[batch_size, length, index_head_dim]`, and returns those to score."""


def has_token_indexer(attention: Any) -> bool:
    """Return whether an attention module sees the top-k of single tokens, by its own indexer or an earlier layer's.

    That is DeepSeek-V3.2's kind as Transformers 5.27 has it. Up to 5.25, an indexer read a mask of the whole row.
    """
    indexer = attention.indexer
    return _calls(attention, _BUILD_MASK) and (indexer is None or _calls(indexer, _PREPARE_KEYS, _SELECT_TOKENS))


def clone_forward_without_mask(attention: Any) -> Callable[..., Any]:
    """Return a copy of a sparse attention module's bound `forward` that builds no mask of `[length, length]`."""
    return _clone_forward(attention, {_BUILD_MASK: lambda *args, **kwargs: None})


def build_indexer_scorer(indexer: Any) -> tuple[Callable[..., Tensor], list[str]]:
    """Return an indexer's `forward` as a function that scores any keys, and the names of its per-token arguments.

    The function takes a `KeySwap` and then those arguments by keyword. It returns `[batch_size, length, num_keys]`.
    """
    # Both replaced functions get the mask as their second argument, so the `KeySwap` travels in its place.
    forward = _clone_forward(
        indexer, {_PREPARE_KEYS: lambda keys, swap: swap(keys), _SELECT_TOKENS: lambda scores, *_: scores}
    )
    names = [
        name for name in inspect.signature(forward).parameters if name not in ("attention_mask", "cache", "kwargs")
    ]
    return lambda swap, **inputs: forward(attention_mask=swap, **inputs), names


def _calls(module: Any, *names: str) -> bool:
    forward = inspect.unwrap(type(module).forward)
    return isinstance(forward, FunctionType) and set(names) <= set(forward.__code__.co_names)


def _clone_forward(module: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """Copy a module's bound `forward` with other globals. Patching its file would change every model of the family."""
    forward: Any = inspect.unwrap(type(module).forward)
    namespace = forward.__globals__ | replacements
    del namespace["__name__"]  # By that name, `torch.compile` would look the globals up in the original file.
    clone = FunctionType(forward.__code__, namespace, argdefs=forward.__defaults__, closure=forward.__closure__)
    clone.__kwdefaults__ = forward.__kwdefaults__
    return MethodType(clone, module)
