"""The package's exceptions, and functions that describe an error and find the user's own code in its traceback."""

import difflib
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

Frame = tuple[str, int, str]  # file, line, function

_PACKAGE_DIR = Path(__file__).parent
_LIBRARY_DIRS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_ENTRY_POINTS = (_PACKAGE_DIR.with_name("main_ppo.py"), Path(sys.executable).with_name("verl-like"))


class UserError(Exception):
    """A mistake whose message names the cause and the remedy. Commands print it and exit with status 2."""


class ConfigError(UserError):
    """A config key or value that cannot be used."""


class DataError(UserError):
    """A data file or row that cannot be used."""


# The codes of a RequestError for a conversation that is too long, and for an episode that has no turns left.
CONTEXT_LENGTH_EXCEEDED, TURN_LIMIT_EXCEEDED = "context_length_exceeded", "turn_limit_exceeded"


class RequestError(Exception):
    """An HTTP request is refused. The client gets the message and the `code`, with the HTTP `status`."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class WorkerError(RuntimeError):
    """A worker process raised an exception, died or missed its deadline.

    `cause` and `frames` are the description and the traceback of the exception inside the worker, if there was one.
    """

    def __init__(self, message: str, cause: str = "", frames: Iterable[Frame] = ()) -> None:
        super().__init__(message)
        self.cause = cause
        self.frames = list(frames)


class WorkerLost(WorkerError):
    """A worker died, hangs, or is in a state that only a restart can repair."""


class EngineLost(WorkerError):
    """A rollout engine's process ended."""


class RolloutWorkerLost(EngineLost, WorkerLost):
    """A worker of the rollout's own pool died or hangs. The pool can replace it, while the trainers go on."""


class OutOfMemory(WorkerError):
    """A micro-batch did not fit in memory."""


class OutOfMemoryLost(OutOfMemory, WorkerLost):
    """A micro-batch did not fit in memory, and the other ranks could not be brought out of the pass."""


class ThresholdMissed(Exception):
    """An evaluation has finished, and a model is below a threshold. Commands print it and exit with status 1."""


class SaveFailed(UserError):
    """A checkpoint could not be written."""


class Interrupted(KeyboardInterrupt):
    """The run stopped because it received the signal whose number is `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def extract_frames(error: BaseException) -> list[Frame]:
    """List the frames of an error's traceback, outermost first, continuing into the worker that raised it."""
    frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    return frames + error.frames if isinstance(error, WorkerError) else frames


def describe_error(error: BaseException) -> str:
    """Describe an error as "Type: message". For a WorkerError, describe the exception inside the worker."""
    return error.cause if isinstance(error, WorkerError) and error.cause else f"{type(error).__name__}: {error}"


def describe_user_code_error(error: BaseException) -> str | None:
    """Describe an error raised in the user's code, or in a library that it called, innermost user line first.

    Return None if no user code lies between this package and the place of the error.
    """
    lines = []
    for file, line, function in reversed(extract_frames(error)):
        path = Path(file)
        if path.is_relative_to(_PACKAGE_DIR):
            if function == "__getitem__":  # A wrong column name is the caller's mistake.
                continue
            break
        is_source = path.suffix == ".py" or file.startswith("<ipython-input-")
        if is_source and path not in _ENTRY_POINTS and not file.startswith(_LIBRARY_DIRS):
            source = traceback.FrameSummary(file, line, function).line
            lines.append(f'File "{file}", line {line}, in {function}\n    {source}')
    if not lines:
        return None
    return "\n".join([lines[0], describe_error(error), *(f"called from {line}" for line in lines[1:])])
