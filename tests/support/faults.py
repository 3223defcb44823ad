"""Faults that a test plants, and what it looks for afterwards."""

import resource
from contextlib import contextmanager

import pytest


def files_with(directory, content):
    """Every file under a directory that holds these bytes."""
    return [path for path in directory.rglob("*") if path.is_file() and content in path.read_bytes()]


def refusal(command, arguments, capsys):
    """What a command says as it exits with status 2."""
    with pytest.raises(SystemExit) as stopped:
        command(list(map(str, arguments)))
    error = capsys.readouterr().err
    assert stopped.value.code == 2 and "Traceback" not in error, error
    return error


@contextmanager
def file_size_limit():
    """Gives a function that sets the most bytes in any file that this process writes, or with None lifts that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (before[0] if size is None else size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
