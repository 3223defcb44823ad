"""Users' own functions, named as `package.module.name` or `path/file.py:name`, and vendors' platforms."""

import gc
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_like.errors import ConfigError, blame_user_code, cause_of, suggestion

_MANY_MODULES = 300
_user_directories: set[Path] = set()


@cache
def vendor_platforms() -> dict[str, importlib.metadata.EntryPoint]:
    return {entry.name: entry for entry in importlib.metadata.entry_points(group="verl_like.platforms")}


@contextmanager
def importing() -> Iterator[None]:
    """Around heavy imports, a fifth of whose time the garbage collector would spend walking what they make."""
    modules, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()  # Nor need it walk them later, or at exit.
        if was_enabled:
            gc.enable()


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def load_callable(spec: str, key: str) -> Callable[..., Any]:
    """Import the function or class that the config key `key` names."""
    source, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not source or spec.endswith(".py"):
        raise ConfigError(f"{key}={spec} names no function. Write path/file.py:name or package.module.name.")
    try:
        module = _import_file(source, key) if source.endswith(".py") or "/" in source else _import_module(source)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{blame_user_code(error) or cause_of(error)}\n{key}: cannot import {source}.") from error
    found = getattr(module, name, None)
    if not callable(found):
        defined = [other for other, value in vars(module).items() if callable(value)]
        raise ConfigError(f"{key}: {source} has no function {name}.{suggestion(name, defined)}")
    return found


def check_arguments(function: Callable[..., Any], positional: int, kwargs: Mapping[str, Any], key: str) -> None:
    """Refuse kwargs that do not fit now, not after the first batch has been sampled."""
    try:
        inspect.signature(function).bind(*[None] * positional, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{key} does not fit {getattr(function, '__name__', function)}: {error}.") from None


def accepted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that it names, or all if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def uninstalled_modules() -> list[ModuleType]:
    """Imported modules that lie beside the user's files. Another machine may lack them, so they travel by value."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    directories = {*_user_directories, Path.cwd(), *([Path(script).resolve().parent] if script else [])}
    roots = {str(directory) for directory in directories if directory.name not in ("site-packages", "dist-packages")}
    found = []
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("verl_like", "__main__") or not isinstance(module, ModuleType):
            continue
        places = vars(module).get("__path__") or [vars(module).get("__file__")]
        if any(place and str(Path(place).parent) in roots for place in places):
            found.append(module)
    return found


def _import_module(name: str) -> ModuleType:
    _add_directory(Path.cwd())
    return importlib.import_module(name)


def _import_file(source: str, key: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"  # Never shadows an installed module.
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"{key}: there is no Python file {source}.")
    if name not in sys.modules:
        _add_directory(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_directory(directory: Path) -> None:
    """Let the user's file import its neighbours, as a script could."""
    _user_directories.add(directory)
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
