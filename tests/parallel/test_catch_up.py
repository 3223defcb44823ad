"""The calls with which ranks that left a pass early catch up. test_parallelism.py makes them on real workers."""

import asyncio
from collections import Counter

import pytest
import torch

from verl_like.cluster.stopped_pass import stop_pass
from verl_like.errors import OutOfMemory, WorkerLost
from verl_like.parallel.catch_up import Call, Channel, RankHistory, TensorShape, plan_catch_up


def rows(count):
    return TensorShape((count, 8), torch.float32, "cpu")


def history(rank, *begun, pass_number=1):
    """Each call is the ranks of a group, and perhaps a method other than an all-reduce with its arguments."""
    counts, calls = Counter(), []
    for ranks, *call in begun:
        channel, (method, *arguments) = Channel(str(ranks), ranks), call or ("allreduce",)
        calls.append(Call(channel, counts[channel], method, tuple(arguments), ranks.index(rank)))
        counts[channel] += 1
    return RankHistory(pass_number, counts, calls)


def groups(plans):
    return [[call.channel.ranks for call in plan] for plan in plans]


def test_a_rank_first_makes_the_call_that_a_chain_of_others_waits_behind():
    # As on a device, whose host runs ahead: rank 0 reaches its call with 2 only after 1 has, which waits for 2.
    plans = plan_catch_up([history(0, [(0, 1)], [(0, 2)]), history(1, [(1, 2)], [(0, 1)]), history(2)])
    assert groups(plans) == [[], [], [(1, 2), (0, 2)]]


def test_a_rank_first_frees_the_peer_that_its_other_call_needs():
    plans = plan_catch_up([history(0, [(0, 1, 2)]), history(1, [(1, 2)]), history(2)])
    assert groups(plans) == [[], [(0, 1, 2)], [(1, 2), (0, 1, 2)]]


def test_the_log_of_a_rank_that_has_not_begun_the_pass_does_not_count():
    plans = plan_catch_up([history(0, [(0, 1)], pass_number=2), history(1, [(0, 1)], [(0, 1)])])
    assert groups(plans) == [[], [(0, 1)]]


def test_an_all_to_all_has_the_rows_that_each_peer_expects():
    call = (0, 1, 2), "all_to_all_single", rows(6), rows(15), [1, 2, 3], [4, 5, 6], None
    _, [second], [third] = plan_catch_up([history(0, call), history(1), history(2)])
    assert second.arguments[:4] == (rows(5), rows(2), [5, 0, 0], [2, 0, 0])
    assert third.arguments[:4] == (rows(6), rows(3), [6, 0, 0], [3, 0, 0])


@pytest.mark.parametrize(
    ("ahead", "reason"),
    [(history(0, [(0, 1), "scatter"]), "waits in scatter"), (RankHistory(1, {Channel("", (0, 1)): 1}), "its log")],
)
def test_calls_that_cannot_be_reconstructed_take_a_restart_with_the_smaller_budget(ahead, reason):
    class Ranks:
        async def broadcast(self, *_, **__):
            return [ahead, history(1)]

    with pytest.raises(WorkerLost, match=f"(?s)the cause.*{reason}") as failure:
        asyncio.run(stop_pass(Ranks(), OutOfMemory("the cause"), timeout=1))
    assert isinstance(failure.value, OutOfMemory)
