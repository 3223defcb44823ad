"""Rewrite the tables of docs/migrating.md from verl_like/config/verl_keys.py."""

from collections.abc import Iterable
from pathlib import Path

from verl_like.config import verl_keys as keys
from verl_like.output import always_replace, write_text

PAGE = Path(__file__).parents[1] / "docs/migrating.md"
MARK = "<!-- The rest is written by scripts/write_migrating.py. -->"


def table(title: str, lead: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join([f"## {title}", "", lead, "", *(f"| {' | '.join(line)} |" for line in lines)])


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    renamed = [(code([old]), code([new])) for old, new in keys.RENAMED.items()]
    for new in dict.fromkeys(keys.RENAMED_IN_A_ROLE.values()):
        olds = [f"ROLE.{old}" for old, same in keys.RENAMED_IN_A_ROLE.items() if same == new]
        renamed.append((code(olds), code([f"ROLE.{new}"])))
    renamed += [(code([old]), f"Must equal `{new}`") for old, new in keys.ECHOES.items()]
    renamed += [
        (code([f"{name}={old}"]), code([new])) for name, values in keys.VALUES.items() for old, new in values.items()
    ]
    refused = [
        (
            missing.feature,
            code(f"{name}={'/'.join(map(keys.spelled, values))}" for name, values in missing.switches.items()),
            code(missing.details),
        )
        for missing in keys.UNSUPPORTED
    ]
    ignored = [(why, code(names)) for why, names in keys.NO_EFFECT.items()]
    parts = [
        table("Renamed", f"ROLE is any of {code(keys.ROLES)}.", ("verl", "Here"), renamed),
        table("No effect", "A run lists these in one line. `*` stands for anything.", ("Why", "Keys"), ignored),
        table("Unsupported", "Any other value is an error.", ("Feature", "Loads as", "Then ignored"), refused),
    ]
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *parts]) + "\n"


if __name__ == "__main__":
    write_text(PAGE, page(), always_replace)
