"""Forked processes for checking a dataset, so that the work uses every core and none of the controller's time."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from verl_like.rpc.children import call_on_parent_exit
from verl_like.rpc.environment import override_environment

_MAX_PROCESSES = 32
_inherited: Any  # Set only in a forked worker.


def count_pool_processes() -> int:
    """Count the processes of a pool: one for each core that this process may use, up to a limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_PROCESSES)


@contextmanager
def fork_pool(inherited: Any = None) -> Iterator[ProcessPoolExecutor]:
    """Fork a pool of processes. They get `inherited` from `get_inherited`, and it is never pickled."""
    pool = ProcessPoolExecutor(
        max_workers=count_pool_processes(),
        mp_context=multiprocessing.get_context("fork"),
        initializer=_init_worker,
        initargs=(inherited, os.getpid()),
    )
    try:
        # The first task forks. Python's warning about threads does not apply: the workers use none of ours.
        # A forked process would lack the tokenizer's thread pool.
        with override_environment({"TOKENIZERS_PARALLELISM": "false"}), warnings.catch_warnings(action="ignore"):
            pool.submit(os.getpid)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def get_inherited() -> Any:
    """In a pool's process, return what `fork_pool` was given."""
    return _inherited


def _init_worker(inherited: Any, parent_pid: int) -> None:
    global _inherited
    _inherited = inherited
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    call_on_parent_exit(parent_pid, lambda: os._exit(1))
