"""`eval.slice_by`: splits the prompts by the value of one column."""

import math
from collections import defaultdict
from collections.abc import Sequence

from verl_like.data.rows import Row
from verl_like.errors import ConfigError, did_you_mean
from verl_like.evaluation.responses import PromptResult

MAX_SLICES = 50
_NO_VALUE = "(none)"


def check_slices(rows: Sequence[Row], column: str) -> None:
    """Refuse a column that no row has, or that has too many values for a table."""
    values = {_read_value(row, column) for row in rows}
    if values <= {_NO_VALUE}:
        names = list(dict.fromkeys(name for row in rows for name in row.column_names))
        others = [name for name in names if name != column]
        raise ConfigError(
            f"eval.slice_by={column}: no row has a value there.{did_you_mean(column, others)} The columns are "
            f"{', '.join(names)}."
        )
    if len(values) > MAX_SLICES:
        raise ConfigError(
            f"eval.slice_by={column} has {len(values)} distinct values, and the limit is {MAX_SLICES}. Add a column "
            "that groups them."
        )


def split_results(results: Sequence[PromptResult], column: str) -> dict[str, list[PromptResult]]:
    """Group the results by their rows' values as text. Numbers come first, in their own order."""
    slices = defaultdict[str, list[PromptResult]](list)
    for result in results:
        slices[_read_value(result.row, column)].append(result)
    return {value: slices[value] for value in sorted(slices, key=_sort_key)}


def _read_value(row: Row, column: str) -> str:
    value = row.get_column(column)
    if isinstance(value, float) and value.is_integer():  # A column of integers with a gap may be read as floats.
        value = int(value)
    return _NO_VALUE if value is None else str(value) or _NO_VALUE


def _sort_key(value: str) -> tuple[float, bool, str]:
    try:
        return float(value), False, value
    except ValueError:
        return math.inf, value == _NO_VALUE, value
