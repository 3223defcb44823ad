"""The versions of our libraries that are installed, and those that the tests have run on."""

import subprocess
import sys
from contextlib import suppress
from importlib import metadata

from packaging.version import Version

# The first and the last, by major and minor number. pyproject.toml admits more.
TESTED = {
    "torch": ("2.11", "2.14"),
    "transformers": ("5.17", "5.27"),
    "ray": ("2.61", "2.61"),
    "megatron-core": ("0.16", "0.16"),
    "peft": ("0.22", "0.22"),
    "vllm": ("0.35", "0.35"),
    "sglang": ("1.0", "1.0"),
}
_PRINT_VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"


def installed() -> dict[str, str]:
    """Python's version, and that of each of those libraries that this process has."""
    found = {"Python": ".".join(map(str, sys.version_info[:3]))}
    for name in TESTED:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def installed_in(interpreter: str, name: str) -> str | None:
    answer = subprocess.run([interpreter, "-P", "-c", _PRINT_VERSION, name], capture_output=True, text=True, timeout=30)
    return answer.stdout.strip() or None


def untested(name: str, version: str) -> str | None:
    """A warning, if the tests have never run on this version."""
    first, last = TESTED[name]
    if Version(first).release <= Version(version).release[:2] <= Version(last).release:
        return None
    tested = first if first == last else f"{first} to {last}"
    return f"{name} {version} is outside the tested range, {tested}. If a run fails, install '{name}=={last}.*'."
