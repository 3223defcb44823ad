"""Reading one column of a record, in the forms that JSON, Parquet and CSV give it. Errors are ValueErrors."""

import json
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

from verl_like.errors import did_you_mean

Record = dict[str, Any]

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_empty(value: Any) -> bool:
    """Tell whether a value is null, an empty cell, or an empty list or object."""
    return value is None or (type(value) in (str, list, dict) and not value)


def is_nan(value: Any) -> bool:
    """Tell whether a value is NaN, which is pandas' null."""
    return isinstance(value, float) and value != value


def find_column(record: Record, *names: str) -> str | None:
    """Return the first of the columns that is not empty."""
    return next((name for name in names if not is_empty(record.get(name))), None)


def describe_missing_column(name: str, record: Mapping[str, Any]) -> str:
    """Say that a column is missing or null, and which there are."""
    if name in record:
        return f"{name} is null."
    return f"the column {name} is missing; there are {', '.join(record) or 'none'}.{did_you_mean(name, record)}"


def parse_json(value: Any, column: str) -> Any:
    """Parse a JSON string. A blank one is null, and any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{column} is a string but not valid JSON ({error}): {value!r:.60}") from None


def to_json_text(value: Any, column: str) -> str:
    """Write a value as the JSON that a model should answer with: on one line, with its keys in their own order."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_to_json_type)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{column} cannot be written as JSON ({error}): {value!r:.60}") from None


def normalize_number(number: float) -> float:
    """Turn 2.0 into 2, which JSON takes for the same number."""
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**53 else number


def _to_json_type(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def get_dict(record: Record, column: str) -> dict[str, Any]:
    """Read a column that holds an object, or an object as a JSON string. A missing one is empty."""
    if (value := parse_json(record.get(column), column)) is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{column} must be an object, or one as a JSON string, not {value!r:.60}.")
    return value


def get_name(record: Record, column: str) -> str | None:
    """Read a column that holds a name, or nothing."""
    if (value := record.get(column)) is not None and not isinstance(value, str):
        raise ValueError(f"{column} must be text, not {value!r:.60}.")
    check_encodable(value or "", column)
    return value or None


def check_encodable(text: str, column: str) -> None:
    """Refuse half of a surrogate pair, which JSON can hold, and no tokenizer or log can."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{column} holds {text[error.start]!r}, which is half of a character. Remove it.") from None


def parse_text(value: Any, column: str) -> str:
    """Read text. A number is taken as the file spells it."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{column} must be text, not {value!r:.60}.")
    return str(value)


def parse_flag(value: Any, column: str) -> bool:
    """Read true or false, which pandas and CSV may have turned into a number or into text."""
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{column} must be true or false, not {value!r:.60}.")
    return flag
