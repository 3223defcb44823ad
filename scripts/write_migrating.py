"""Rewrite the tables of docs/migrating.md from verl_like/config/verl_keys.py."""

from collections.abc import Iterable
from pathlib import Path

from verl_like.config import verl_keys as keys
from verl_like.config.keys import format_value
from verl_like.output import always_replace, write_text

PAGE = Path(__file__).parents[1] / "docs/migrating.md"
MARKER = "<!-- The rest is written by scripts/write_migrating.py. -->"


def format_table(title: str, lead: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    """Format a Markdown section: its title, a lead sentence and a table."""
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join([f"## {title}", "", lead, "", *(f"| {' | '.join(line)} |" for line in lines)])


def as_code(names: Iterable[str]) -> str:
    """Format names as a comma-separated list of code spans."""
    return ", ".join(f"`{name}`" for name in names)


def render_page() -> str:
    """Return the page: its prose up to the marker as it is, then the generated tables."""
    renamed = [(as_code([old]), as_code([new])) for old, new in keys.RENAMED.items()]
    for new in dict.fromkeys(keys.RENAMED_IN_ROLE.values()):
        olds = [f"ROLE.{old}" for old, same in keys.RENAMED_IN_ROLE.items() if same == new]
        renamed.append((as_code(olds), as_code([f"ROLE.{new}"])))
    renamed += [(as_code([old]), f"Must equal `{new}`") for old, new in keys.DUPLICATES.items()]
    renamed += [
        (as_code([f"{name}={old}"]), as_code([new]))
        for name, values in keys.RENAMED_VALUES.items()
        for old, new in values.items()
    ]
    refused = [
        (
            unsupported.feature,
            as_code(f"{name}={'/'.join(map(format_value, values))}" for name, values in unsupported.switches.items()),
            as_code(unsupported.details),
        )
        for unsupported in keys.UNSUPPORTED
    ]
    ignored = [(why, as_code(names)) for why, names in keys.NO_EFFECT.items()]
    parts = [
        format_table("Renamed", f"ROLE is any of {as_code(keys.VERL_ROLES)}.", ("verl", "Here"), renamed),
        format_table("No effect", "A run lists these in one line. `*` stands for anything.", ("Why", "Keys"), ignored),
        format_table("Unsupported", "Any other value is an error.", ("Feature", "Loads as", "Then ignored"), refused),
    ]
    return "\n\n".join([PAGE.read_text().partition(MARKER)[0] + MARKER, *parts]) + "\n"


if __name__ == "__main__":
    write_text(PAGE, render_page(), always_replace)
