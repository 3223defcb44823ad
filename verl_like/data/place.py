"""Where a row came from, for messages."""

from typing import NamedTuple


class Place(NamedTuple):
    file: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, row {self.row} (counting from 0)" + (f", line {self.line}" if self.line else "")
