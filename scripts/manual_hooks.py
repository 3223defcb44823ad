"""MkDocs hooks. The pages link to files by their paths in the repository, so those files are added to the site."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
ROOT_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changes.md",
}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def site_path(path: Path) -> str:
    """Return the path in the site of a file or directory of the repository."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return ROOT_PAGES.get(path) or f"source/{path.relative_to(ROOT).as_posix().replace('/', '-')}.md"


def as_markdown(path: Path) -> str:
    """Render a path as a page: a directory as a list of links, and source code as a code block."""
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith((".", "_")))
        return title + "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    return path.read_text() if path.suffix == ".md" else f"{title}~~~~\n{path.read_text()}~~~~\n"


def on_files(files: Files, config: Any) -> Files:
    """Add every linked file to the site, transitively, and rewrite the links to point at the site's pages."""
    pending, done = [*ROOT_PAGES, *DOCS.glob("*.md")], set()
    while pending:
        if (path := pending.pop()) in done:
            continue
        done.add(path)
        text = as_markdown(path)
        if path.is_dir() or path.suffix == ".md":
            targets = {link: (path.parent / link).resolve() for link in LINK.findall(text)}
            pending += [target for target in targets.values() if not target.is_relative_to(DOCS)]
            site_links = {
                link: os.path.relpath(site_path(to), Path(site_path(path)).parent) for link, to in targets.items()
            }
            text = LINK.sub(lambda link, site_links=site_links: site_links[link[0]], text)
        if original := files.get_file_from_path(site_path(path)):
            files.remove(original)
        files.append(File.generated(config, site_path(path), content=text))
    return files
