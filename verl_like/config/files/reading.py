"""Reading a config file, and those that its `defaults` name."""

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

_BUILT_IN = Path(__file__).parents[1]
_MOST_DEFAULTS = 64
_FAULTS = (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, AssertionError, RecursionError)


def read_config(config_name: str) -> list[dict[str, Any]]:
    """The files that it is made of, the later winning, with their interpolations unresolved."""
    file = config_name if config_name.lower().endswith((".yaml", ".yml")) else f"{config_name}.yaml"
    path = next((path for path in (_BUILT_IN / file, Path(file).expanduser()) if path.is_file()), None)
    if path is None:
        names = sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))
        raise ConfigError(f"There is no config {config_name}. Give a YAML file's path, or one of {', '.join(names)}.")
    try:
        tree = _parse(path)
        if isinstance(tree, DictConfig) and "defaults" in tree:
            _check_defaults(tree, path.resolve().parent, [path.resolve()], [])
            with initialize_config_dir(str(path.resolve().parent), version_base=None):
                tree = compose(path.name, ["hydra.searchpath=[pkg://verl_like.config]"])
            if chain := _chain(path):
                return chain
    except _FAULTS as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    if not isinstance(tree, DictConfig):
        raise ConfigError(f"{path} must hold a mapping of keys to values.")
    return [cast(dict[str, Any], OmegaConf.to_container(tree))]


def _chain(path: Path) -> list[dict[str, Any]] | None:
    """None if it uses Hydra's groups or packages, whose files count as one."""
    own = OmegaConf.to_container(_parse(path))
    if not isinstance(own, dict) or "@package" in read_small_text(path):
        return None
    names, chain = own.pop("defaults", []), list[dict[str, Any]]()
    for name in names if "_self_" in names else [*names, "_self_"]:
        if name == "_self_":
            chain.append(cast(dict[str, Any], own))
            continue
        is_plain = isinstance(name, str) and not {"/", "@"} & set(name)
        files = [each / f"{name.removesuffix('.yaml')}.yaml" for each in (path.resolve().parent, _BUILT_IN) if is_plain]
        if not (file := next(filter(Path.is_file, files), None)) or not (inner := _chain(file)):
            return None
        chain += inner
    return chain


def _parse(path: Path) -> Any:
    check_yaml(text := read_small_text(path))
    return OmegaConf.create(text)


def _check_defaults(tree: Any, root: Path, chain: list[Path], seen: list[Path]) -> None:
    """Hold the files that Hydra would read to the same limits. `chain` leads to the file of `tree`."""
    listed = cast(dict[str, Any], OmegaConf.to_container(tree)).get("defaults") if isinstance(tree, DictConfig) else []
    for name in _names(listed if isinstance(listed, list) else []):
        directory = root if name.startswith("/") else chain[-1].parent
        if not (file := (directory / f"{name.lstrip('/').removesuffix('.yaml')}.yaml").resolve()).is_file():
            continue  # It is built in, or Hydra will say that it is missing.
        if file in chain:
            raise ValueError(f"{file.name} names itself in `defaults`, directly or through another file")
        seen.append(file)
        if len(seen) > _MOST_DEFAULTS:
            raise ValueError(f"its `defaults` come to more than {_MOST_DEFAULTS} files")
        try:
            inner = _parse(file)
        except ValueError as error:
            raise ValueError(f"{file}, of its `defaults`: {error}") from None
        _check_defaults(inner, root, [*chain, file], seen)


def _names(defaults: list[Any]) -> Iterator[str]:
    """From `name`, `name@package` or `optional group@package: option`."""
    for entry in defaults:
        if isinstance(entry, str):
            yield entry.partition("@")[0]
        for group, options in entry.items() if isinstance(entry, dict) else ():
            for option in options if isinstance(options, list) else [options]:
                yield f"{str(group).rpartition(' ')[2].partition('@')[0]}/{option}"
