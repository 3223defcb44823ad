"""Parses one `key=value` argument by Hydra's override grammar, and takes as text some values that Hydra refuses."""

import json
import re
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException

from verl_like.config import verl_keys
from verl_like.config.defaults import DEFAULTS
from verl_like.config.files.limits import MAX_DEPTH, check_size
from verl_like.config.secrets import is_secret_name
from verl_like.errors import ConfigError

# A sentence, a regular expression and JSON have commas, braces and backslashes, which Hydra would take for its own.
_DECODING = r"(?:eval|(?:actor_rollout_ref\.)?rollout\.val_kwargs)"
_PROSE_KEYS = rf"""data\.(?:instruction|system_prompt)|{_DECODING}\.(?:regex|json_schema(?==\s*\{{\s*"))"""
_UNQUOTED_PROSE = re.compile(rf"""\+*(?P<name>{_PROSE_KEYS})=(?!(?i:null)$|'.*'$|".*"$)(?P<value>.+)""", re.DOTALL)
_TEXT_LISTS = ("rollout.stop", "rollout.val_kwargs.choice", "eval.choice")
# A table's header may have any character. A list with quoted names, escapes or interpolations is left to Hydra.
_COLUMN_TYPE = re.compile(r"\+*data\.answer_types\.(?P<column>.+)=(?P<type>\w+)", re.DOTALL)
_COLUMN_LIST = re.compile(r"\+*(?P<name>data\.(?:answer_key|ignore_columns))=(?P<list>\[.+\])", re.DOTALL)
_HYDRA_LIST_SYNTAX = re.compile(r"""[\[,]\s*['"\[{]|\\|\$\{""")
_SWEEP_FUNCTION = re.compile(r"\s*(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\s*\(.*\)\s*")


def parse_override(text: str) -> Override:
    """Parse an override, which may be a sweep, or raise ConfigError."""
    if override := _parse_column_names(text):
        return override
    prose = _UNQUOTED_PROSE.fullmatch(text)
    is_too_deep = _nesting_depth(text) > MAX_DEPTH
    if not is_too_deep and _SWEEP_FUNCTION.fullmatch(text.partition("=")[2]):
        with suppress(HydraException):  # Then it is only text that looks like a call.
            if (override := _parse(text)).is_sweep_override():
                return override
    if prose:
        return Override(OverrideType.CHANGE, prose["name"], ValueType.ELEMENT, prose["value"])
    try:
        if is_too_deep:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        override = _parse(_quote_if_needed(text))
        check_size(None if override.is_sweep_override() else override.value())
    except (HydraException, ValueError) as error:
        # Hydra's message quotes the override.
        cause = "" if _has_secret(text) else f": {str(error).strip().splitlines()[0].rstrip('.')}"
        remedy = "Write key=value, or key=\"'value'\" for odd characters."
        if text.partition("=")[2].startswith("["):
            remedy = """Write a list as key=[a,b], or as 'key=["a (1)","b, c"]' for odd characters."""
        raise ConfigError(f"Cannot read {redact_override(text)}{cause}. {remedy}") from None
    if override.is_delete():
        raise ConfigError(f"{text}: a key cannot be deleted. Set it to the value that you want.")
    return override


def parse_setting(text: str) -> tuple[str, Any]:
    """Return the key and the value of an override that must give one value."""
    override = parse_override(text)
    if override.is_sweep_override():
        raise ConfigError(
            f"{redact_override(text)} gives several values. To train once with each, add --multirun. "
            "Write a list as key=[a,b]."
        )
    name, value = override.key_or_group, override.value()
    raw_value = text.partition("=")[2]
    native = verl_keys.native_name(name)
    if native in _TEXT_LISTS and raw_value.startswith(('["', '"')):
        with suppress(ValueError):
            return name, json.loads(raw_value)  # Hydra has no escapes, such as that of a newline.
    if native in _TEXT_LISTS and isinstance(value, list) and value and not _HYDRA_LIST_SYNTAX.search(raw_value):
        return name, [each.strip() for each in raw_value.strip()[1:-1].split(",")]  # true and 1.50 stay as they are.
    is_string_key = isinstance(DEFAULTS.get(native), str) or native.endswith(".rollout_rs_threshold")
    if is_string_key and isinstance(value, int | float) and "_" in raw_value:
        # Hydra drops the underscore of what looks like a number, which would turn the range 0.5_5 into 0.55.
        return name, raw_value
    return name, value


def is_prose(text: str) -> bool:
    """Whether an override has unquoted text, such as a sentence or a column's name, whose commas separate nothing."""
    return bool(_UNQUOTED_PROSE.fullmatch(text) or _COLUMN_TYPE.fullmatch(text))


def split_commas(text: str) -> list[str]:
    """Split unquoted text at the commas that no bracket encloses."""
    words, depth = [""], 0
    for character in text:
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        if character == "," and depth <= 0:
            words.append("")
        else:
            words[-1] += character
    return [word.strip() for word in words]


def redact_override(text: str) -> str:
    """Shorten an override for an error message, to its key alone if it may hold a secret."""
    return text.partition("=")[0][:200] if _has_secret(text) else text[:200]


def _parse_column_names(text: str) -> Override | None:
    """Parse an override that names columns as their header spells them. Return None for any other."""
    if typed := _COLUMN_TYPE.fullmatch(text):
        # As an entry of a dict, since the dot of "Order No." would lead into another.
        return Override(OverrideType.CHANGE, "data.answer_types", ValueType.ELEMENT, {typed["column"]: typed["type"]})
    listed = _COLUMN_LIST.fullmatch(text)
    if listed and not _HYDRA_LIST_SYNTAX.search(listed["list"]):
        columns: list[Any] = split_commas(listed["list"][1:-1])
        if all(columns) and len(split_commas(listed["list"])) == 1:
            return Override(OverrideType.CHANGE, listed["name"], ValueType.ELEMENT, columns)
    return None


def _parse(text: str) -> Override:
    return _create_parser().parse_overrides([text])[0]


@cache
def _create_parser() -> OverridesParser:
    return OverridesParser.create()


def _nesting_depth(text: str) -> int:
    """Count the dots of an override's key, plus the deepest nesting of its value's brackets outside quotes."""
    name, _, value = text.partition("=")
    brackets = re.findall(r"[\[\]{}()]", re.sub(r"""'[^']*'|"[^"]*\"""", "", value))
    return name.count(".") + max(accumulate(1 if bracket in "[{(" else -1 for bracket in brackets), default=0)


def _has_secret(text: str) -> bool:
    return any(map(is_secret_name, re.findall(r"([\w-]+)\s*[=:]", text[:2000])))


def _quote_if_needed(text: str) -> str:
    """Quote a bare value with ~, parentheses or non-ASCII letters, which Hydra refuses and ordinary paths have."""
    name, _, value = text.partition("=")
    if re.search(r"[~()&#=]|[^\x00-\x7f]", value) and not re.search(r"""^[\[{]|['"\\]""", value):
        return f"{name}='{value}'"
    return text
