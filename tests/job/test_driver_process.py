import gc
import json
import platform
import subprocess
import sys

import pytest
import torch

from verl_like.job.driver_process import compute_on_one_thread, defer_garbage_collection

# In a process of its own, since a local worker of another test may have set this one's allocator.
HOLD_FREED_MEMORY = """
import psutil, torch
from verl_like.job.driver_process import reuse_freed_memory
def count_resident_mb():
    return psutil.Process().memory_info().rss / 2**20
def count_mb_after_freeing():
    torch.ones(200 * 2**20, dtype=torch.uint8)
    return count_resident_mb() - start
start = count_resident_mb()
with reuse_freed_memory():
    inside = count_mb_after_freeing()
print([inside, count_resident_mb() - start, count_mb_after_freeing()])
"""


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_the_threads_and_the_collector_come_back_after_a_step_that_fails(three_threads):
    thresholds = gc.get_threshold()
    with pytest.raises(ZeroDivisionError), compute_on_one_thread(), defer_garbage_collection(40_000):
        during = torch.get_num_threads(), gc.get_threshold()[0]
        raise ZeroDivisionError
    assert during == (1, 10_000_000)
    assert (torch.get_num_threads(), gc.get_threshold()) == (3, thresholds)


def test_a_user_who_has_chosen_the_number_of_threads_keeps_it(three_threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with compute_on_one_thread():
        assert torch.get_num_threads() == 3


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned.")
def test_freed_memory_is_kept_in_the_block_and_handed_back_after_it():
    inside, at_exit, later = json.loads(subprocess.check_output([sys.executable, "-c", HOLD_FREED_MEMORY]))
    assert inside > 150 and max(at_exit, later) < 50


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.cluster)])
def test_a_step_changes_the_threads_and_the_collector_only_if_no_worker_shares_the_process(
    run, three_threads, launcher
):
    def read_settings():
        return torch.get_num_threads(), gc.get_threshold()[0]

    def flow(job):
        samples = job.rollout(job.actor()).sample()
        before = read_settings()
        during = {read_settings() for _ in job.steps(samples)}
        assert during == {(1, 1_000_000) if launcher == "ray" else before}
        assert read_settings() == before != (1, 1_000_000)

    run.train(f"trainer.launcher={launcher}", "trainer.total_training_steps=2", dataflow=flow)
