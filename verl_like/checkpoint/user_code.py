"""Collects the user's own files for a run's copies: those that the config names, and the modules that those import."""

import ast
import hashlib
import inspect
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml

from verl_like.config import Config
from verl_like.config.files.documents import parse_document
from verl_like.config.files.references import follow_documents, is_installed, list_config_references
from verl_like.config.files.run_record import CodeRecord, read_periods
from verl_like.config.provenance import provenance_of, source_of, with_provenance
from verl_like.config.settings import redact_document
from verl_like.errors import ConfigError
from verl_like.plugins import find_script, is_import_path, list_import_roots

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 2**24
_OBJECT_KEYS = {"dataflow": "algorithm.dataflow", "reward": "reward.custom_reward_function.path"}


@dataclass(frozen=True)
class UserCode:
    """The content of each copy by its relative path, and the record of them, which names no folder of copies yet."""

    contents: dict[str, bytes]
    record: CodeRecord


def note_objects(config: Config, objects: Mapping[str, list[Any]]) -> Config:
    """Return a config that knows the functions which a program passed beside it, given by their use."""
    names = {
        use: ", ".join(getattr(function, "__name__", type(function).__name__) for function in functions)
        for use, functions in objects.items()
        if functions
    }
    files = (_find_source(function) for functions in objects.values() for function in functions)
    return with_provenance(config, objects=names, object_files=tuple(filter(None, files)))


def check_objects_are_given(config: Config) -> None:
    """Refuse a saved config without the functions that its run was passed, since others would take their place."""
    provenance = provenance_of(config)
    if not (run := provenance.saved_run) or not (periods := read_periods(run)):
        return
    code = periods[-1].code
    is_named = {
        "dataflow": is_import_path(config.algorithm.dataflow) or source_of(config, "algorithm.name") == "command line",
        "reward": bool(config.reward.custom_reward_function.path),
    }
    for use, key in _OBJECT_KEYS.items():
        is_given = use in provenance.objects or is_named[use] or source_of(config, key) == "command line"
        if use in code.objects and not is_given:
            script = f", as {run / code.copies / code.script} does" if code.script else ""
            raise ConfigError(
                f"The {use} of {run}, {code.objects[use]}, was passed by a program, so its config does not name it. "
                f"Pass it again{script}, or set {key}."
            )


def collect_user_code(config: Config) -> UserCode:
    """Read the files that a run keeps copies of."""
    objects = dict(provenance_of(config).objects)
    contents: dict[Path, bytes] = {}
    names: dict[str, Path] = {}
    search_roots, used_roots = list_import_roots(), set[Path]()
    for reference in follow_documents(list_config_references(config)):
        read = reference.as_read()
        root_and_file = ((root, read.find(root)) for root in (search_roots if read.is_module_name else [Path.cwd()]))
        root, found = next((pair for pair in root_and_file if pair[1]), (Path(), None))
        if not found or (content := _read(found, is_document=reference.kind == "document")) is None:
            continue
        contents[found], names[reference.text] = content, found
        if read.is_module_name:
            used_roots.add(root.resolve())
            parents = (folder / "__init__.py" for folder in found.parents if root.resolve() in folder.parents)
            contents |= _read_all(parents)
        elif found.suffix == ".py":
            used_roots.add(found.parent)
    script = find_script() if objects else None
    script = script if script and not is_installed(script) and script.is_file() else None
    contents |= _read_all([*provenance_of(config).object_files, *([script] if script else [])])
    if not contents:
        return UserCode({}, CodeRecord(objects=objects))

    roots = {*used_roots, *(root.resolve() for root in search_roots)}
    pending = [file for file in contents if file.suffix == ".py"]
    while pending:
        importer = pending.pop()
        for import_root, file in _find_imported_files(importer, contents[importer], roots):
            used_roots.update([import_root] if import_root else [])
            if file not in contents and (content := _read(file)) is not None:
                contents[file] = content
                pending.append(file)

    top = Path(os.path.commonpath([*used_roots, *(file.parent for file in contents)]))
    by_name = {str(file.relative_to(top)): contents[file] for file in sorted(contents)}
    record = CodeRecord(
        originals=str(top),
        sha256={name: hashlib.sha256(content).hexdigest() for name, content in by_name.items()},
        names={text: str(file.relative_to(top)) for text, file in names.items()},
        import_roots=sorted(str(root.relative_to(top)) for root in used_roots),
        script=str(script.relative_to(top)) if script and script in contents else None,
        objects=objects,
    )
    return UserCode(by_name, record)


def _find_source(function: Any) -> Path | None:
    """Find the user's file that defines a callable. One from a notebook has none."""
    function = inspect.unwrap(getattr(function, "func", function))  # A partial has a `func`.
    with suppress(TypeError, OSError):
        has_source = inspect.isroutine(function) or inspect.isclass(function)
        file = Path(inspect.getfile(function if has_source else type(function))).resolve()
        return file if file.suffix == ".py" and file.is_file() and not is_installed(file) else None
    return None


def _read(file: Path, is_document: bool = False) -> bytes | None:
    """Return the content of a file's copy. A document is written anew, without its secrets and comments."""
    try:
        if is_document:
            document = redact_document(parse_document(str(file), "The tool config"))
            if file.suffix == ".json":
                return json.dumps(document, indent=2, default=str).encode() + b"\n"
            return yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode()
        if file.stat().st_size <= _MAX_FILE_BYTES:
            return file.read_bytes()
        problem = f"it has more than {_MAX_FILE_BYTES >> 20} MiB"
    except (OSError, ConfigError) as error:
        problem = str(error)
    logger.warning("The run keeps no copy of %s: %s", file, problem)
    return None


def _read_all(files: Iterable[Path]) -> dict[Path, bytes]:
    return {file: content for file in files if file.is_file() and (content := _read(file)) is not None}


def _find_imported_files(importer: Path, source: bytes, roots: set[Path]) -> Iterator[tuple[Path | None, Path]]:
    """Yield each user's file that a module imports, after the directory in which an absolute import finds it."""
    entries = [Path(entry).resolve() for entry in sys.path]
    search_path = [str(entry) for entry in (*entries, *sorted(roots)) if entry in roots or is_installed(entry)]
    for level, module in _list_imports(source):
        parts, root = module.split("."), None
        if level:
            folder = importer.parents[min(level, len(importer.parents)) - 1]
        elif spec := PathFinder.find_spec(parts[0], search_path):
            folder = root = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent
        else:
            continue
        for depth in range(0 if level else 1, len(parts) + 1):
            path = folder.joinpath(*parts[:depth])
            for file in (path / "__init__.py", *([Path(f"{path}.py")] if depth and module else [])):
                if not is_installed(file) and file.is_file():
                    yield root, file


@lru_cache(maxsize=256)
def _list_imports(source: bytes) -> list[tuple[int, str]]:
    """List the dotted names that a module may import, each after its number of leading dots. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return []
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names]
    return imports
