"""Loading of users' functions, named as `package.module.name` or `path/file.py:name`, and of vendors' platforms."""

import gc
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_like.errors import ConfigError, describe_error, describe_user_code_error, did_you_mean

_MIN_MODULES_TO_FREEZE = 300
_user_directories: set[Path] = set()
_import_roots: dict[Path, bool] = {}  # Each with whether it comes before all other directories.


@cache
def find_vendor_platforms() -> dict[str, importlib.metadata.EntryPoint]:
    """Find the platforms that installed packages register as `verl_like.platforms` entry points, by name."""
    return {entry.name: entry for entry in importlib.metadata.entry_points(group="verl_like.platforms")}


@contextmanager
def pause_gc_for_imports() -> Iterator[None]:
    """Pause the garbage collector around heavy imports, where it would otherwise take a fifth of the time."""
    num_modules = len(sys.modules)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > num_modules + _MIN_MODULES_TO_FREEZE:
            gc.freeze()  # Later collections, and the one at exit, then skip the imported objects too.
        if was_enabled:
            gc.enable()


def is_import_path(name: str) -> bool:
    """Tell a user's `module.name` or `file.py:name` from the plain name of a built-in."""
    return "." in name or ":" in name


def load_callable(spec: str, key: str) -> Callable[..., Any]:
    """Import the function or class that `spec` names. `key` is the config key that holds it, for errors."""
    source, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not source or spec.endswith(".py"):
        raise ConfigError(f"{key}={spec} names no function. Write path/file.py:name or package.module.name.")
    for root, is_first in _import_roots.items():
        if is_first and root not in _user_directories:
            sys.path.insert(0, str(root))
        _add_user_directory(root)
    try:
        module = _import_file(source, key) if source.endswith(".py") or "/" in source else _import_module(source)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:  # A script may parse its arguments as it is imported.
        description = describe_user_code_error(error) or describe_error(error)
        raise ConfigError(f"{description}\n{key}: cannot import {source}.") from error
    found = getattr(module, name, None)
    if not callable(found):
        defined = [other for other, value in vars(module).items() if callable(value)]
        raise ConfigError(f"{key}: {source} has no function {name}.{did_you_mean(name, defined)}")
    return found


def add_import_roots(roots: Iterable[Path], *, is_first: bool = False) -> None:
    """Name the directories from which a saved run's code imports its own modules.

    They join `sys.path` only when a user's function is loaded, so a command that loads none imports nothing there.
    """
    _import_roots.update(dict.fromkeys(roots, is_first))


def list_import_roots() -> list[Path]:
    """List the directories from which users' code imports: any saved run's, the working directory and the script's."""
    script = find_script()
    return [*_import_roots, Path.cwd(), *([script.parent] if script else [])]


def find_script() -> Path | None:
    """Find the file that this process was started with. A notebook has none."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return Path(script).resolve() if script else None


def check_arguments(function: Callable[..., Any], positional: int, kwargs: Mapping[str, Any], key: str) -> None:
    """Raise a ConfigError unless `function` takes that many positional arguments and `kwargs`.

    This finds the mistake at start-up, and not after the first batch has been sampled.
    """
    try:
        inspect.signature(function).bind(*[None] * positional, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{key} does not fit {getattr(function, '__name__', function)}: {error}.") from None


def filter_kwargs(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the keyword arguments that `function` names, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_any or name in parameters}


def find_user_modules() -> list[ModuleType]:
    """Find the imported modules that lie beside the user's script, files or working directory.

    Another machine may not have them installed, so they must be pickled by value.
    """
    directories = {*_user_directories, *list_import_roots()}
    roots = {str(directory) for directory in directories if directory.name not in ("site-packages", "dist-packages")}
    found = []
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("verl_like", "__main__") or not isinstance(module, ModuleType):
            continue
        locations = vars(module).get("__path__") or [vars(module).get("__file__")]
        if any(location and str(Path(location).parent) in roots for location in locations):
            found.append(module)
    return found


def _import_module(name: str) -> ModuleType:
    _add_user_directory(Path.cwd())
    return importlib.import_module(name)


def _import_file(source: str, key: str) -> ModuleType:
    """Import a Python file by its path, once."""
    path = Path(source).expanduser().resolve()
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"  # Never shadows an installed module.
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"{key}: there is no Python file {source}.")
    if name not in sys.modules:
        _add_user_directory(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_user_directory(directory: Path) -> None:
    """Put a directory on `sys.path`, so that the user's file can import its neighbors as a script could."""
    _user_directories.add(directory)
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
