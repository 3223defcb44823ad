"""Reward functions for the tests, loaded by path as a user's would be."""

import asyncio
import os
import signal
import sys
import time
import zlib
from pathlib import Path

import numpy as np


def compute_score(solution_str):
    return zlib.crc32(solution_str.encode()) / 2**32


def coin(solution_str):
    return zlib.crc32(solution_str.encode()) % 3 == 0


def early_letters(solution_str):
    """Whether most of the answer comes from the first half of the alphabet."""
    return float(2 * sum("a" <= letter <= "m" for letter in solution_str) > len(solution_str))


def share_of_letters(solution_str, data_source):
    """From the first half of the alphabet, or for the source `late`, from the second."""
    first, last = ("n", "z") if data_source == "late" else ("a", "m")
    return sum(first <= letter <= last for letter in solution_str) / max(len(solution_str), 1)


def constant(solution_str):
    return 0.35


def echo(data_source, solution_str, ground_truth, extra_info, bonus=0):
    return {"score": bonus, "seen": [data_source, solution_str, ground_truth, extra_info]}


def anything(**arguments):
    return {"score": 1, "seen": sorted(arguments)}


def ragged_dict(solution_str):
    odd = {"odd": np.float32(0.5)} if len(solution_str) % 2 else {}
    return {"score": np.float64(compute_score(solution_str)), "acc": np.bool_(True), **odd}


def no_score(solution_str):
    return {"acc": 1.0}


async def asynchronous(solution_str):
    await asyncio.sleep(3600 if solution_str == "hang" else 0)
    return 2


def with_alarm(solution_str):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(100)
    signal.alarm(0)
    return 3


def on_command(solution_str):
    if solution_str == "hang":
        time.sleep(3600)
    if solution_str == "die":
        os._exit(1)
    return {"none": None, "nan": float("nan"), "text": "1", "fine": 1}[solution_str]


def sometimes_raises(solution_str):
    if zlib.crc32(solution_str.encode()) % 4 == 0:
        raise ValueError("cannot grade this one")
    return compute_score(solution_str)


def always_raises(solution_str):
    return 1 / 0


def hangs_and_says_so(solution_str, flag):
    Path(flag).touch()
    time.sleep(3600)


def forks(solution_str):
    if not (child := os.fork()):
        sys.exit(0)
    os.waitpid(child, 0)
    return compute_score(solution_str)


def from_a_service(solution_str, outage):
    if Path(outage).exists():
        raise ConnectionError("the grader is down")
    return compute_score(solution_str)


def with_keys(solution_str, api_key, options):
    """It quotes them for one answer in four, as a service's error may."""
    if zlib.crc32(solution_str.encode()) % 4 == 0:
        raise PermissionError(f"\x1b[2J{api_key} and {options['headers']['X-API-Key']} are refused")
    return compute_score(solution_str)


def sometimes_huge(solution_str):
    return 10**400 if zlib.crc32(solution_str.encode()) % 4 == 0 else {"score": 1, "acc": 10**400}


def by_truth(solution_str, ground_truth):
    return {"a": compute_score(solution_str)}[ground_truth]


def looks(solution_str, images, messages):
    seen = {"sizes": [image.size for image in images], "roles": [message["role"] for message in messages]}
    return {"score": compute_score(solution_str), **seen}


def slow_and_says_where(solution_str):
    time.sleep(0.06)
    return {"score": 0, "pid": os.getpid()}


def takes_from_its_truth(ground_truth):
    return ground_truth.pop()
