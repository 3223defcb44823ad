"""Selects, joins and trims the rows of any model's cache, by the layout that three examples of it reveal.

A cache is any nest of objects, dictionaries, lists and tuples. A leaf is addressed by its path through those.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

LeafPath = tuple[Any, ...]


class CacheLayout:
    """Which axis of each tensor is the batch, which is the sequence, and which leaves count the tokens.

    The rows of a cache are aligned at their ends. Its *width* is the length of the longest.
    """

    def __init__(self, base: Any, two_rows: Any, one_token_longer: Any) -> None:
        """Compare the cache of one short sequence with that of two such, and with that of a longer one."""
        self._batch_dims: dict[LeafPath, int] = {}
        self._length_dims: dict[LeafPath, int] = {}
        self._counters: set[LeafPath] = set()
        self._tensor_paths: set[LeafPath] = set()
        self.bytes_per_row = self.numel_per_token = 0
        doubled, longer = dict(iterate_leaves(two_rows)), dict(iterate_leaves(one_token_longer))
        for path, leaf in iterate_leaves(base):
            if isinstance(leaf, Tensor):
                self._inspect_tensor(path, leaf, doubled[path], longer[path])
            elif type(leaf) is int and longer[path] == leaf + 1:
                self._counters.add(path)

    def _inspect_tensor(self, path: LeafPath, tensor: Tensor, doubled: Tensor, longer: Tensor) -> None:
        self._tensor_paths.add(path)
        if (batch_dim := _find_changed_dim(tensor, doubled)) is not None:
            self._batch_dims[path] = batch_dim
        if (length_dim := _find_changed_dim(tensor, longer)) is not None:
            self._length_dims[path] = length_dim
        elif batch_dim is None and tensor.numel() == 1 and not tensor.is_floating_point() and longer == tensor + 1:
            self._counters.add(path)
        self.bytes_per_row += tensor.nbytes
        self.numel_per_token += longer.numel() - tensor.numel()

    @property
    def has_length(self) -> bool:
        """Whether anything is kept for each token, as keys are. If not, rows of different lengths need no padding."""
        return bool(self._length_dims)

    def describes(self, cache: Any) -> bool:
        """Whether the examples had every tensor of this cache. A prompt with an image may add others."""
        return all(path in self._tensor_paths for path, leaf in iterate_leaves(cache) if isinstance(leaf, Tensor))

    def signature(self, cache: Any, ignore_width: bool) -> tuple[Any, ...]:
        """Return what two caches must have in common to be joined."""
        entries: list[Any] = []
        for path, leaf in iterate_leaves(cache):
            if isinstance(leaf, Tensor):
                free_dims = (self._batch_dims.get(path), self._length_dims.get(path) if ignore_width else None)
                entries.append((path, *(size for dim, size in enumerate(leaf.shape) if dim not in free_dims)))
            elif isinstance(leaf, int | float | str | None) and path not in self._counters:
                entries.append((path, leaf))
        return tuple(entries)

    def select(self, cache: Any, rows: Tensor, num_rows: int) -> Any:
        """Return a cache with these of its `num_rows` rows, which may repeat."""

        def select_rows(path: LeafPath, leaf: Any) -> Any:
            if (dim := self._batch_dims.get(path)) is None:
                return leaf
            # Some models fold the heads into the batch axis.
            return leaf.unflatten(dim, (num_rows, -1)).index_select(dim, rows).flatten(dim, dim + 1)

        return map_leaves(cache, select_rows)

    def join(self, caches: Sequence[Any]) -> Any:
        """Return a cache with the rows of all these. The first is the widest, and zeros pad the others on the left."""
        leaves = [dict(iterate_leaves(cache)) for cache in caches]

        def concatenate(path: LeafPath, widest: Any) -> Any:
            if path not in self._batch_dims:
                return widest
            parts = [each[path] for each in leaves]
            if (dim := self._length_dims.get(path)) is not None:
                later_dims = (0, 0) * (widest.ndim - 1 - dim)
                parts = [F.pad(part, (*later_dims, widest.shape[dim] - part.shape[dim], 0)) for part in parts]
            return torch.cat(parts, self._batch_dims[path])

        return map_leaves(caches[0], concatenate)

    def trim(self, cache: Any, width: int, new_width: int) -> Any:
        """Return a cache without the padding that all its rows have, as they do once the longest has left."""

        def trim_leaf(path: LeafPath, leaf: Any) -> Any:
            if path in self._counters:
                return leaf - (width - new_width)
            if (dim := self._length_dims.get(path)) is not None and leaf.shape[dim] > new_width:
                return leaf.narrow(dim, -new_width, new_width)
            return leaf

        return map_leaves(cache, trim_leaf)


def iterate_leaves(value: Any, path: LeafPath = ()) -> Iterator[tuple[LeafPath, Any]]:
    """Yield each leaf of a cache, with its path."""
    children = _get_children(value)
    if children is None:
        yield path, value
    else:
        for key, child in children.items():
            yield from iterate_leaves(child, (*path, key))


def map_leaves(value: Any, function: Callable[[LeafPath, Any], Any], path: LeafPath = ()) -> Any:
    """Return a copy of a cache in which each leaf is `function(path, leaf)`."""
    children = _get_children(value)
    if children is None:
        return function(path, value)
    mapped = {key: map_leaves(child, function, (*path, key)) for key, child in children.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped.values())
    result = copy.copy(value)
    (result if isinstance(value, dict) else vars(result)).update(mapped)
    return result


def _get_children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if callable(value) or isinstance(value, Tensor | Enum | transformers.PreTrainedConfig):
        return None
    return getattr(value, "__dict__", None)


def _find_changed_dim(first: Tensor, second: Tensor) -> int | None:
    return next((dim for dim in range(first.ndim) if first.shape[dim] != second.shape[dim]), None)
