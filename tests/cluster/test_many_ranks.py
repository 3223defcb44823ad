"""The tree of relays, with real Ray calls to two actors that stand for 48 ranks."""

import asyncio
import gc
import time

import pytest
import torch

from benchmarks.many_ranks import many_ranks
from verl_like.batch import Batch
from verl_like.cluster import MicroBatchSpec, Pool, WorkerGroup, broadcast, split_by_tokens
from verl_like.cluster.relay import FAN_OUT, Caller
from verl_like.compat.ray import RAY
from verl_like.platforms import get_platform

pytestmark = pytest.mark.cluster


class Doubler:
    def __init__(self, platform):
        pass

    @broadcast
    def echo(self, value):
        return value

    @split_by_tokens
    def double(self, micro_batches):
        return [
            {"tokens": 2 * batch["response_ids"], "lengths": 2 * batch.lengths, "prompts": batch["prompt_ids"]}
            for batch in micro_batches
        ]


@pytest.fixture(scope="module")
def group():
    with asyncio.Runner() as runner, many_ranks(48), Pool(get_platform("cpu"), runner.get_loop(), 48) as pool:
        yield WorkerGroup(pool, "doubler", Doubler)


@pytest.fixture
def calls(monkeypatch):
    """The ranks that the driver itself calls."""
    called, call_branch = [], Caller._call_branch

    def record(self, request, branch, *others):
        called.append(branch.route[0][0].rank)
        return call_branch(self, request, branch, *others)

    monkeypatch.setattr(Caller, "_call_branch", record)
    return called


def double(group, dp_size, model_parallel):
    """Check a call in this layout, whose last ranks output, and return the bytes that it sent."""
    batch = Batch.from_token_ids([[row // 2] * 9 for row in range(100)], [range(row, 9 * row) for row in range(100)])
    size = dp_size * model_parallel
    spec = MicroBatchSpec(2000, dp_assignments=tuple((rank % dp_size, rank >= size - dp_size) for rank in range(size)))
    before = group.pool.bytes_sent
    columns = group.double(batch, spec)
    assert torch.equal(columns["tokens"], 2 * batch["response_ids"])
    assert torch.equal(columns["lengths"], 2 * batch.lengths) and columns["prompts"] == batch["prompt_ids"]
    assert group.pool.bytes_sent - before > 9 * batch.token_count  # An id and a mask's byte.
    return group.pool.bytes_sent - before


@pytest.mark.parametrize(("dp_size", "model_parallel"), [(1, 2), (2, 3 * FAN_OUT), (FAN_OUT + 2, 3)])
def test_the_drivers_bytes_do_not_depend_on_the_model_parallel_size(group, calls, dp_size, model_parallel):
    alone = double(group, dp_size, 1)
    calls.clear()
    assert double(group, dp_size, model_parallel) == alone
    assert len(calls) <= max(2, min(dp_size, FAN_OUT))


def test_a_broadcast_costs_the_driver_two_calls(group, calls):
    assert group.echo("value") == ["value"] * 48 and sorted(calls) == [0, 24]


def test_the_shares_are_freed_after_the_call(group):
    def list_objects():
        return set(RAY.import_module("ray._private.worker").global_worker.core_worker.get_all_reference_counts())

    double(group, 4, 2)  # The first call in a layout stores its routes.
    gc.collect()
    before = list_objects()
    gc.disable()
    try:
        double(group, 4, 2)
        deadline = time.monotonic() + 30  # Ray's own threads release a call's arguments.
        while list_objects() - before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not list_objects() - before
    finally:
        gc.enable()
