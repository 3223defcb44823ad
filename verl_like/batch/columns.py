"""Building a Batch's columns from lists, NumPy arrays and other values that a dataflow assigns."""

import hashlib
from array import array
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.errors import UserError

# Estimators and losses read these columns as tensors, so a list that is assigned to one is converted.
_NUMERIC_COLUMNS = {
    name: dtype
    for dtype, names in {
        torch.double: ("score", "acc", "greedy_score", "earlier_reward", "temperature"),
        torch.float: (
            *("advantages", "returns", "values", "token_rewards", "turn_rewards", "process_rewards", "margin"),
            *("old_log_probs", "ref_log_probs", "rollout_log_probs", "teacher_log_probs"),
        ),
        torch.long: ("group", "pair", "branch"),
        torch.bool: ("response_mask", "scored", "chosen", "truncated"),
    }.items()
    for name in names
}


class BatchError(UserError, ValueError):
    """A column, or an argument of a Batch's method, does not fit the batch."""


def cpu_tensor(values: Any, dtype: torch.dtype) -> Tensor:
    """Build a tensor in CPU memory, whatever torch's default device is."""
    return torch.tensor(values, dtype=dtype, device="cpu")


def to_token_column(rows: Iterable[Sequence[Any]], dtype: torch.dtype) -> Tensor:
    """Build a `[num_tokens]` column from one list per response. An empty list gives one 0, as in a Batch."""
    values = chain.from_iterable(row or (0,) for row in rows)  # NumPy reads lists several times as fast as torch.
    return torch.from_numpy(np.fromiter(values, float if dtype.is_floating_point else np.int64)).to(dtype)


def group_by_prompt(prompts: Iterable[Sequence[int]]) -> Tensor:
    """Build a `group` column for sequences that no stream drew: equal prompts get the same number, in any batch.

    The numbers are negative, so that they are apart from every sampled group's.
    """
    digests = (hashlib.blake2b(array("q", ids), digest_size=6).digest() for ids in prompts)
    return cpu_tensor([-1 - int.from_bytes(digest) for digest in digests], torch.long)


def find_first_equal(entries: Sequence[Hashable]) -> list[int]:
    """Give for each entry the index of the first one that equals it.

    Each object is hashed once. That reads all of a prompt's tokens, and a group's rows share one prompt object.
    """
    identities = list(map(id, entries))
    first_by_identity: dict[int, int] = {}
    first_by_value: dict[Hashable, int] = {}
    for index, identity in enumerate(identities):
        if identity not in first_by_identity:
            first_by_identity[identity] = first_by_value.setdefault(entries[index], index)
    return list(map(first_by_identity.__getitem__, identities))


def as_column(name: str, values: Any, lengths: Tensor) -> Tensor | list[Any]:
    """Convert what was assigned to a column into a tensor or a list. `lengths` are those of the batch's responses."""
    dtype = _NUMERIC_COLUMNS.get(name)
    if isinstance(values, Tensor) and values.dim():
        if dtype and values.dim() > 1:
            raise BatchError(f"column {name!r} needs a flat tensor, with no padding. It got {list(values.shape)}.")
        if dtype == torch.bool or (dtype and dtype.is_floating_point and not values.is_floating_point()):
            return values.to(dtype)  # A mask of integers would index by position.
        return values
    if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable) or _is_scalar_array(values):
        raise BatchError(f"column {name!r} needs a tensor, an array or a list, not {values!r:.60}.")
    if dtype:
        entries = list(values)
        if name == "group" and any(isinstance(entry, str | tuple) for entry in entries):  # Labels, such as prompts.
            return entries
        entries = _flatten(name, entries, lengths)
        return to_numbers(f"column {name!r}", entries, dtype, allow_none=name == "score").to(lengths.device)
    if hasattr(values, "__array__") and (numbers := np.array(values)).dtype.kind in "biuf":
        return torch.from_numpy(numbers).to(lengths.device)
    return values if isinstance(values, list) else list(values)


def to_numbers(subject: str, values: Iterable[Any], dtype: torch.dtype, allow_none: bool = False) -> Tensor:
    """Convert numbers of Python, NumPy or torch to a flat tensor. With `allow_none`, None becomes NaN."""
    numbers = []
    for index, value in enumerate(values):
        number = value.item() if isinstance(value, np.generic) or _is_scalar_array(value) else value
        if number is None and allow_none:
            number = torch.nan
        if not isinstance(number, int | float) or not (dtype.is_floating_point or float(number).is_integer()):
            wanted = {torch.bool: "booleans", torch.long: "integers"}.get(dtype, "numbers")
            raise BatchError(f"{subject} needs {wanted}, and entry {index} is {value!r:.60}.")
        numbers.append(number)
    return cpu_tensor(numbers, dtype)


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and not value.ndim


def _flatten(name: str, entries: list[Any], lengths: Tensor) -> list[Any]:
    """Join one list for each response end to end. A flat list is returned as it is."""
    if not entries or not all(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in entries):
        return entries
    if (given := list(map(len, entries))) != lengths.tolist():
        raise BatchError(
            f"column {name!r} needs one number for each sequence, or one for each of its tokens. It got lists of the "
            f"lengths {given!s:.60}, and the responses have the lengths {lengths.tolist()!s:.60}."
        )
    return list(chain.from_iterable(entries))
