"""Rewrite the tables of docs/migrating.md from verl_like/config/verl_keys/."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from verl_like.config.keys import format_value
from verl_like.config.verl_keys import NO_EFFECT, TRANSLATED, UNSUPPORTED, patterns, renamed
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


def as_lines(names: Iterable[str]) -> str:
    """Format patterns as code spans, one on each line of a table's cell. A space after each comma lets them wrap."""
    return "<br>".join(f"`{name.replace(',', ', ')}`" for name in names)


def list_renames() -> Iterator[tuple[str, str]]:
    """Yield a row for each native key: verl's names of it, and its own. Then those of values and of duplicates."""
    renames = list(renamed.RENAMED.items())
    for section, table in (("ROLE", renamed.RENAMED_IN_ROLE), ("MODEL", renamed.RENAMED_IN_MODEL)):
        renames += [(f"{section}.{old}", f"{section}.{new}") for old, new in table.items()]
    for new, olds in group_by_value(renames).items():
        yield as_lines(olds), as_code([new])
    for name, values in renamed.RENAMED_VALUES.items():
        for new, olds in group_by_value(values.items()).items():
            yield as_code([f"{name}={'/'.join(olds)}"]), as_code([new])
    for original, duplicates in group_by_value(renamed.DUPLICATES.items()).items():
        yield as_lines(duplicates), f"Must equal `{original}`"


def group_by_value(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Map each second item of the pairs to the first items that it comes with."""
    groups = defaultdict(list)
    for first, second in pairs:
        groups[second].append(first)
    return groups


def list_unsupported() -> Iterator[tuple[str, str, str]]:
    """Yield a row for each unsupported feature: its name and stand-in, the refused settings, and its details."""
    for unsupported in UNSUPPORTED:
        refused = [f"{as_lines([name])}: {as_code(values)}" for name, values in unsupported.choices.items()]
        refused += [
            f"{as_lines([name])}: any but {as_code(format_value(value) or repr(value) for value in values)}"
            for name, values in unsupported.switches.items()
        ]
        yield (
            f"{unsupported.feature}. {unsupported.instead}".strip(),
            "<br>".join(refused),
            as_lines(unsupported.details),
        )


def render_page() -> str:
    """Return the page: its prose up to the marker as it is, then the generated tables."""
    parts = [
        format_table(
            "Reading the tables",
            "`{a, b}` is either, a final `.*` is all under a key, and a word in capitals is any of its sections.",
            ("Word", "Sections"),
            [(word, as_code(sections)) for word, sections in patterns.SECTIONS.items()],
        ),
        format_table("Renamed", "A renamed section takes its keys with it.", ("verl", "Here"), list_renames()),
        format_table(
            "Translated",
            "What these mean here depends on their value, or on other keys.",
            ("verl", "Here"),
            [(as_lines([pattern]), meaning) for pattern, meaning in TRANSLATED.items()],
        ),
        format_table(
            "No effect",
            "These load at any value, and a run lists them in one line.",
            ("Why", "Keys"),
            [(why, as_lines(names)) for why, names in NO_EFFECT.items()],
        ),
        format_table(
            "Unsupported",
            "A value that asks for one of these is an error. The keys that only tune one have no effect.",
            ("Feature", "Refused values", "Only tune it"),
            list_unsupported(),
        ),
    ]
    return "\n\n".join([PAGE.read_text().partition(MARKER)[0] + MARKER, *parts]) + "\n"


if __name__ == "__main__":
    write_text(PAGE, render_page(), always_replace)
