"""How large a config, tool or rubric file may be, or come to be. The checks raise ValueError, and expand nothing."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from verl_like.config.files.encodings import decoded

MOST_BYTES, MOST_DEPTH, MOST_VALUES = 2**20, 32, 20_000
_MOST_CHARACTERS, _MOST_INTERPOLATIONS, _MOST_COMPUTED_KEYS = 2**22, 5000, 8
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} deep"
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_COMPUTED_KEY = re.compile(r"\$\{[^:${}]*\$\{")
_KEY = re.compile(r"[\w.\[\]-]+")

KeyPath = tuple[str, ...]


def read_small_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"it has more than {MOST_BYTES >> 20} MiB")
    return decoded(content)


def check_yaml(text: str) -> None:
    """Its depth, its size once aliases are expanded, and that no mapping has a key twice."""
    values = characters = 0
    anchors: dict[str, tuple[int, int, int]] = {}  # The values, characters and depth of each.
    # For each collection that is open: its event, the totals at its start, its entries so far, and its depth.
    stack: list[tuple[Any, int, int, list[Any], list[int]]] = []
    keys: list[set[str]] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event, values, characters, [], [0]))
            keys.append(set())
            if len(stack) > MOST_DEPTH:
                raise ValueError(_TOO_DEEP)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            (event, values_before, characters_before, _, depths), _ = stack.pop(), keys.pop()
            values += 1
            size = values - values_before, characters - characters_before, 1 + max(depths)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"the alias *{event.anchor} names nothing before it, or what it is a part of")
            size = anchors[event.anchor]
            values, characters = values + size[0], characters + size[1]
        elif isinstance(event, yaml.ScalarEvent):
            size, values, characters = (1, len(event.value), 0), values + 1, characters + len(event.value)
        else:
            continue
        if event.anchor:
            anchors[event.anchor] = size
        if values > MOST_VALUES or characters > _MOST_CHARACTERS:
            raise ValueError(f"it comes to more than {MOST_VALUES:,} values, or {_MOST_CHARACTERS >> 20} MiB of text")
        if len(stack) + size[2] > MOST_DEPTH:
            raise ValueError(_TOO_DEEP)
        if stack:
            parent, _, _, entries, depths = stack[-1]
            is_key = isinstance(parent, yaml.MappingStartEvent) and len(entries) % 2 == 0
            if is_key and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
                if event.value in keys[-1]:
                    line = event.start_mark.line + 1 if event.start_mark else "?"
                    raise ValueError(f"line {line} has the duplicate key {event.value:.60}. A dash may be missing")
                keys[-1].add(event.value)
            entries.append(event)
            depths.append(size[2])


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for JSON."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it has the duplicate key {name:.60}")
        found[name] = value
    return found


def check_size(value: Any, most_values: int = MOST_VALUES) -> None:
    """Of lists and dicts that have been parsed."""
    level, values = [value], 0
    for _ in range(MOST_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        if (values := values + sum(map(len, nested))) > most_values:
            raise ValueError(f"it has more than {most_values:,} values")
        level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(_TOO_DEEP)


def check_interpolations(tree: Any) -> None:
    """An upper bound on the work of resolving them. OmegaConf resolves a value anew for each that names it."""
    nodes, costs = dict(_nodes(tree, ())), dict[KeyPath, tuple[int, int, int]]()
    texts = [node for node in nodes.values() if isinstance(node, str)]
    if sum(len(_COMPUTED_KEY.findall(text)) for text in texts) > _MOST_COMPUTED_KEYS:
        raise ValueError(f"more than {_MOST_COMPUTED_KEYS} interpolations have a key that another one computes")

    def cost(path: KeyPath, above: tuple[KeyPath, ...]) -> tuple[int, int, int]:
        """Interpolations, values and characters."""
        if path in above or len(above) > 2 * MOST_DEPTH:
            raise ValueError(f"the interpolations of {'.'.join(path)} name themselves, or are nested too deep")
        if path not in costs:
            node, text = nodes[path], nodes[path] if isinstance(nodes[path], str) else ""
            parts = [(*path, name) for name, _ in _children(node)] + list(_named_by(text, path, nodes))
            own = text.count("${"), 1, len(text)
            found = tuple(map(sum, zip(own, *(cost(each, (*above, path)) for each in parts), strict=True)))
            if found[0] > _MOST_INTERPOLATIONS or found[1] > 2 * MOST_VALUES or found[2] > _MOST_CHARACTERS:
                raise ValueError(
                    f"{'.'.join(path) or 'it'} takes more than {_MOST_INTERPOLATIONS:,} interpolations, or they come "
                    f"to more than {2 * MOST_VALUES:,} values or {_MOST_CHARACTERS >> 20} MiB"
                )
            costs[path] = found[0], found[1], found[2]
        return costs[path]

    cost((), ())


def _named_by(text: str, path: KeyPath, nodes: dict[KeyPath, Any]) -> Iterator[KeyPath]:
    """The keys that a value's interpolations read, directly or through one of OmegaConf's resolvers."""
    while inner := [] if "${" not in text else _INNERMOST.findall(text):
        text = _INNERMOST.sub("", text)
        for content in inner:
            resolver, _, arguments = content.rpartition(":")
            if resolver.strip().startswith("oc.env") or not (key := _KEY.search(arguments)):
                continue
            dots = len(key[0]) - len(key[0].lstrip("."))
            target = (*(path[:-dots] if dots else ()), *filter(None, re.split(r"[.\[\]]", key[0])))
            while target and target not in nodes:  # Its way may lead through another interpolation.
                target = target[:-1]
                if isinstance(nodes.get(target), dict | list):
                    target = ()
            yield from [target] if target else ()


def _children(node: Any) -> list[tuple[str, Any]]:
    entries = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [(str(name), child) for name, child in entries]


def _nodes(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    yield path, node
    for name, child in _children(node):
        yield from _nodes(child, (*path, name))
