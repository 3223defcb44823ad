"""Reads a config file, and the files that its Hydra `defaults` list names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config.files.limits import check_yaml, read_small_text
from verl_like.errors import ConfigError

_BUILTIN_DIRECTORY = Path(__file__).parents[1]
_MAX_DEFAULTS_FILES = 64
_READ_ERRORS = (
    HydraException,
    OmegaConfBaseException,
    yaml.YAMLError,
    OSError,
    ValueError,
    AssertionError,
    RecursionError,
)


def find_config(config_name: str) -> Path:
    """Return the file of a built-in config, or of a path with or without its suffix."""
    file = config_name if config_name.lower().endswith((".yaml", ".yml")) else f"{config_name}.yaml"
    path = next((path for path in (_BUILTIN_DIRECTORY / file, Path(file).expanduser()) if path.is_file()), None)
    if path is None:
        names = sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.yaml"))
        raise ConfigError(f"There is no config {config_name}. Give a YAML file's path, or one of {', '.join(names)}.")
    return path


def read_config(config_name: str) -> list[dict[str, Any]]:
    """Read a config as one tree for each of its files, the later overriding, with interpolations unresolved."""
    path = find_config(config_name)
    try:
        tree = _parse(path)
        if isinstance(tree, DictConfig) and "defaults" in tree:
            _check_defaults(tree, path.resolve().parent, [path.resolve()], [])
            if chain := _read_defaults_chain(path):
                return chain
            with initialize_config_dir(str(path.resolve().parent), version_base=None):
                tree = compose(path.name, ["hydra.searchpath=[pkg://verl_like.config]"])
    except _READ_ERRORS as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    if not isinstance(tree, DictConfig):
        raise ConfigError(f"{path} must hold a mapping of keys to values.")
    return [cast(dict[str, Any], OmegaConf.to_container(tree))]


def _read_defaults_chain(path: Path) -> list[dict[str, Any]] | None:
    """Read a file and those of its `defaults` as separate trees, in order of precedence.

    Return None if any of them uses Hydra's packages, or a config group other than verl's `model_engine`. Hydra's
    composition then counts as one file.
    """
    tree = OmegaConf.to_container(_parse(path))
    if not isinstance(tree, dict) or "@package" in read_small_text(path):
        return None
    names = tree.pop("defaults", [])
    if not isinstance(names, list):
        return None
    chain: list[dict[str, Any]] = []
    for name in names if "_self_" in names else [*names, "_self_"]:
        if name == "_self_":
            chain.append(cast(dict[str, Any], tree))
            continue
        if isinstance(name, dict) and list(name) in (["model_engine"], ["override model_engine"]):
            chain.append({"model_engine": next(iter(name.values()))})
            continue
        if not isinstance(name, str) or "/" in name or "@" in name:
            return None
        file_name = f"{name.removesuffix('.yaml')}.yaml"
        file = next(filter(Path.is_file, (path.resolve().parent / file_name, _BUILTIN_DIRECTORY / file_name)), None)
        if not file or not (inherited := _read_defaults_chain(file)):
            return None
        chain += inherited
    return chain


def _parse(path: Path) -> Any:
    text = read_small_text(path)
    check_yaml(text)
    return OmegaConf.create(text)


def _check_defaults(tree: Any, root: Path, chain: list[Path], seen: list[Path]) -> None:
    """Check the files that Hydra would read for `defaults` against the size limits, before Hydra reads them.

    `chain` is the files that lead to `tree`, its own last. `seen` collects every file visited.
    """
    listed = cast(dict[str, Any], OmegaConf.to_container(tree)).get("defaults") if isinstance(tree, DictConfig) else []
    for name in _defaults_file_names(listed if isinstance(listed, list) else []):
        directory = root if name.startswith("/") else chain[-1].parent
        file = (directory / f"{name.lstrip('/').removesuffix('.yaml')}.yaml").resolve()
        if not file.is_file():
            continue  # It is built in, or Hydra will say that it is missing.
        if file in chain:
            raise ValueError(f"{file.name} names itself in `defaults`, directly or through another file")
        seen.append(file)
        if len(seen) > _MAX_DEFAULTS_FILES:
            raise ValueError(f"its `defaults` come to more than {_MAX_DEFAULTS_FILES} files")
        try:
            inner = _parse(file)
        except ValueError as error:
            raise ValueError(f"{file}, of its `defaults`: {error}") from None
        _check_defaults(inner, root, [*chain, file], seen)


def _defaults_file_names(defaults: list[Any]) -> Iterator[str]:
    """Yield the file of each `defaults` entry: `name`, `name@package` or `optional group@package: option`."""
    for entry in defaults:
        if isinstance(entry, str):
            yield entry.partition("@")[0]
        for group, options in entry.items() if isinstance(entry, dict) else ():
            for option in options if isinstance(options, list) else [options]:
                yield f"{str(group).rpartition(' ')[2].partition('@')[0]}/{option}"
