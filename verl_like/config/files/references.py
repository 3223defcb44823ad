"""The user's own files that a config names: code, templates, and tool configs with the files that those name."""

import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from verl_like.config.files.documents import get_relocations, parse_document
from verl_like.config.files.trees import KeyPath, iter_leaves
from verl_like.config.provenance import iter_settings
from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.plugins import is_import_path

Kind = Literal["function", "module", "taskset", "argument", "document", "text"]
"""How a value names a file. An `argument` is a command's. A `document` names more files, and may hold secrets."""

_AGENT, _NAME = r"rollout\.agent", r"[^.]+"
# By the dotted place of a value in the config, and in a document.
_CONFIG_KINDS: dict[Kind, str] = {
    "function": r"algorithm\.(dataflow|adv_estimator)|actor\.policy_loss\.loss_mode|rollout\.multi_turn\.tools(\.\d+)?"
    rf"|{_AGENT}\.(graphs|programs|environments)\.{_NAME}(\.(function|class_name|openenv))?",
    "module": r"reward\.custom_reward_function\.path",
    "taskset": rf"{_AGENT}\.environments\.{_NAME}\.verifiers",
    "argument": rf"{_AGENT}\.programs\.{_NAME}(\.command)?\.\d+",
    "document": r"rollout\.multi_turn\.(tool|interaction)_config_path",
    "text": r"reward\.judge\.rubric|model\.custom_chat_template|(rollout|eval)\.(.+\.)?json_schema",
}
_DOCUMENT_KINDS: dict[Kind, str] = {
    "function": r"(tools|interaction)\.\d+\.class_name",
    "argument": r"(tools\.\d+\.mcp|mcpServers\..+)\.(command|args\.\d+)",
    "document": r"tools\.\d+\.mcp\.mcp_servers_config_path",
}
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts")
_PACKAGE = Path(__file__).resolve().parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_MAX_DOCUMENT_DEPTH = 2  # A tool config may name a file of MCP servers.


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A value that may name a file of the user's."""

    place: KeyPath  # In the config, or in `document`.
    text: str
    kind: Kind
    document: Path | None = None

    @property
    def source(self) -> str:
        """The text without the name of a function."""
        return (self.text.rpartition(":")[0] if self.kind == "function" else "") or self.text

    @property
    def is_module_name(self) -> bool:
        """Whether it names a module that is found on `sys.path`, and not a path."""
        return self.kind in ("function", "module") and not (self.source.endswith(".py") or "/" in self.source)

    def find(self, *directories: Path) -> Path | None:
        """Return the user's file that it names, from the first of these directories that has it."""
        if self.kind == "argument" and not self.text.endswith(_SCRIPT_SUFFIXES):
            return None
        candidates = (file for directory in directories for file in self._list_candidates(directory))
        file = next((file.resolve() for file in candidates if os.path.isfile(file)), None)
        return None if file is None or is_installed(file) else file

    def _list_candidates(self, directory: Path) -> list[Path]:
        if self.is_module_name:
            has_function = self.kind == "function" and ":" not in self.text
            module = directory.joinpath(*self.source.split(".")[: -1 if has_function else None])
            return [module / "__init__.py", Path(f"{module}.py")]
        path = directory / os.path.expanduser(self.source)
        if self.kind == "taskset":  # A file, a package, or a project that holds either.
            return [path, path / "__init__.py", path / f"{path.name}.py", path / path.name / "__init__.py"]
        return [path]

    def pointing_at(self, file: Path) -> str:
        """Return the text that names `file` in the same way. A module keeps its name."""
        if self.is_module_name:
            return self.text
        is_package = self.kind == "taskset" and file.name == "__init__.py"
        return f"{file.parent if is_package else file}{self.text.removeprefix(self.source)}"

    def as_read(self) -> "Reference":
        """Return it as this process reads it, which for a saved run's document may be another path."""
        return replace(self, text=get_relocations(self.document).get(self.text, self.text)) if self.document else self


def is_installed(path: Path) -> bool:
    """Whether a resolved path belongs to Python, to an installed package or to this one."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(_PACKAGE) or path.is_relative_to(_STANDARD_LIBRARY)


def list_config_references(config: Config) -> list[Reference]:
    """List the config's own values that may name a user's file."""
    return list(_classify(iter_settings(config), _CONFIG_KINDS, None))


def list_document_references(document: Path) -> list[Reference]:
    """List those of a tool, interaction or MCP config. One that cannot be read has none, and loading it says why."""
    with suppress(ConfigError):
        return list(_classify(iter_leaves(parse_document(str(document), "")), _DOCUMENT_KINDS, document))
    return []


def follow_documents(references: Iterable[Reference], depth: int = _MAX_DOCUMENT_DEPTH) -> Iterator[Reference]:
    """Yield each reference, and after a document those in it."""
    for reference in references:
        yield reference
        if depth and reference.kind == "document" and (file := reference.as_read().find(Path.cwd())):
            yield from follow_documents(list_document_references(file), depth - 1)


def _classify(
    leaves: Iterable[tuple[KeyPath, Any]], kinds: dict[Kind, str], document: Path | None
) -> Iterator[Reference]:
    for place, value in leaves:
        if not (isinstance(value, str) and value):
            continue
        dotted = ".".join(map(str, place))
        kind = next((kind for kind, pattern in kinds.items() if re.fullmatch(pattern, dotted)), None)
        if kind and (kind != "function" or is_import_path(value)):
            yield Reference(place=place, text=value, kind=kind, document=document)
