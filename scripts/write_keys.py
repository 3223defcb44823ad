"""Write docs/keys.md from the config's schema."""

from itertools import groupby
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.config.keys import KeySpec, format_value, iter_keys
from verl_like.output import always_replace, write_text

PAGE = Path(__file__).parents[1] / "docs/keys.md"
HEADER = """# Keys

<!-- Written by scripts/write_keys.py. -->

Every key, with its default before any [preset](algorithms.md). `${...}` is the value of another key.
A key whose default is `{}` is an open dictionary: add to it with `+key.name=value`.
"""


def format_row(name: str, default: Any, spec: KeySpec) -> str:
    """Format one key as a row of the Markdown table."""
    bounds = {"at least": spec.at_least, "above": spec.above, "at most": spec.at_most}
    values = [f"`{format_value(choice)}`" for choice in spec.choices]
    if spec.importable:
        values.append("`path/file.py:name`")
    values += [f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None]
    shown = format_value(default).replace("\n", "\\n")
    return f"| `{name}` | `{shown}` | {spec.help} | {', '.join(values)} |"


def render_page() -> str:
    """Return the whole page, with one table for each top-level section."""
    lines = [HEADER]
    for section, keys in groupby(iter_keys(Config()), lambda key: key[0].partition(".")[0]):
        lines += [f"## {section}\n", "| Key | Default | Meaning | Values |", "|---|---|---|---|"]
        lines += [*(format_row(*key) for key in keys), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    write_text(PAGE, render_page(), always_replace)
