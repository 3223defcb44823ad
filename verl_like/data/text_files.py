"""Reading JSON and CSV files a piece at a time."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from verl_like.data.place import Place
from verl_like.errors import DataError

MOST_RECORD_CHARACTERS = 2**26  # With the columns that are not used.
_PIECE_BYTES = 2**20
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # Files that were joined end to end keep their byte-order marks.
_LINE_END = re.compile(r"\r*\n|\r")


def read_json(file: str) -> Iterator[tuple[int | None, Any]]:
    """One array of rows, or rows one after another, each with its line."""
    text, row = _Text(file), 0
    while start := text.peek():
        line = text.line
        if start == "[" and row == 0 and not text.has_a_line_of_json():
            yield from ((None, record) for record in _array(text))
            return
        value = text.value(Place(file, row, line))
        if isinstance(value, list) and row == 0 and not text.peek():
            yield from ((None, record) for record in value)
        else:
            yield line, value
        row += 1


def _array(text: "_Text") -> Iterator[Any]:
    text.take("[")
    while not text.take("]"):
        yield text.value(None)
        if not (text.take(",") and text.peek() != "]") and text.peek() != "]":
            raise text.invalid(None, "a comma or a closing bracket is missing")
    if text.peek():
        raise text.invalid(None, "more follows the array of rows")


class _Text:
    """A window on a file, which grows to hold one value."""

    def __init__(self, file: str) -> None:
        self._file, self._pieces = file, _pieces(Path(file).expanduser())
        self._window, self._at, self.line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not blank. Nothing, at the end."""
        while True:
            blanks = _BLANK.match(self._window, self._at)
            self._move_to(blanks.end() if blanks else self._at)
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def has_a_line_of_json(self) -> bool:
        try:
            return self._decode(self._window[self._at :].partition("\n")[0]) is not None
        except (ValueError, RecursionError):
            return False

    def value(self, place: Place | None) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                if len(self._window) - self._at > MOST_RECORD_CHARACTERS:
                    raise DataError(_too_long(place or f"{self._file}, line {self.line}")) from None
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.invalid(place, error.msg) from None
            except (RecursionError, ValueError):
                where = place or f"{self._file}, line {self.line}"
                raise DataError(f"{where}: nested too deeply, or a number is too long.") from None
            self._move_to(end)
            return value

    def invalid(self, place: Place | None, cause: str) -> DataError:
        where = place or f"{self._file}, line {self.line}"
        return DataError(f"{where}: not valid JSON, or cut off ({cause}). Mend or remove it.")

    def _move_to(self, position: int) -> None:
        self.line, self._at = self.line + self._window.count("\n", self._at, position), position

    def _read_more(self) -> bool:
        """As much again, so that a long value is parsed only a few times."""
        rest, more = self._window[self._at :], list[str]()
        while sum(map(len, more)) <= len(rest) and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
        if more:
            self._window, self._at = "".join([rest, *more]), 0
        return bool(more)


def read_table(path: Path) -> Iterator[tuple[Place, dict[str, str]]]:
    """CSV or TSV. Cells stay text, so that 007 and 1.50 are not rewritten."""
    lines, head = _lines(path), list[str]()
    while (line := next(lines, None)) is not None and not "".join(head := [*head, line]).strip():
        pass
    declared = re.fullmatch(r"sep=(.)\n", "".join(head[:1]))  # Excel's way to name the separator
    separator = declared[1] if declared else max(",\t;|", key="".join(head).count)
    reader = csv.reader(chain(head, lines), delimiter=separator, strict=True)
    csv.field_size_limit(MOST_RECORD_CHARACTERS)
    names: list[str] = []
    row = 0
    try:
        for cells in reader:
            place = Place(str(path), row, reader.line_num)
            if not any(cell.strip() for cell in cells) or (declared and reader.line_num == 1):
                continue
            if not names:
                names = [cell.strip() for cell in cells]
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise DataError(f"{place}: more cells than the header's {len(names)}. Quote those with a separator.")
            elif [cell.strip() for cell in cells] != names:  # Joined files repeat their header.
                yield place, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                row += 1
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _lines(path: Path) -> Iterator[str]:
    rest, number = "", 1
    for piece in _pieces(path):
        *whole, rest = (rest + piece).split("\n")
        yield from (f"{line}\n" for line in whole)
        number += len(whole)
        if len(rest) > MOST_RECORD_CHARACTERS:
            raise DataError(_too_long(f"{path}, line {number}"))
    yield from [rest] if rest else ()


def _pieces(path: Path) -> Iterator[str]:
    """UTF-8, UTF-16 or UTF-32, with any line ends."""
    with path.open("rb") as stream:
        content, held, line = stream.read(_PIECE_BYTES), "", 1
        decoder = codecs.getincrementaldecoder(json.detect_encoding(content))()
        while True:
            try:
                text = held + decoder.decode(content, final=not content)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise DataError(
                    f"{path}, line {line}: not UTF-8 or UTF-16 text, or cut off. Save it as UTF-8."
                ) from None
            settled = text.rstrip("\r") if content else text  # The next piece may begin with its line feed.
            held, settled = text[len(settled) :], _LINE_END.sub("\n", settled) if "\r" in settled else settled
            line += settled.count("\n")
            yield from [settled] if settled else ()
            if not content:
                return
            content = stream.read(_PIECE_BYTES)


def _too_long(where: object) -> str:
    return f"{where}: a row may have {MOST_RECORD_CHARACTERS >> 20} MiB of text, unused columns included. Cut it."
