"""A streaming reader for CSV and TSV files."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from verl_like.data.location import RowLocation
from verl_like.data.text_files import MAX_RECORD_CHARACTERS, read_lines
from verl_like.errors import DataError

_SEPARATORS = ",\t;|"
_MAX_HEADER_LINES = 16  # A quoted name may have line breaks.
_QUOTED_CELL = re.compile(rf'(?<![^{_SEPARATORS}\n])( ?)"[^"]*(?:""[^"]*)*"')
_THOUSANDS_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")
_HOW_TO_QUOTE = 'put its whole cell in quotes and double each quote inside, as in """Big"" mug" for "Big" mug'


def read_csv(file: str, is_tsv: bool = False) -> Iterator[tuple[int, dict[str, str]]]:
    """Read a CSV or TSV file, detecting its separator. Yields each row's line number and its cells.

    Cells stay text, so that 007 and 1.50 are not rewritten.
    """
    lines = read_lines(Path(file).expanduser())
    first_lines: list[str] = []
    for line in lines:
        first_lines.append(line)
        if line.strip():
            break
    declared = re.fullmatch(r"sep=(.)\n", "".join(first_lines[:1]))  # Excel's way to name the separator
    header_start = "".join(first_lines[-1:])
    first_lines += (following := list(islice(lines, _MAX_HEADER_LINES)))
    header = _QUOTED_CELL.sub(r"\1name", "".join([header_start, *following])).partition("\n")[0]
    separator = declared[1] if declared else _choose_separator(header, is_tsv)
    is_padded = header.count(f"{separator} ") == header.count(separator) > 0  # Then that space is in no cell.
    reader = csv.reader(chain(first_lines, lines), delimiter=separator, strict=True, skipinitialspace=is_padded)
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    names: list[str] = []
    row = last_line = 0
    try:
        for cells in reader:
            first_line, last_line = last_line + 1, reader.line_num
            location = RowLocation(file, row, last_line)
            if not any(cell.strip() for cell in cells) or (declared and last_line == 1):
                continue
            if last_line > first_line and _swallows_rows(cells, len(names), separator, is_padded):
                raise DataError(
                    f"{file}, lines {first_line} to {last_line}: each looks like a row, but a pair of quotes joins "
                    f"them into one. If such a quote is part of the text, {_HOW_TO_QUOTE}. If they are one row, save "
                    "the table as JSON Lines or Parquet."
                )
            if not names:
                names = [cell.strip() for cell in cells]
                if repeated := next((name for name, count in Counter(names).items() if name and count > 1), None):
                    raise DataError(f"{file}: its header has the column {repeated:.60} twice. Rename one.")
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise DataError(f"{location}: more cells than the header's {len(names)}. Quote those with a separator.")
            elif [cell.strip() for cell in cells] != names:  # Joined files repeat their header.
                yield last_line, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                row += 1
    except csv.Error as error:
        raise DataError(f"{file}, line {last_line + 1}: {_describe_error(error, reader.line_num)}") from None


def _choose_separator(header: str, is_tsv: bool) -> str:
    """Choose the commonest separator. One before a space counts last, as it may be in a name such as "city, state"."""
    if is_tsv and "\t" in header:
        return "\t"
    header = header.strip()
    return max(_SEPARATORS, key=lambda mark: (header.count(mark) - header.count(f"{mark} "), header.count(mark)))


def _swallows_rows(cells: list[str], num_columns: int, separator: str, is_padded: bool) -> bool:
    """Tell whether each line of a row would be a whole row, if the quotes around its line breaks were only text."""
    spanning = [cell for cell in cells if "\n" in cell]
    if any('"' in cell or "\n  " in cell for cell in spanning):  # A doubled quote or an indented line is meant.
        return False
    lines = separator.join(cell if "\n" in cell else "cell" for cell in cells).split("\n")
    if any(line.count(separator) != num_columns - 1 for line in lines if line.strip()) or not lines[-1]:
        return False
    # Punctuation, indentation and the comma of 1,200 may add up to that number by chance.
    between_cells = re.compile(rf"\S{re.escape(separator)}+{' ' * is_padded}\S")
    return any(between_cells.search(_THOUSANDS_COMMA.sub("", cell)) for cell in spanning)


def _describe_error(error: csv.Error, line: int) -> str:
    if "expected after" in str(error):
        cause = f"a cell starts with a quote, and goes on after the closing quote on line {line}"
    elif "unexpected end of data" in str(error):
        cause = "a cell starts with a quote that is never closed, or the file is cut off"
    else:
        return f"{error}. Check its quotes."
    return f"{cause}. If a quote is part of the text, {_HOW_TO_QUOTE}."
