"""The page around the data. Only its own two scripts may run, and it may fetch nothing."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from string import Template

from verl_like.output import write_text
from verl_like.tracking.report.content import content_of

_HERE = Path(__file__).parent


def write_report(runs: Sequence[Path], output: Path, key: str | None = None) -> None:
    """A file that is no report is refused if the option `key` named it, and else set aside."""
    runs = [run.expanduser().resolve() for run in runs]
    above = Path(os.path.commonpath([run.parent for run in runs]))
    contents = [content_of(run, str(run.relative_to(above)), 1 / len(runs)) for run in runs]
    # With no "<" in it, no text can end its element.
    data = json.dumps(contents, separators=(",", ":")).replace("<", "\\u003c")
    page = Template((_HERE / "page.html").read_text("utf-8")).substitute(_assets(), data=data)
    write_text(output, page, _is_a_report, key)


def _is_a_report(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"<title>verl_like</title>" in (head := file.read(1000)) and b"Content-Security-Policy" in head
    return False


@cache
def _assets() -> dict[str, str]:
    scripts = {"plotly": _plotly(), "script": (_HERE / "page.js").read_text("utf-8")}
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return scripts | {"allowed": allowed, "style": (_HERE / "page.css").read_text("utf-8")}


def _plotly() -> str:
    """Without its module wrapper, where that is the one we know: it makes a browser parse the 5 MB once more."""
    source = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))).read_text("utf-8")
    wrapper = r"(/\*\*.*?\*/\n)\(\s*function\(root, factory\).{,400}?\(\) => \{\n(.*)return Plotly;\s*\}\)\);\s*"
    return "".join(parts.groups()) if (parts := re.fullmatch(wrapper, source, re.DOTALL)) else source
