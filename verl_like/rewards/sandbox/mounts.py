"""What a sandboxed program sees of this machine's files: system programs and libraries, Python, and its packages."""

import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

# Not all of /usr, since images keep projects in /usr/src and /usr/local.
_SYSTEM_PATHS = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64"),
    *("/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/alternatives", "/nix/store"),
)
_DEVICES = (
    *("--dev-bind", "/dev/null", "/dev/null"),
    *("--dev-bind", "/dev/urandom", "/dev/urandom"),
    *("--symlink", "urandom", "/dev/random"),
    # /dev/full reads as zeros too, but cannot be mapped to get shared memory that no limit counts.
    *("--dev-bind", "/dev/full", "/dev/zero"),
    *("--symlink", "/tmp", "/dev/shm"),  # One limit then covers both.
    *("--symlink", "/proc/self/fd", "/dev/fd"),
    *("--symlink", "fd/0", "/dev/stdin"),
    *("--symlink", "fd/1", "/dev/stdout"),
    *("--symlink", "fd/2", "/dev/stderr"),
)


def find_interpreter() -> Path:
    """Return the real file of this Python, which for a virtual environment is usually outside it."""
    return Path(sys.executable).resolve()


def find_package_directories() -> list[Path]:
    """Return the directories of installed packages. An editable install's source is not in them."""
    directories = (Path(entry) for entry in sys.path)
    return [path.resolve() for path in directories if path.name in ("site-packages", "dist-packages") and path.is_dir()]


def build_python_environment() -> dict[str, str]:
    """Return the variables by which the interpreter finds its own files, without its virtual environment."""
    prefix, exec_prefix = Path(sys.base_prefix).resolve(), Path(sys.base_exec_prefix).resolve()
    return {"PYTHONHOME": f"{prefix}:{exec_prefix}", "LD_LIBRARY_PATH": str(prefix / "lib")}


def build_mount_arguments() -> list[str]:
    """Return bwrap's arguments for everything but /tmp. Nothing that they mount can be written."""
    arguments = [*_DEVICES, "--proc", "/proc", "--remount-ro", "/proc"]
    visible = _list_python_paths()
    for path in map(Path, _SYSTEM_PATHS):
        if path.is_symlink():
            arguments += ["--symlink", os.readlink(path), str(path)]
        elif path.exists():
            visible.add(path)
    hidden = _list_private_directories() - visible

    # From the top down, so that a project inside a visible directory is covered, and its own packages show again.
    is_shown: dict[Path, bool] = {}
    for path in sorted(visible | hidden):
        is_parent_shown = next((is_shown[parent] for parent in path.parents if parent in is_shown), False)
        if (path in visible) != is_parent_shown:
            is_shown[path] = path in visible
            arguments += ["--ro-bind", str(path), str(path)] if path in visible else ["--tmpfs", str(path)]
    for path, shown in is_shown.items():
        if not shown:
            arguments += ["--remount-ro", str(path)]
    return arguments


def _list_python_paths() -> set[Path]:
    """The interpreter and its libraries. Not their whole prefix, which may be the user's home or project."""
    prefixes = {Path(sys.base_prefix).resolve(), Path(sys.base_exec_prefix).resolve()}
    libraries = {prefix / name for prefix in prefixes for name in ("lib", sys.platlibdir)}
    paths = {find_interpreter(), Path(sysconfig.get_path("stdlib")).resolve(), *libraries, *find_package_directories()}
    return {path for path in paths if path.exists()}


def _list_private_directories() -> set[Path]:
    """The user's home, the working directory, and the checkout that holds this package."""
    directories = {Path(os.path.expanduser("~")), Path(__file__).parents[3]}
    with suppress(FileNotFoundError):
        directories.add(Path.cwd())
    return {path.resolve() for path in directories if os.path.isdir(path)}
