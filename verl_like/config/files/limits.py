"""Limits on the size of config, tool and rubric files, both as they are written and once they are expanded.

A few lines of YAML aliases or interpolations can expand to gigabytes. These checks compute the expanded size without
expanding anything, and raise ValueError.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from verl_like.config.files.trees import KeyPath

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
_MAX_VALUES = 20_000
_MAX_CHARACTERS = 2**22
_MAX_INTERPOLATIONS = 5000
_MAX_COMPUTED_KEYS = 8

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_INNERMOST_INTERPOLATION = re.compile(r"\$\{([^${}]*)\}")
_COMPUTED_KEY = re.compile(r"\$\{[^:${}]*\$\{")  # As in ${a.${b}}.
_KEY = re.compile(r"[\w.\[\]-]+")


def read_small_text(path: Path) -> str:
    """Read a file of at most `MAX_FILE_BYTES`, in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it has more than {MAX_FILE_BYTES >> 20} MiB")
    return content.decode(json.detect_encoding(content))


class _NodeSize(NamedTuple):
    """The size of a YAML node with its aliases expanded."""

    values: int
    characters: int
    depth: int


@dataclass
class _OpenCollection:
    """A YAML mapping or sequence whose end the parser has not reached yet."""

    start: yaml.CollectionStartEvent
    values_before: int  # The document's totals at its start.
    characters_before: int
    num_children: int = 0
    child_depth: int = 0
    keys: set[str] = field(default_factory=set)

    def add_child(self, event: Any, depth: int) -> None:
        """Count a finished child node, and refuse it if it repeats a key of this mapping."""
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.num_children % 2 == 0
        if is_key and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
            if event.value in self.keys:
                line = event.start_mark.line + 1 if event.start_mark else "?"
                raise ValueError(f"line {line} has the duplicate key {event.value:.60}. A dash may be missing")
            self.keys.add(event.value)
        self.num_children += 1
        self.child_depth = max(self.child_depth, depth)


def check_yaml(text: str) -> None:
    """Check a YAML document's depth and size with its aliases expanded, and that no mapping has a duplicate key."""
    values = characters = 0
    anchors: dict[str, _NodeSize] = {}
    stack: list[_OpenCollection] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event, values, characters))
            if len(stack) > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            event = closed.start  # It carries the anchor.
            values += 1
            size = _NodeSize(
                values - closed.values_before, characters - closed.characters_before, 1 + closed.child_depth
            )
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"the alias *{event.anchor} names nothing before it, or what it is a part of")
            size = anchors[event.anchor]
            values += size.values
            characters += size.characters
        elif isinstance(event, yaml.ScalarEvent):
            size = _NodeSize(values=1, characters=len(event.value), depth=0)
            values += size.values
            characters += size.characters
        else:
            continue
        if event.anchor:
            anchors[event.anchor] = size
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise ValueError(f"it comes to more than {_MAX_VALUES:,} values, or {_MAX_CHARACTERS >> 20} MiB of text")
        if len(stack) + size.depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if stack:
            stack[-1].add_child(event, size.depth)


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, as an `object_pairs_hook` that refuses a duplicate key."""
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise ValueError(f"it has the duplicate key {name:.60}")
        result[name] = value
    return result


def check_size(value: Any, max_values: int = _MAX_VALUES) -> None:
    """Check the depth and the number of values of lists and dicts that are already parsed."""
    level = [value]
    num_values = 0
    container_types = (dict, list)  # Twice as fast as a union, and every value of every HTTP request comes by here.
    for _ in range(MAX_DEPTH + 1):
        containers = [node for node in level if isinstance(node, container_types)]
        if not containers:
            return
        num_values += sum(map(len, containers))
        if num_values > max_values:
            raise ValueError(f"it has more than {max_values:,} values")
        level = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
    raise ValueError(_TOO_DEEP)


class _ResolutionCost(NamedTuple):
    """What resolving a node takes, with its children and everything that its interpolations refer to."""

    interpolations: int
    values: int
    characters: int


def check_interpolations(tree: Any) -> None:
    """Check an upper bound on the work of resolving a tree. OmegaConf resolves a value again for each reference."""
    nodes = dict(_iter_nodes(tree, ()))
    texts = [node for node in nodes.values() if isinstance(node, str)]
    if sum(len(_COMPUTED_KEY.findall(text)) for text in texts) > _MAX_COMPUTED_KEYS:
        raise ValueError(f"more than {_MAX_COMPUTED_KEYS} interpolations have a key that another one computes")
    costs: dict[KeyPath, _ResolutionCost] = {}

    def compute_cost(path: KeyPath, ancestors: tuple[KeyPath, ...]) -> _ResolutionCost:
        if path in ancestors or len(ancestors) > 2 * MAX_DEPTH:
            raise ValueError(f"the interpolations of {'.'.join(path)} name themselves, or are nested too deep")
        if path in costs:
            return costs[path]
        node = nodes[path]
        text = node if isinstance(node, str) else ""
        dependencies = [(*path, name) for name, _ in _children(node)] + list(_referenced_paths(text, path, nodes))
        parts = [compute_cost(dependency, (*ancestors, path)) for dependency in dependencies]
        cost = _ResolutionCost(
            interpolations=text.count("${") + sum(part.interpolations for part in parts),
            values=1 + sum(part.values for part in parts),
            characters=len(text) + sum(part.characters for part in parts),
        )
        if (
            cost.interpolations > _MAX_INTERPOLATIONS
            or cost.values > 2 * _MAX_VALUES
            or cost.characters > _MAX_CHARACTERS
        ):
            raise ValueError(
                f"{'.'.join(path) or 'it'} takes more than {_MAX_INTERPOLATIONS:,} interpolations, or they come "
                f"to more than {2 * _MAX_VALUES:,} values or {_MAX_CHARACTERS >> 20} MiB"
            )
        costs[path] = cost
        return cost

    compute_cost((), ())


def _referenced_paths(text: str, path: KeyPath, nodes: dict[KeyPath, Any]) -> Iterator[KeyPath]:
    """Yield the keys that the value at `path` interpolates, directly or through one of OmegaConf's resolvers."""
    while "${" in text and (innermost := _INNERMOST_INTERPOLATION.findall(text)):
        text = _INNERMOST_INTERPOLATION.sub("", text)
        for content in innermost:
            resolver, _, arguments = content.rpartition(":")
            if resolver.strip().startswith("oc.env") or not (key := _KEY.search(arguments)):
                continue
            leading_dots = len(key[0]) - len(key[0].lstrip("."))
            base = path[:-leading_dots] if leading_dots else ()
            target = (*base, *filter(None, re.split(r"[.\[\]]", key[0])))
            while target and target not in nodes:  # The path may lead through another interpolation.
                target = target[:-1]
                if isinstance(nodes.get(target), dict | list):
                    target = ()
            if target:
                yield target


def _children(node: Any) -> list[tuple[str, Any]]:
    if not isinstance(node, dict | list):
        return []
    entries = node.items() if isinstance(node, dict) else enumerate(node)
    return [(str(name), child) for name, child in entries]


def _iter_nodes(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    yield path, node
    for name, child in _children(node):
        yield from _iter_nodes(child, (*path, name))
