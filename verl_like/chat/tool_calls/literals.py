"""Reading the values that models write: JSON, Python literals, a mixture of the two, and Gemma's notation."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_MAX_DEPTH = 100
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]+")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")


class LiteralReader:
    """A cursor over text, which reads JSON and Python literals alike. Its methods raise ValueError with the cause.

    `ast` would not do: models put real line ends in strings, and `true` beside `None`.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def is_at_end(self) -> bool:
        """Skip whitespace, and tell whether that was all."""
        self.match(_SPACE)
        return self.position == len(self.text)

    def accept(self, literal: str) -> bool:
        """Skip whitespace, and then `literal` if it comes next."""
        if self.is_at_end() or not self.text.startswith(literal, self.position):
            return False
        self.position += len(literal)
        return True

    def expect(self, literal: str) -> None:
        """Skip whitespace and `literal`, which must come next."""
        if not self.accept(literal):
            self.fail(literal)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Skip what the pattern matches here, if it does."""
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def read(self, pattern: re.Pattern[str], description: str) -> re.Match[str]:
        """Skip whitespace, and read what the pattern must match."""
        self.match(_SPACE)
        return self.match(pattern) or self.fail(description)

    def fail(self, expected: str) -> NoReturn:
        """Raise the error that the model gets as its reply."""
        raise ValueError(f"expected {expected} at character {self.position}")

    def read_items(self, closing: str, read_item: Callable[[], T]) -> list[T]:
        """Read items between commas, through the closing bracket."""
        items = []
        while not self.accept(closing):
            items.append(read_item())
            if not self.accept(","):
                self.expect(closing)
                break
        return items

    def read_value(self, depth: int = 0) -> Any:
        """Read a string, number, constant, list or object. A tuple becomes a list."""
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if self.accept("{"):
            return dict(self.read_items("}", lambda: (self._read_key(), self.read_value(depth + 1))))
        for opening, closing in ("[]", "()"):
            if self.accept(opening):
                return self.read_items(closing, lambda: self.read_value(depth + 1))
        if (text := self._read_string()) is not None:
            return text
        scalar = self.read(_SCALAR, "a value")[0]
        try:
            return json.loads(_PYTHON_CONSTANTS.get(scalar, scalar))
        except ValueError:
            self.fail("a number, a constant or a quoted string")

    def _read_key(self) -> str:
        key = self._read_string()
        if key is None:
            key = self._read_bare_key()
        self.expect(":")
        return key

    def _read_bare_key(self) -> str:
        return self.read(_SCALAR, "a key")[0]

    def _read_string(self) -> str | None:
        if not (quoted := self.match(_QUOTED)):
            return None
        text = _ESCAPE.sub(_unescape, quoted[1] or quoted[2] or "")
        # JSON escapes a character beyond U+FFFF as two surrogates.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class GemmaReader(LiteralReader):
    """Reads Gemma's notation: keys are bare, and a string stands unescaped between two `delimiter` tokens."""

    def __init__(self, text: str, delimiter: str) -> None:
        super().__init__(text)
        self._delimiter = delimiter

    def _read_bare_key(self) -> str:
        return self.read(_BARE_KEY, "a key")[0].strip()

    def _read_string(self) -> str | None:
        if not self.accept(self._delimiter):
            return super()._read_string()
        start, end = self.position, self.text.find(self._delimiter, self.position)
        if end < 0:
            self.fail("the end of the string")
        self.position = end + len(self._delimiter)
        return self.text[start:end]


def parse_literal(text: str) -> Any:
    """Parse text that is one value, in JSON or as a Python literal. Raises ValueError if it is not."""
    reader = LiteralReader(text)
    value = reader.read_value()
    return value if reader.is_at_end() else reader.fail("the end")


def _unescape(escape: re.Match[str]) -> str:
    code = escape[0][2:]
    return chr(min(int(code, 16), 0x10FFFF)) if code else _ESCAPED.get(escape[0][1], escape[0])
