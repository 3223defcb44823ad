"""A logger on a thread of its own. What it cannot take is dropped, and counted."""

import importlib
import logging
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from verl_like.errors import cause_of

logger = logging.getLogger(__name__)

LOGGERS = ("tensorboard", "wandb", "mlflow")
_STEPS_HELD, _SECONDS_TO_FINISH = 256, 60.0

Tables = dict[str, list[dict[str, Any]]]


@dataclass(frozen=True)
class RunInfo:
    id: str  # The same after a resume.
    project: str
    experiment: str
    directory: Path
    settings: dict[str, Any]
    first_step: int  # Whatever was logged from this step on is to be run again.


class Logger(Protocol):
    def log(self, step: int, numbers: dict[str, float], tables: Tables) -> None: ...

    def close(self, has_failed: bool) -> None: ...


def open_logger(name: str, run: RunInfo) -> Logger:
    try:
        return importlib.import_module(f"{__package__}.{name}").Adapter(run)
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error}. Install it: pip install '.[{name}]'") from None


class Queued:
    def __init__(self, name: str, run: RunInfo) -> None:
        self.name, self._overflowed, self._refused, self._has_failed = name, 0, 0, False
        self._queue = queue.Queue[tuple[int, dict[str, float], Tables] | None]()
        self._thread = threading.Thread(target=self._work, args=[run], daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._refused

    def log(self, step: int, numbers: dict[str, float], tables: Tables) -> None:
        if self._queue.qsize() < _STEPS_HELD:
            return self._queue.put((step, numbers, tables))
        if not self._overflowed:
            logger.warning("The %s logger is %d steps behind, so steps are dropped from it.", self.name, _STEPS_HELD)
        self._overflowed += 1

    def close(self, has_failed: bool, patience: float = 1) -> None:
        self._has_failed = has_failed
        self._queue.put(None)
        self._thread.join(_SECONDS_TO_FINISH * patience)
        if lost := self.dropped + max(self._queue.unfinished_tasks - 1, 0):
            logger.warning("The %s logger missed %d step(s). metrics.jsonl has them all.", self.name, lost)

    def _work(self, run: RunInfo) -> None:
        backend = None
        try:
            backend = open_logger(self.name, run)
        except Exception as error:
            logger.warning("The %s logger cannot start, and training goes on: %s", self.name, cause_of(error))
        while entry := self._queue.get():
            try:
                if backend:
                    backend.log(*entry)
            except Exception as error:
                if not self._refused:
                    logger.warning("The %s logger failed at step %d: %s", self.name, entry[0], cause_of(error))
                self._refused += 1
            self._refused += not backend
            self._queue.task_done()
        try:
            if backend:
                backend.close(self._has_failed)
        except Exception as error:
            logger.warning("The %s logger failed to finish: %s", self.name, cause_of(error))
