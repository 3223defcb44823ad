"""Traversal of the nested dicts and lists that YAML and JSON parse to."""

from collections.abc import Callable, Iterator
from typing import Any

KeyPath = tuple[Any, ...]
"""The dict keys and list indices that lead from a tree's root to one of its values."""


def iter_leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of everything in a tree that is neither a dict nor a list."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from iter_leaves(child, (*path, name))
    else:
        yield path, node


def map_leaves(function: Callable[[KeyPath, Any], Any], node: Any, path: KeyPath = ()) -> Any:
    """Return a copy of a tree in which each leaf is replaced by `function(path, leaf)`."""
    if isinstance(node, dict):
        return {name: map_leaves(function, child, (*path, name)) for name, child in node.items()}
    if isinstance(node, list):
        return [map_leaves(function, child, (*path, index)) for index, child in enumerate(node)]
    return function(path, node)
