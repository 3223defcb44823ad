"""MkDocs hooks. The pages link to one another and to code as they lie in the repository, so the site takes those in."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
FROM_THE_ROOT = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changes.md",
}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def place(path: Path) -> str:
    """In the site."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return FROM_THE_ROOT.get(path) or f"source/{path.relative_to(ROOT).as_posix().replace('/', '-')}.md"


def as_markdown(path: Path) -> str:
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "_")))
        return title + "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    return path.read_text() if path.suffix == ".md" else f"{title}~~~~\n{path.read_text()}~~~~\n"


def on_files(files: Files, config: Any) -> Files:
    waiting, done = [*FROM_THE_ROOT, *DOCS.glob("*.md")], set()
    while waiting:
        if (path := waiting.pop()) in done:
            continue
        done.add(path)
        text = as_markdown(path)
        if path.is_dir() or path.suffix == ".md":
            targets = {link: (path.parent / link).resolve() for link in LINK.findall(text)}
            waiting += [target for target in targets.values() if not target.is_relative_to(DOCS)]
            moved = {link: os.path.relpath(place(to), Path(place(path)).parent) for link, to in targets.items()}
            text = LINK.sub(lambda link, moved=moved: moved[link[0]], text)
        if original := files.get_file_from_path(place(path)):
            files.remove(original)
        files.append(File.generated(config, place(path), content=text))
    return files
