"""The versions of our libraries that are installed, and those that the tests have run on."""

import subprocess
import sys
from contextlib import suppress
from importlib import metadata

from verl_like.compat.guard import TESTED_VERSIONS

_PRINT_VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"


def installed() -> dict[str, str]:
    """Python's version, and that of each of those libraries that this process has."""
    found = {"Python": ".".join(map(str, sys.version_info[:3]))}
    for name in TESTED_VERSIONS:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def installed_in(interpreter: str, name: str) -> str | None:
    answer = subprocess.run([interpreter, "-P", "-c", _PRINT_VERSION, name], capture_output=True, text=True, timeout=30)
    return answer.stdout.strip() or None
