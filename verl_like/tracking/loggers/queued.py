"""The interface of an experiment logger, and the queue and thread that keep one from stalling training."""

import importlib
import logging
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from verl_like.errors import describe_error

logger = logging.getLogger(__name__)

# Each class is in the module that bears its key's name, which is imported only on use.
_LOGGER_CLASSES = {"tensorboard": "TensorBoardLogger", "wandb": "WandbLogger", "mlflow": "MlflowLogger"}
LOGGERS = tuple(_LOGGER_CLASSES)
_MAX_QUEUED_STEPS = 256
_CLOSE_TIMEOUT_SECONDS = 60.0

Tables = dict[str, list[dict[str, Any]]]
"""Tables by name. A table is a list of rows, each of which maps the column names to values."""


@dataclass(frozen=True)
class RunInfo:
    """What a logger needs to create a run in its service, or to find it again."""

    id: str  # The same after a resume.
    project: str
    experiment: str
    directory: Path
    settings: dict[str, Any]
    first_step: int  # Steps from this one on that were logged before will be run again.


class Logger(Protocol):
    """An experiment logger. Its constructor takes a RunInfo."""

    def log(self, step: int, scalars: dict[str, float], tables: Tables) -> None:
        """Send one step's metrics and tables."""

    def close(self, has_failed: bool) -> None:
        """Flush what is pending, and mark the run as finished or failed."""


def open_logger(name: str, run: RunInfo) -> Logger:
    """Import and start the logger called `name`."""
    try:
        module = importlib.import_module(f"{__package__}.{name}")
        return getattr(module, _LOGGER_CLASSES[name])(run)
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error}. Install it: pip install '.[{name}]'") from None


class QueuedLogger:
    """A logger on a thread of its own. Steps that it fails on, or has no room for, are dropped and counted."""

    def __init__(self, name: str, run: RunInfo) -> None:
        self.name = name
        self._num_overflowed = 0  # Written only by the caller's thread.
        self._num_failed = 0  # Written only by the logger's thread.
        self._run_has_failed = False
        self._queue = queue.Queue[tuple[int, dict[str, float], Tables] | None]()  # None ends the thread.
        self._thread = threading.Thread(target=self._drain_queue, args=[run], daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        """The number of steps that have not reached the logger, and never will."""
        return self._num_overflowed + self._num_failed

    def log(self, step: int, scalars: dict[str, float], tables: Tables) -> None:
        """Queue a step without blocking, or drop it if the queue is full."""
        if self._queue.qsize() < _MAX_QUEUED_STEPS:
            self._queue.put((step, scalars, tables))
            return
        if not self._num_overflowed:
            logger.warning(
                "The %s logger is %d steps behind, so steps are dropped from it.", self.name, _MAX_QUEUED_STEPS
            )
        self._num_overflowed += 1

    def close(self, has_failed: bool, patience: float = 1) -> None:
        """Wait for the queue to drain, for at most `patience` times the usual timeout, and warn of any lost steps."""
        self._run_has_failed = has_failed
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS * patience)
        num_pending = max(self._queue.unfinished_tasks - 1, 0)  # The closing None is no step.
        if num_lost := self.dropped + num_pending:
            logger.warning("The %s logger missed %d step(s). metrics.jsonl has them all.", self.name, num_lost)

    def _drain_queue(self, run: RunInfo) -> None:
        """Open the logger, feed it until the queue is closed, and close it. No error leaves this thread."""
        backend = None
        try:
            backend = open_logger(self.name, run)
        except Exception as error:
            logger.warning("The %s logger cannot start, and training goes on: %s", self.name, describe_error(error))
        while entry := self._queue.get():
            if backend:
                self._send(backend, *entry)
            else:
                self._num_failed += 1
            self._queue.task_done()
        try:
            if backend:
                backend.close(self._run_has_failed)
        except Exception as error:
            logger.warning("The %s logger failed to finish: %s", self.name, describe_error(error))

    def _send(self, backend: Logger, step: int, scalars: dict[str, float], tables: Tables) -> None:
        try:
            backend.log(step, scalars, tables)
        except Exception as error:
            if not self._num_failed:
                logger.warning("The %s logger failed at step %d: %s", self.name, step, describe_error(error))
            self._num_failed += 1
