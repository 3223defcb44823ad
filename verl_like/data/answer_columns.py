"""Several columns of a table as one JSON object. A CSV file has only text, so each column is given a type."""

import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from verl_like.config.secrets import split_words
from verl_like.data.files import is_csv
from verl_like.data.formats.values import Record, describe_missing_column, is_nan, normalize_number, to_json_text
from verl_like.data.location import RowLocation
from verl_like.errors import DataError

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+][0-9]{1,2})?")  # A float holds 15 digits.
_DIGITS = re.compile(r"\+?[0-9]+")
_LOCAL_NUMBER = re.compile(r"[-+\u2212]?[0-9]*([.,'\u2019\s][0-9]+)+|\u2212[0-9]+")  # 1,250 or 2,5 or .5
_ROUNDED_DIGITS = re.compile(r"-?[1-9]([.,][0-9]+)?E\+0?(1[1-9]|[2-9][0-9])")  # Excel's form for 12 digits or more.
_MAYBE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")  # In German, 1.250 is 1250.
_CODE_WORDS = {"id", "zip", "zipcode", "postcode", "code", "phone", "sku", "isbn"}
_BOOLEANS = {"true": True, "false": False}


def build_answer(record: Record, columns: Sequence[str], types: Mapping[str, str], option: str) -> Record:
    """Join columns into an object, in their order. Raises ValueError, which names the `option` that sets the types.

    A column with no type keeps its value.
    """
    if missing := next((name for name in columns if name not in record), None):
        raise ValueError(describe_missing_column(missing, record))
    answer = {name: _convert(record[name], name, types.get(name), option) for name in columns}
    return json.loads(to_json_text(answer, "the answer"))


def _convert(value: Any, column: str, type_name: str | None, option: str) -> Any:
    if value is None or is_nan(value):
        return None
    if type_name is None:
        return value
    if not isinstance(value, str):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return str(value) if type_name == "text" and is_number else value
    if not (text := value.strip()):
        return None
    if type_name == "text":
        return text
    with suppress(KeyError, ValueError, RecursionError):
        if type_name == "boolean":
            return _BOOLEANS[text.lower()]
        if type_name == "json":
            return json.loads(text)
        if type(number := json.loads(text)) in (int, float):  # Which refuses 01234, as it would lose its zero.
            return normalize_number(number)  # pandas writes 3 as 3.0.
    raise ValueError(f"{column} has the type {type_name}, and holds {text!r:.60}. Mend it, or change {option}.")


def infer_types(
    records: Iterable[tuple[RowLocation, Record]], columns: Sequence[str], given: Mapping[str, str], setting: str
) -> dict[str, str]:
    """Return `given`, with a type for each other column that the records from CSV and TSV files fill.

    `setting` shows what the user types in a shell to give a column the type text, with COLUMN=text for that pair.
    """
    tallies = {name: _Tally() for name in columns if name not in given}
    unanswered = []
    for location, record in records:
        if is_csv(location.file) and all(name in record for name in columns):
            for name, tally in tallies.items():
                tally.add(record[name].strip(), location)
            if not any(record[name].strip() for name in columns):
                unanswered.append(location)
    if unanswered:
        logger.warning(
            "%d rows have every column of the answer empty, and their right answer is all nulls. The first is %s.",
            *(len(unanswered), unanswered[0]),
        )
    return {**given, **{name: tally.choose_type(name, setting) for name, tally in tallies.items() if tally.counts}}


@dataclass
class _Tally:
    """How many of a column's cells have each form, and the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[str, RowLocation]] = field(default_factory=dict)
    first_rounded: tuple[str, RowLocation] | None = None
    first_maybe_thousands: tuple[str, RowLocation] | None = None
    has_decimal_point: bool = False  # Whether a number such as 2.5 or 0.125 shows what the point means.

    def add(self, cell: str, location: RowLocation) -> None:
        if not cell:
            return
        self.counts[form := _classify(cell)] += 1
        self.first.setdefault(form, (cell, location))
        if _ROUNDED_DIGITS.fullmatch(cell):
            self.first_rounded = self.first_rounded or (cell, location)
        elif _MAYBE_THOUSANDS.fullmatch(cell):
            self.first_maybe_thousands = self.first_maybe_thousands or (cell, location)
        elif form == "number" and "." in cell:
            self.has_decimal_point = True

    def choose_type(self, column: str, setting: str) -> str:
        """Choose the type that all cells have, or else text. Refuse a column that only a few cells would make text."""
        counts = self.counts
        as_text, as_number = (_write_setting(setting, column, type_name) for type_name in ("text", "number"))
        if self.first_rounded:
            cell, location = self.first_rounded
            raise DataError(
                f"{location}: {column} holds {cell!r:.60}, which is how a spreadsheet saves a long code whose last "
                "digits it has dropped. Format the column as text, fill it from the original and save it again. If "
                f"the cell is right, read it as a number with {as_number} or as text with {as_text}."
            )
        if "code" in counts or _is_named_like_a_code(column):
            return "text"
        is_numeric = 2 * (counts["number"] + counts["local number"]) > counts.total()
        if is_numeric and self.first_maybe_thousands and not self.has_decimal_point:
            cell, location = self.first_maybe_thousands
            raise DataError(
                f"{location}: {column} holds {cell!r}, which may mean {float(cell):g} or {cell.replace('.', '')}. If "
                f"the point separates thousands, save the column without it. If it is a decimal point, say so with "
                f"{as_number} or keep the column as text with {as_text}."
            )
        usual = {"number": ("number", "local number"), "boolean": ("boolean",), "json": ("json",)}
        for type_name, forms in usual.items():
            if counts.keys() == {type_name}:
                return type_name
            if 2 * sum(counts[form] for form in forms) > counts.total():
                cell, location = next(first for form, first in self.first.items() if form != type_name)
                example = {"number": "numbers, such as 1250.5", "boolean": "true or false", "json": "JSON"}[type_name]
                raise DataError(
                    f"{location}: {column} seems to be a column of {example}, but holds {cell!r:.60}. Mend or empty "
                    f"that cell, or keep the column as text with {as_text}."
                )
        return "text"


def _write_setting(setting: str, column: str, type_name: str) -> str:
    """Fill in the `setting` of `infer_types`, quoted for a shell whatever the column's name."""
    return shlex.join(word.replace("COLUMN=text", f"{column}={type_name}") for word in shlex.split(setting))


def _classify(cell: str) -> str:
    if _NUMBER.fullmatch(cell):
        return "number"
    if _DIGITS.fullmatch(cell):  # With a leading zero or plus, or too long to be a quantity.
        return "code"
    if _LOCAL_NUMBER.fullmatch(cell) and _is_grouped_as_a_number(cell):
        return "local number"
    if cell.lower() in _BOOLEANS:
        return "boolean"
    with suppress(ValueError, RecursionError):
        if cell[0] in "[{" and json.loads(cell) is not None:
            return "json"
    return "text"


def _is_grouped_as_a_number(cell: str) -> bool:
    """Tell 1.250,5 from a date, a version or an address: its inner groups have three digits."""
    first, *groups = re.split(r"[^0-9]", cell.lstrip("-+\u2212"))
    return len(groups) < 2 or (len(first) <= 3 and all(len(group) == 3 for group in groups[:-1]))


def _is_named_like_a_code(column: str) -> bool:
    """Tell whether a name such as order_id, orderID or "Phone number" says that its digits are no quantity."""
    words = split_words(column)
    if words[-1:] in (["number"], ["no"]):
        words.pop()
    return bool(words) and words[-1] in _CODE_WORDS


def describe_types(types: Mapping[str, str], columns: Sequence[str]) -> str:
    """List the answer's fields that have a type, as in "item (text), quantity (number)"."""
    return ", ".join(f"{name} ({types[name]})" for name in columns if name in types)
