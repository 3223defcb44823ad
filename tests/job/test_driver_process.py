import gc

import pytest
import torch

from verl_like.job.driver_process import compute_on_one_thread, defer_garbage_collection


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
