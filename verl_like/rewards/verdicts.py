"""The judge's cache of verdicts, in SQLite."""

import json
import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

from verl_like.output import move_to_backup

logger = logging.getLogger(__name__)


class VerdictCache:
    """The judge's replies, by the hash of their request.

    No error of its file ends a run: a damaged file is set aside, and one that cannot be opened is replaced by memory.
    """

    def __init__(self, file: Path | None) -> None:
        self._database = sqlite3.connect(":memory:", isolation_level=None)
        # The second attempt at the file follows setting a damaged one aside.
        for path in (file, file, ":memory:") if file else (":memory:",):
            try:
                self._open(path)
                return
            except sqlite3.OperationalError as error:  # The disk is full, or the file is locked.
                logger.warning("The judge's cache %s cannot be opened: %s.", path, error)
            except sqlite3.DatabaseError as error:
                logger.warning("The judge's cache %s is damaged (%s), so a new one is begun.", path, error)
                move_to_backup([Path(path), Path(f"{path}-journal")], Path(path).parent)

    def _open(self, path: Path | str) -> None:
        self._database.close()
        self._database = sqlite3.connect(path, isolation_level=None)
        if (status := self._database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(status.splitlines()[-1])
        self._database.executescript(
            "PRAGMA synchronous=OFF; CREATE TABLE IF NOT EXISTS verdicts (request TEXT PRIMARY KEY, reply TEXT)"
        )

    def get(self, request_hash: str) -> str | None:
        """Return the cached reply, or None."""
        with suppress(sqlite3.Error, ValueError, TypeError):
            return json.loads(
                self._database.execute("SELECT reply FROM verdicts WHERE request = ?", [request_hash]).fetchone()[0]
            )
        return None

    def put(self, request_hash: str, reply: str) -> None:
        """Store a reply, if the database can be written."""
        with suppress(sqlite3.Error):
            self._database.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", [request_hash, json.dumps(reply)])

    def close(self) -> None:
        """Close the database."""
        self._database.close()
