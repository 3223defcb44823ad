"""The token of a server that was given none. Only its owner, and so their trainer, can read its file."""

import fcntl
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit


def token_file(address: str, port: int | None) -> Path:
    """A home directory may be shared by many machines."""
    return Path.home() / ".cache/verl-like/tokens" / f"{socket.gethostname()}_{address}_{port}"


@contextmanager
def issued_token(file: Path) -> Iterator[str]:
    """A new one, for as long as this lasts. The lock tells it from one that a killed server left."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_EX)
            opened.write(token := secrets.token_urlsafe(32))
            opened.flush()
            yield token
        finally:
            file.unlink(missing_ok=True)


def find_token(url: str) -> str | None:
    """Of this user's live server at that address."""
    parts = urlsplit(url)
    for address in ("127.0.0.1", "::1") if parts.hostname == "localhost" else (str(parts.hostname),):
        with suppress(OSError), token_file(address, parts.port).open() as opened:
            try:
                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return opened.read()
    return None
