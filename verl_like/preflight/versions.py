"""Reads the installed versions of the libraries that have a tested range."""

import subprocess
import sys
from contextlib import suppress
from importlib import metadata

from verl_like.compat.guard import TESTED_VERSIONS

_PRINT_VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"


def read_installed_versions() -> dict[str, str]:
    """Return Python's version, and that of each library in `TESTED_VERSIONS` that this process has."""
    versions = {"Python": ".".join(map(str, sys.version_info[:3]))}
    for name in TESTED_VERSIONS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def read_version_in(interpreter: str, name: str) -> str | None:
    """Return a package's version in another interpreter's environment, or None if it is not installed there."""
    result = subprocess.run([interpreter, "-P", "-c", _PRINT_VERSION, name], capture_output=True, text=True, timeout=30)
    return result.stdout.strip() or None
