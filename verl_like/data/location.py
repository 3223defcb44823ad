"""Where a row came from, for error messages."""

from typing import NamedTuple


class RowLocation(NamedTuple):
    """The file of a row, its index there (from 0), and its line (from 1) if the format has lines."""

    file: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, row {self.row} (counting from 0)" + (f", line {self.line}" if self.line else "")
