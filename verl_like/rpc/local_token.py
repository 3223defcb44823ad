"""The bearer token that a local server issues when it was given no API key.

The token is kept in a file that only the same user, and so that user's trainer, can read.
"""

import fcntl
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit


def get_token_path(address: str, port: int | None) -> Path:
    """Return the path of a server's token file. It names the machine, since many may share a home directory."""
    return Path.home() / ".cache/verl-like/tokens" / f"{socket.gethostname()}_{address}_{port}"


@contextmanager
def issue_token(file: Path) -> Iterator[str]:
    """Write a new token to `file` and yield it. The file is removed when the block ends.

    The file stays locked meanwhile, which tells it from one that a killed server left.
    """
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_EX)
            token = secrets.token_urlsafe(32)
            opened.write(token)
            opened.flush()
            yield token
        finally:
            file.unlink(missing_ok=True)


def find_token(url: str) -> str | None:
    """Return the token of this user's live server at `url`, or None if there is no such server."""
    parts = urlsplit(url)
    for address in ("127.0.0.1", "::1") if parts.hostname == "localhost" else (str(parts.hostname),):
        with suppress(OSError), get_token_path(address, parts.port).open() as opened:
            try:
                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:  # The server holds the lock, so it is alive.
                return opened.read()
    return None
