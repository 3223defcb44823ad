"""The manual's table of families against features. The sweep checks each cell, or with --write-docs writes it."""

import fcntl
import re

from tests.support.runs import ROOT

PAGE = ROOT / "docs" / "models.md"
COLUMNS = ["Packing", "Shared prefixes", "Critic", "LoRA", "Megatron", "Built-in engine", "vLLM", "SGLang"]
_TABLE = re.compile(r"^\| Family \|.*\n\|[-|]+\n((?:\|.*\n)*)", re.MULTILINE)


def read_rows(text):
    """Return each family's cells by their column."""
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in _TABLE.search(text)[1].splitlines())
    return {family.strip("`"): dict(zip(COLUMNS, cells, strict=True)) for family, *cells in rows}


def render(rows):
    lines = [["Family", *COLUMNS]]
    lines += [[f"`{family}`", *(rows[family].get(column, "") for column in COLUMNS)] for family in sorted(rows)]
    header, *body = (f"| {' | '.join(cells)} |\n" for cells in lines)
    return header + "|---" * (1 + len(COLUMNS)) + "|\n" + "".join(body)


class Table:
    def __init__(self, rewrite):
        self._rewrite = rewrite

    def record(self, family, column, value):
        """Note what a test has found. A bool becomes yes or no."""
        value = {True: "yes", False: "no"}.get(value, value)
        if not self._rewrite:
            listed = read_rows(PAGE.read_text()).get(family, {}).get(column)
            assert listed == value, f"{PAGE.name} is out of date for {family}'s {column}. Run `make families`."
            return
        with PAGE.open("r+") as page:
            fcntl.flock(page, fcntl.LOCK_EX)  # Two test processes write.
            text = page.read()
            rows = read_rows(text)
            rows.setdefault(family, {})[column] = value
            page.seek(0)
            page.write(_TABLE.sub(lambda _: render(rows), text))
            page.truncate()
