"""The judge's cache."""

import json
import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

from verl_like.output import set_aside

logger = logging.getLogger(__name__)


class Verdicts:
    """Replies by the hash of their request. No fault of its file ends a run: a damaged one is set aside."""

    def __init__(self, file: Path | None) -> None:
        self._database = sqlite3.connect(":memory:", isolation_level=None)
        for place in (file, file, ":memory:") if file else (":memory:",):
            try:
                self._open(place)
                return
            except sqlite3.OperationalError as error:  # The disk is full, or the file is locked.
                logger.warning("The judge's cache %s cannot be opened: %s.", place, error)
            except sqlite3.DatabaseError as error:
                logger.warning("The judge's cache %s is damaged (%s), so a new one is begun.", place, error)
                set_aside([Path(place), Path(f"{place}-journal")], Path(place).parent)

    def _open(self, place: Path | str) -> None:
        self._database.close()
        self._database = sqlite3.connect(place, isolation_level=None)
        if (fault := self._database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(fault.splitlines()[-1])
        self._database.executescript(
            "PRAGMA synchronous=OFF; CREATE TABLE IF NOT EXISTS verdicts (request TEXT PRIMARY KEY, reply TEXT)"
        )

    def get(self, request: str) -> str | None:
        with suppress(sqlite3.Error, ValueError, TypeError):
            return json.loads(
                self._database.execute("SELECT reply FROM verdicts WHERE request = ?", [request]).fetchone()[0]
            )
        return None

    def put(self, request: str, reply: str) -> None:
        with suppress(sqlite3.Error):
            self._database.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", [request, json.dumps(reply)])

    def close(self) -> None:
        self._database.close()
