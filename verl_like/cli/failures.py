"""Turns the exception that ends a command, or one run of a sweep, into a message and an exit status."""

import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from verl_like.errors import ThresholdMissed, UserError, WorkerError, describe_error, describe_user_code_error
from verl_like.tracking.console import LogHandler, print_message, set_json_output


class Failure(NamedTuple):
    """An exit status, and its cause.

    The status is 2 for the user's mistake, 128 plus the signal's number for an interrupt, and 1 for anything else.
    """

    status: int
    cause: str


def print_failure(error: BaseException) -> Failure:
    """Print an exception as the user should see it: with a traceback only if it is a fault of this package."""
    if isinstance(error, KeyboardInterrupt):
        number = getattr(error, "signal", signal.SIGINT)
        print_message("Interrupted.", "info", sys.stderr)
        return Failure(128 + number, signal.Signals(number).name)
    if isinstance(error, ThresholdMissed):
        print_message(str(error), "error", sys.stderr)
        return Failure(1, str(error))
    if mistake := (str(error) if isinstance(error, UserError) else describe_user_code_error(error)):
        print_message(mistake, "error", sys.stderr)
        return Failure(2, mistake)
    details = str(error) if isinstance(error, WorkerError) else "".join(traceback.format_exception(error))
    print_message(details, "error", sys.stderr)
    return Failure(1, describe_error(error))


@contextmanager
def report_errors(level: int = logging.INFO) -> Iterator[None]:
    """Log to the console at `level`, and at an exception print it and exit."""
    logger = logging.getLogger("verl_like")
    handler = LogHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(print_failure(error).status)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        set_json_output(False)
