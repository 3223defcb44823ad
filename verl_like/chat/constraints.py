"""Constrained decoding: a JSON schema, a regular expression or a list of choices that a whole response must fit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llguidance import LLMatcher, grammar_from

from verl_like.errors import ConfigError

MAX_CONSTRAINT_BYTES = 2**18


@dataclass(frozen=True)
class Constraint:
    """What a whole response must fit. `read_constraint` returns one that is known to compile."""

    kind: Literal["json_schema", "regex", "choice"]
    text: str  # The regular expression, or else the schema or the list of choices as JSON.

    @property
    def value(self) -> Any:
        """The schema as a dict, the regular expression, or the choices as a list."""
        return self.text if self.kind == "regex" else json.loads(self.text)


def read_constraint(
    json_schema: Any, regex: str | None, choice: Sequence[str] | None, section: str
) -> Constraint | None:
    """Return the constraint that the three keys of a config section ask for, or None if none of them is set."""
    values = {"json_schema": json_schema, "regex": regex, "choice": choice}
    given = [name for name, value in values.items() if value is not None]
    if len(given) > 1:
        raise ConfigError(f"Set only one of {' and '.join(f'{section}.{name}' for name in given)}.")
    if not given:
        return None
    try:
        if regex is not None:
            constraint = Constraint("regex", regex)
        elif choice is not None:
            constraint = Constraint("choice", json.dumps(list(choice)))
        else:
            if not isinstance(json_schema, Mapping):
                is_text = json_schema.lstrip().startswith("{")
                json_schema = json.loads(json_schema if is_text else Path(json_schema).expanduser().read_bytes())
            constraint = Constraint("json_schema", json.dumps(json_schema))
        if error := LLMatcher.validate_grammar(grammar_from(constraint.kind, constraint.text)):
            raise ValueError(error)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{section}.{given[0]} cannot be used: {error}") from None
    return constraint


def request_fields(constraint: Constraint) -> dict[str, Any]:
    """Return the fields of a chat completion request that ask for the constraint.

    A schema is OpenAI's `response_format`. That has no other kind, so the others are vLLM's `structured_outputs`.
    """
    if constraint.kind == "json_schema":
        described = {"name": "response", "schema": constraint.value, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": described}}
    return {"structured_outputs": {constraint.kind: constraint.value}}
