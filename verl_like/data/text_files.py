"""Streaming readers for the lines of a text file, and for JSON and JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verl_like.data.location import RowLocation
from verl_like.errors import DataError

MAX_RECORD_CHARACTERS = 2**26  # Unused columns count too.
_PIECE_BYTES = 2**20
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # Files that were joined end to end keep their byte-order marks.
_LINE_END = re.compile(r"\r*\n|\r")
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}  # By a file's first two bytes.


class _SpelledFloat(float):
    """A JSON number whose `str` is its spelling in the file, such as 1.50. It is pickled as a plain float."""

    __slots__ = ("spelling",)
    spelling: str

    def __str__(self) -> str:
        return self.spelling

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _parse_float(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    spelled = _SpelledFloat(number)
    spelled.spelling = text
    return spelled


def read_json(file: str) -> Iterator[tuple[int | None, Any]]:
    """Read a JSON array of rows, or a run of JSON values as in JSON Lines.

    Yields each row's line number, which is None inside an array, and its value.
    """
    reader = _JsonReader(file)
    if reader.peek() not in "[{":
        _refuse_table(file, reader.peek_line())
    row = 0
    while start := reader.peek():
        line = reader.line
        if start == "[" and row == 0 and not reader.next_line_is_json():
            yield from ((None, record) for record in _read_array(reader))
            return
        value = reader.read_value(RowLocation(file, row, line))
        if isinstance(value, list) and row == 0 and not reader.peek():
            yield from ((None, record) for record in value)
        else:
            yield line, value
        row += 1


def _refuse_table(file: str, first_line: str) -> None:
    """Refuse a table whose name does not say that it is one, such as the .txt that Excel saves with tabs."""
    if re.search(r"[\t,;|]", first_line.strip()):
        separators, suffix = ("tabs", ".tsv") if "\t" in first_line else ("separators", ".csv")
        raise DataError(
            f"{file}: not valid JSON. If it is a table with {separators} between its cells, rename the file "
            f"to end in {suffix}."
        )


def _read_array(reader: "_JsonReader") -> Iterator[Any]:
    reader.consume("[")
    while not reader.consume("]"):
        yield reader.read_value(None)
        if not (reader.consume(",") and reader.peek() != "]") and reader.peek() != "]":
            raise reader.make_syntax_error(None, "a comma or a closing bracket is missing")
    if reader.peek():
        raise reader.make_syntax_error(None, "more follows the array of rows")


class _JsonReader:
    """Reads JSON values through a sliding window on a file. The window grows to hold one value."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._chunks = _read_chunks(Path(file).expanduser())
        self._window = ""
        self._position = 0  # In the window.
        self.line = 1  # In the file, of that position.
        self._decode = json.JSONDecoder(parse_float=_parse_float).raw_decode

    def peek(self) -> str:
        """Skip blanks and return the next character, or "" at the end of the file."""
        while True:
            blanks = _BLANK.match(self._window, self._position)
            self._move_to(blanks.end() if blanks else self._position)
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def consume(self, character: str) -> bool:
        """Skip `character` if it comes next, and tell whether it did."""
        is_next = self.peek() == character
        if is_next:
            self._position += 1
        return is_next

    def peek_line(self) -> str:
        """Return the rest of this line, as far as it has been read."""
        return self._window[self._position :].partition("\n")[0]

    def next_line_is_json(self) -> bool:
        """Tell whether a whole JSON value starts here and ends on this line."""
        try:
            return self._decode(self.peek_line()) is not None
        except (ValueError, RecursionError):
            return False

    def read_value(self, location: RowLocation | None) -> Any:
        """Parse the next value. An error names the row, if that is known, or else the line."""
        self.peek()
        while True:
            try:
                value, end = self._decode(self._window, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                if len(self._window) - self._position > MAX_RECORD_CHARACTERS:
                    raise DataError(_describe_too_long(location or f"{self._file}, line {self.line}")) from None
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.make_syntax_error(location, error.msg) from None
            except (RecursionError, ValueError):
                where = location or f"{self._file}, line {self.line}"
                raise DataError(f"{where}: nested too deeply, or a number is too long.") from None
            self._move_to(end)
            return value

    def make_syntax_error(self, location: RowLocation | None, cause: str) -> DataError:
        where = location or f"{self._file}, line {self.line}"
        return DataError(f"{where}: not valid JSON, or cut off ({cause}). Mend or remove it.")

    def _move_to(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long value is parsed only a few times.

        Returns False at the end.
        """
        rest = self._window[self._position :]
        more: list[str] = []
        while sum(map(len, more)) <= len(rest) and (chunk := next(self._chunks, None)) is not None:
            more.append(chunk)
        if more:
            self._window, self._position = "".join([rest, *more]), 0
        return bool(more)


def read_lines(path: Path) -> Iterator[str]:
    """Read a text file line by line. Each but the last ends with a line feed."""
    rest, number = "", 1
    for chunk in _read_chunks(path):
        *whole, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in whole)
        number += len(whole)
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise DataError(_describe_too_long(f"{path}, line {number}"))
    if rest:
        yield rest


def _read_chunks(path: Path) -> Iterator[str]:
    """Decode a file of UTF-8, UTF-16 or UTF-32 chunk by chunk, turning every kind of line end into a line feed."""
    with _open_decompressed(path) as stream:
        content = stream.read(_PIECE_BYTES)
        pending = ""  # Carriage returns at the end of the last chunk.
        line = 1
        decoder = codecs.getincrementaldecoder(json.detect_encoding(content))()
        while True:
            try:
                text = pending + decoder.decode(content, final=not content)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise DataError(
                    f"{path}, line {line}: not UTF-8 or UTF-16 text, or cut off. Save it as UTF-8."
                ) from None
            complete = text.rstrip("\r") if content else text  # The next chunk may begin with a line feed.
            pending = text[len(complete) :]
            if "\r" in complete:
                complete = _LINE_END.sub("\n", complete)
            line += complete.count("\n")
            if complete:
                yield complete
            if not content:
                return
            content = stream.read(_PIECE_BYTES)


def _open_decompressed(path: Path) -> Any:
    import pyarrow

    with path.open("rb") as stream:
        codec = _CODECS.get(stream.read(2))
    return pyarrow.input_stream(path, compression=codec) if codec else path.open("rb")


def _describe_too_long(where: object) -> str:
    return f"{where}: a row may have {MAX_RECORD_CHARACTERS >> 20} MiB of text, unused columns included. Cut it."
