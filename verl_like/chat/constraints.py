"""Constrained decoding: a JSON schema, a regular expression or a list of choices that a whole response must fit."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from verl_like.errors import ConfigError, UserError

ConstraintKind = Literal["json_schema", "regex", "choice"]

MAX_CONSTRAINT_BYTES = 2**18
_MAX_COMPILE_SECONDS = 10
_MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as float64.
_CHECK_SCRIPT = Path(__file__).with_name("grammar_check.py")
_KIND_NAMES = {"json_schema": "JSON schema", "regex": "regular expression", "choice": "list of choices"}
# JSON on one line. With free whitespace, a weak model may write nothing else until its tokens run out.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ROOT_KEYWORDS = frozenset({"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"})
# What llguidance's messages say of the grammar that is built here, and not of the user's text.
_GRAMMAR_LOCATION = re.compile(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*", re.DOTALL)


class ConstraintError(UserError):
    """A constraint that cannot be enforced, on any response or on one."""


@dataclass(frozen=True)
class Constraint:
    """What a whole response must fit. It must pass `check_constraint` before it reaches an engine."""

    kind: ConstraintKind
    text: str  # The regular expression, or else the schema or the list of choices as JSON.

    @property
    def value(self) -> Any:
        """The schema as a dict, the regular expression, or the choices as a list."""
        return self.text if self.kind == "regex" else json.loads(self.text)

    def build_error(self, reason: str) -> ConstraintError:
        """Build the error that says why it cannot be enforced."""
        return ConstraintError(f"The {_KIND_NAMES[self.kind]} cannot be enforced: {reason:.600}")

    def build_grammar(self, drops_first_space: bool = False) -> str:
        """Return its grammar, in llguidance's dialect of Lark.

        With `drops_first_space` it is for a tokenizer that, like SentencePiece, drops the space that starts a text.
        """
        from llguidance import regex_to_lark

        if self.kind == "json_schema":
            start = '" "? value' if drops_first_space else "value"
            return f"start: {start}\nvalue: %json {json.dumps(self.value | {'x-guidance': _JSON_LAYOUT})}"
        if self.kind == "regex":
            body = f"/{regex_to_lark(self.text, use_ascii='d')}/"  # Nobody means the digits of every script.
        else:
            body = " | ".join(map(json.dumps, self.value))
        text = '" " BODY | BODY & /(?s:[^ ].*)?/' if drops_first_space else "BODY"
        return f"start: TEXT\nTEXT: {text}\nBODY: {body}"


def build_constraint(kind: ConstraintKind, value: Any) -> Constraint:
    """Build a constraint from a schema or a list of choices, either also as JSON text, or from a regular expression."""
    empty = Constraint(kind, "")
    try:
        if kind != "regex" and isinstance(value, str | bytes):
            value = json.loads(value)
        if reason := _find_flaw(kind, value):
            raise empty.build_error(reason)
        text = value if kind == "regex" else json.dumps(value, ensure_ascii=False, allow_nan=False)
        num_bytes = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise empty.build_error(f"it is not valid {'text' if kind == 'regex' else 'JSON'} ({error}).") from None
    if num_bytes > MAX_CONSTRAINT_BYTES:
        raise empty.build_error(f"it has {num_bytes:,} bytes, and may have {MAX_CONSTRAINT_BYTES:,}.")
    return Constraint(kind, text)


def _find_flaw(kind: ConstraintKind, value: Any) -> str | None:
    if kind == "regex":
        if not (value and isinstance(value, str)):
            return "it must be text, and not empty."
        return "it ends with a lone backslash." if (len(value) - len(value.rstrip("\\"))) % 2 else None
    if kind == "choice":
        is_valid = value and isinstance(value, list) and all(each and isinstance(each, str) for each in value)
        return None if is_valid else "it must be a list of one or more texts, none of them empty."
    if not isinstance(value, dict):
        return 'it must be an object, such as {"type": "object"}.'
    if value and _ROOT_KEYWORDS.isdisjoint(value):  # It is an example of an answer, or has the schema inside it.
        return 'it names no "type", so any JSON would fit. Write it as {"type": "object", "properties": {...}}.'
    return next(_find_unsound_keywords(value), None)


def _find_unsound_keywords(node: Any) -> Iterator[str]:
    """Describe each part of a schema that llguidance compiles, but to a grammar that allows other values."""
    if isinstance(node, dict):
        required, least = node.get("required"), node.get("minProperties")
        if isinstance(least, int | float) and least > max(len(required) if isinstance(required, list) else 0, 1):
            yield "minProperties could be met by repeating one property. List them in required."
        constants = [node.get("const"), *(node["enum"] if isinstance(node.get("enum"), list) else ())]
        if any(isinstance(each, int) and abs(each) > _MAX_EXACT_INTEGER for each in constants):
            yield "an integer above 2**53 in const or enum would be rounded. Make it a string."
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_unsound_keywords(child)


@lru_cache(maxsize=64)
def check_constraint(constraint: Constraint) -> None:
    """Raise ConstraintError unless all of a constraint compiles, within limits on time and memory."""
    command, grammar = [sys.executable, "-P", str(_CHECK_SCRIPT)], constraint.build_grammar().encode()
    too_complex = "it is too complex to compile. Lower its largest minItems or maxItems, or nest it less deeply."
    try:
        result = subprocess.run(command, input=grammar, capture_output=True, timeout=_MAX_COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        raise constraint.build_error(too_complex) from None
    if result.returncode < 0:
        raise constraint.build_error(too_complex)
    if problem := (result.stderr if result.returncode else result.stdout).decode():
        raise constraint.build_error(_GRAMMAR_LOCATION.sub("", problem))


def read_constraint(
    json_schema: Any, regex: str | None, choice: Sequence[str] | None, section: str
) -> Constraint | None:
    """Return the checked constraint that a config section's three keys ask for, or None if none of them is set."""
    values: dict[ConstraintKind, Any] = {"json_schema": json_schema, "regex": regex, "choice": choice}
    kinds = [kind for kind, value in values.items() if value is not None]
    if len(kinds) > 1:
        raise ConfigError(f"Set only one of {' and '.join(f'{section}.{kind}' for kind in kinds)}.")
    if not kinds:
        return None
    [kind] = kinds
    key, value = f"{section}.{kind}", values[kind]
    if kind == "json_schema" and isinstance(value, str) and not value.lstrip().startswith("{"):
        key = f"{key}={value:.200}"
        value = _read_schema_file(value, key)
    try:
        constraint = build_constraint(kind, dict(value) if isinstance(value, Mapping) else value)
        check_constraint(constraint)
    except ConstraintError as error:
        raise ConfigError(f"{key}: {error}") from None
    return constraint


def _read_schema_file(path: str, key: str) -> bytes:
    max_bytes = 16 * MAX_CONSTRAINT_BYTES  # A file may be mostly indentation.
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{key}: {error.strerror}. Give a JSON file's path, or the schema itself.") from None
    if len(content) > max_bytes:
        raise ConfigError(f"{key} is too large. A schema may have {MAX_CONSTRAINT_BYTES:,} bytes.")
    return content


def request_fields(constraint: Constraint) -> dict[str, Any]:
    """Return the fields of a chat completion request that ask for the constraint.

    A schema is OpenAI's `response_format`. That has no other kind, so the others are vLLM's `structured_outputs`.
    """
    if constraint.kind == "json_schema":
        described = {"name": "response", "schema": constraint.value, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": described}}
    return {"structured_outputs": {constraint.kind: constraint.value}}
