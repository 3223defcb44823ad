"""Setting this process's environment variables, for its children and its libraries."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def set_environment(variables: Mapping[str, str | None]) -> None:
    """Set this process's environment variables. A value of None unsets one."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables until the block ends."""
    previous = {name: os.environ.get(name) for name in variables}
    set_environment(variables)
    try:
        yield
    finally:
        set_environment(previous)
