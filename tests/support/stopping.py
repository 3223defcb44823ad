"""Ways to stop a run, and the record of how it ended."""

import os
import signal
from contextlib import suppress

import psutil

from tests.support.saved_runs import read_history


def last_end(run):
    end = read_history(run)["ends"][-1]
    assert end["state"] == read_history(run)["state"]
    return end["state"], end["step"], end["checkpoint"], end["reason"]


def service(flag):
    return ["custom_reward_function.name=from_a_service", f"+custom_reward_function.reward_kwargs.outage={flag}"]


def terminate(driver, whom):
    """As a shell does to a group, or Slurm to every process of a job."""
    if whom == "group":
        return os.killpg(driver.pid, signal.SIGTERM)
    for process in (*psutil.Process(driver.pid).children(recursive=True), psutil.Process(driver.pid)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
