"""The version guard through which compat modules reach a library's private API."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from operator import attrgetter
from typing import Any

from packaging.version import Version

from verl_like.errors import UserError

# The first and the last, by major and minor number. pyproject.toml admits more.
TESTED_VERSIONS = {
    "torch": ("2.11", "2.14"),
    "transformers": ("5.17", "5.27"),
    "ray": ("2.61", "2.61"),
    "megatron-core": ("0.16", "0.21"),
    "peft": ("0.22", "0.22"),
    "vllm": ("0.35", "0.35"),
    "sglang": ("1.0", "1.0"),
}


def untested_warning(name: str, version: str) -> str | None:
    """A warning, if the tests have never run on this version."""
    first, last = TESTED_VERSIONS[name]
    if Version(first).release <= Version(version).release[:2] <= Version(last).release:
        return None
    tested = first if first == last else f"{first} to {last}"
    return f"{name} {version} is outside the tested range, {tested}. If a run fails, install '{name}=={last}.*'."


class IncompatibleLibrary(UserError):
    """The installed version of a library lacks a private name that a compat module needs."""


@dataclass(frozen=True)
class Library:
    """The version guard of one library. A private name that has moved is an error that names the versions to install.

    An untested version that still has the name is let through, since vendors ship builds of their own. `doctor` warns.
    """

    distribution: str  # A key of TESTED_VERSIONS.

    def get(self, owner: object, path: str) -> Any:
        """The attribute at the dotted `path` of a module, class or instance."""
        try:
            return attrgetter(path)(owner)
        except AttributeError:
            raise self.incompatible(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}") from None

    def import_module(self, name: str) -> Any:
        """A private module. If the whole library is absent, that is an ordinary ImportError."""
        importlib.import_module(name.partition(".")[0])
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # It is there, and lacks a dependency.
                raise
            raise self.incompatible(name) from None

    def replace(self, owner: object, name: str, value: object) -> Any:
        """Monkeypatch an attribute that must already exist, and return the original."""
        original = self.get(owner, name)
        setattr(owner, name, value)
        return original

    @contextmanager
    def patched(self, owner: object, name: str, value: object) -> Iterator[None]:
        """As `replace`, until the block ends."""
        self.get(owner, name)
        # From the namespace, which keeps a staticmethod one, and leaves an inherited attribute inherited.
        is_own, original = name in vars(owner), vars(owner).get(name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            if is_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)

    def incompatible(self, missing: str) -> IncompatibleLibrary:
        """The error for a private name, or a behaviour, that the installed version does not have."""
        try:
            installed = f"{self.distribution} {metadata.version(self.distribution)}"
        except metadata.PackageNotFoundError:  # A vendor's build may have another name.
            installed = f"This build of {self.distribution}"
        newest = TESTED_VERSIONS[self.distribution][1]
        return IncompatibleLibrary(
            f"{installed} has no {missing}, which verl_like needs. Install '{self.distribution}=={newest}.*'."
        )
