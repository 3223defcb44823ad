"""Write docs/keys.md from the config's schema."""

from itertools import groupby
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.config.keys import Rule, leaves
from verl_like.config.verl_keys import spelled
from verl_like.output import always_replace, write_text

PAGE = Path(__file__).parents[1] / "docs/keys.md"
HEAD = """# Keys

<!-- Written by scripts/write_keys.py. -->

Every key, with its default before any [preset](algorithms.md). `${...}` follows another key.
A key whose default is `{}` is an open dictionary: add to it with `+key.name=value`.
"""


def row(name: str, default: Any, rule: Rule) -> str:
    bounds = {"at least": rule.at_least, "above": rule.above, "at most": rule.at_most}
    values = [f"`{spelled(choice)}`" for choice in rule.choices] + ["`path/file.py:name`"] * rule.importable
    values += [f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None]
    shown = spelled(default).replace("\n", "\\n")
    return f"| `{name}` | `{shown}` | {rule.help} | {', '.join(values)} |"


def page() -> str:
    lines = [HEAD]
    for section, keys in groupby(leaves(Config()), lambda key: key[0].partition(".")[0]):
        lines += [f"## {section}\n", "| Key | Default | Meaning | Values |", "|---|---|---|---|"]
        lines += [*(row(*key) for key in keys), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    write_text(PAGE, page(), always_replace)
