"""The fields with which each API asks for constrained decoding."""

from typing import Any

from verl_like.chat.constraints import Constraint, ConstraintError, ConstraintKind, build_constraint
from verl_like.chat.wire.fields import Json, build_refusal, expect
from verl_like.errors import RequestError

_ANY_OBJECT = {"type": "object"}
_VLLM_KINDS: dict[str, ConstraintKind] = {"json": "json_schema", "regex": "regex", "choice": "choice"}


def read_format(fields: Json, path: str, schema_parent: str | None = None) -> Constraint | None:
    """Read a format of the type text, json_object or json_schema. Its `schema` may be inside `schema_parent`.

    A schema is enforced whatever `strict` says.
    """
    kind = fields.get("type") if fields else "text"
    if kind == "text":
        return None
    if kind == "json_object":
        return _build("json_schema", _ANY_OBJECT, path)
    if kind != "json_schema":
        raise build_refusal(f"{path}, of the type {kind!s:.60},", "Use json_schema, json_object or text.")
    if schema_parent:
        path = f"{path}.{schema_parent}"
        fields = expect(fields.get(schema_parent), dict, path)
    return _build("json_schema", expect(fields.get("schema"), dict, f"{path}.schema"), f"{path}.schema")


def read_structured_outputs(fields: Json) -> Constraint | None:
    """Read vLLM's `structured_outputs`. Its clients send the options that they do not use as null or false."""
    given = {name: value for name, value in fields.items() if value is not None and value is not False}
    if given.get("json_object") is True and "json" not in given:
        del given["json_object"]
        given["json"] = _ANY_OBJECT
    if not given:
        return None
    if others := given.keys() - _VLLM_KINDS.keys():
        raise build_refusal(f"structured_outputs.{min(others):.60}", "Use one of json, json_object, regex and choice.")
    if len(given) > 1:
        raise RequestError("structured_outputs may have only one of json, json_object, regex and choice.")
    [(name, value)] = given.items()
    return _build(_VLLM_KINDS[name], value, f"structured_outputs.{name}")


def _build(kind: ConstraintKind, value: Any, path: str) -> Constraint:
    try:
        return build_constraint(kind, value)
    except ConstraintError as error:
        raise RequestError(f"{path}: {error}") from None
