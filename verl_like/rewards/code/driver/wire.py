"""Nested lists of None, booleans, numbers and strings as one line of ASCII. Reading it is safe, whoever wrote it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONSTANTS = {"None": None, "True": True, "False": False}


def dumps(value: Any) -> str:
    """Write a value as words, each of which starts with its type. A tuple is written as a list."""
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, int):
        return "i" + hex(value)  # Decimal digits take quadratic time.
    if isinstance(value, float):
        return "f" + float.hex(value)
    if isinstance(value, str):
        return "s" + str.encode(value, errors="surrogatepass").hex()
    return " ".join(["[", *map(dumps, value), "]"])


def loads(line: str) -> Any:
    """Read what `dumps` wrote. Anything else raises an Exception."""
    stack: list[list[Any]] = [[]]
    for word in line.split():
        value: Any
        if word == "[":
            stack.append([])
            continue
        if word == "]":
            value = stack.pop()
        elif word[0] == "i":
            value = int(word[1:], 16)
        elif word[0] == "f":
            value = float.fromhex(word[1:])
        elif word[0] == "s":
            value = bytes.fromhex(word[1:]).decode(errors="surrogatepass")
        else:
            value = _CONSTANTS[word]
        stack[-1].append(value)
    [[value]] = stack
    return value
