"""The process that runs reasoning-gym's generators. It reads a pickled job from stdin, and writes the result to stdout.

The generators print, use the global random state and iterate over sets, so they do not run in the caller's process.
"""

import hashlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from verl_like.config.sections.data import TASK_KEYS
from verl_like.data.reasoning_gym.entry import Entry
from verl_like.data.reasoning_gym.request import Request
from verl_like.data.reasoning_gym.tasks import create_dataset, get_default_settings, list_tasks
from verl_like.errors import ConfigError, DataError, UserError, describe_error, did_you_mean
from verl_like.rpc.children import call_on_parent_exit

_HELD_OUT_ONE_IN = 5
_MAX_DRAWS_PER_ROW, _MIN_ROWS_FOR_DRAWS = 20, 32
_MAX_FAILURES_IN_A_ROW = 100
_MAX_CPU_SECONDS_PER_ITEM = 60
_MAX_PROCESSES = 32
_MAX_ITEMS_PER_ROUND = 2**16
# These hold today's date, so a run that resumed tomorrow would find other rows. The scorer does not read them.
_DATED_METADATA = {"time_intervals": ("start_time", "end_time")}


class _ItemTimeout(BaseException):
    """A generator does not return. It is not an Exception, which the generator might catch."""


class _Failure(NamedTuple):
    cause: str


def is_held_out(question: str) -> bool:
    """Tell whether a question is for validation. That depends on its text alone, so it holds for every run."""
    digest = hashlib.sha256(question.encode(errors="replace")).digest()
    return int.from_bytes(digest[:8]) % _HELD_OUT_ONE_IN == 0


def check_request(request: Request) -> None:
    """Refuse an unknown task, and settings that it does not have or does not accept."""
    key, tasks = f"data.reasoning_gym.tasks.{request.name}", list_tasks()
    if request.task not in tasks:
        raise ConfigError(
            f"{request.label}: reasoning-gym has no task {request.task}.{did_you_mean(request.task, tasks)} "
            f"Its tasks are {', '.join(tasks)}."
        )
    defaults = get_default_settings(request.task)
    for name in sorted(request.settings.keys() - defaults.keys()):
        listed = ", ".join(f"{setting}={value!s:.40}" for setting, value in defaults.items()) or "none"
        raise ConfigError(
            f"{key}.{name}: {request.task} has no such setting.{did_you_mean(name, [*defaults, *TASK_KEYS])} "
            f"Its settings are {listed}."
        )
    try:
        create_dataset(request.task, request.settings)
    except Exception as error:
        raise ConfigError(f"{key}: {request.task} refuses {request.settings}. {describe_error(error)}") from None


def generate(request: Request) -> list[Entry]:
    """Generate a split's entries. Validation has each question once, so a task with few may give less than asked."""
    is_validation = request.use == "validation"
    entries: list[Entry] = []
    questions: set[str] = set()
    num_failures = 0
    with closing(_draw_items(request, entries)) as items:
        for item in items:
            if isinstance(item, _Failure):  # Some generators give up on an unlucky seed.
                num_failures += 1
                if num_failures == _MAX_FAILURES_IN_A_ROW:
                    raise DataError(f"{request.label} fails with {item.cause}. Change {_name_settings(request)}.")
                continue
            num_failures = 0
            if is_held_out(item["question"]) == is_validation and item["question"] not in questions:
                for key in _DATED_METADATA.get(request.task, ()):
                    item["metadata"].pop(key, None)
                entries.append(Entry(item, name=request.name, task=request.task, settings=request.settings))
                if is_validation:
                    questions.add(item["question"])
            if len(entries) == request.size:
                break
    if not entries:
        raise DataError(
            f"{request.label} has too few questions to hold some out for validation. Widen {_name_settings(request)}."
        )
    return entries


def _name_settings(request: Request) -> str:
    return f"its settings in data.reasoning_gym.tasks.{request.name}"


_dataset: Any  # Set before the workers are forked.


def _draw_items(request: Request, kept: list[Entry]) -> Generator[dict[str, Any] | _Failure, None, None]:
    """Yield a dataset's items in order, made on every core. Each round makes as many as `kept` still lacks."""
    global _dataset
    max_draws = _MAX_DRAWS_PER_ROW * max(request.size, _MIN_ROWS_FOR_DRAWS)
    _seed_globals(request.seed)
    _dataset = create_dataset(request.task, request.settings, request.seed, max_draws)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers, start = min(cores, _MAX_PROCESSES), 0
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        while start < max_draws:
            count = min(max(request.size - len(kept), workers), _MAX_ITEMS_PER_ROUND, max_draws - start)
            yield from pool.map(_make_item, range(start, start + count), chunksize=max(count // (8 * workers), 1))
            start += count
    except _ItemTimeout:
        raise DataError(
            f"{request.label} spent over {_MAX_CPU_SECONDS_PER_ITEM} s on one question. Change "
            f"{_name_settings(request)}."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _make_item(index: int) -> dict[str, Any] | _Failure:
    _seed_globals(_dataset.seed + index)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_CPU_SECONDS_PER_ITEM)
    try:
        return _dataset[index]
    except Exception as error:
        return _Failure(describe_error(error))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def _time_out(*_: Any) -> None:
    raise _ItemTimeout


def main() -> None:
    """Check the requests of the job's first list, and generate those of its second."""
    call_on_parent_exit(int(sys.argv[1]), lambda: os.killpg(0, signal.SIGKILL))
    signal.signal(signal.SIGVTALRM, _time_out)
    to_check, to_generate = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        result: list[list[Entry]] | UserError
        try:
            for request in chain(to_generate, to_check):
                check_request(request)
            result = list(map(generate, to_generate))
        except UserError as error:
            result = error
        pickle.dump(result, output)


if __name__ == "__main__":
    main()
