"""When a rollout worker returns the results of its requests."""

import asyncio

import pytest

from verl_like.errors import UserError
from verl_like.fleet import requests_in_flight
from verl_like.fleet.requests_in_flight import RequestsInFlight
from verl_like.rollout.requests import Generation


def replies(monkeypatch, groups, ends, *, max_num_seqs=100, hold_share=0.0):
    """End the requests in this order, and return the numbers in each reply. One that is negative is refused."""
    monkeypatch.setattr(requests_in_flight, "_HOLD_SHARE", hold_share)
    monkeypatch.setattr(requests_in_flight, "_MAX_HOLD_SECONDS", 3600)

    async def run():
        requests, results, found = RequestsInFlight(max_num_seqs), [asyncio.Future() for _ in groups], []

        async def generate(result):
            return await result

        async def collect():
            while True:
                found.append(sorted(await requests.collect()))

        for number, group in enumerate(groups):
            requests.start(number, generate(results[number]), group)
        collecting = asyncio.create_task(collect())
        for number in ends:
            if number < 0:
                results[-number].set_exception(UserError("refused"))
            else:
                results[number].set_result(Generation([1], [0.0], "stop", 0))
            for _ in range(8):
                await asyncio.sleep(0)
        collecting.cancel()
        return found

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("groups", "ends", "options", "expected"),
    [
        ("aabb", [0, 2, 1, 3], {}, [[0, 1, 2], [3]]),
        ("aabb", [0, 1, 2, 3], {"hold_share": 1e9}, [[0, 1, 2, 3]]),
        ("aabb", [0, -2], {"hold_share": 1e9}, [[0, 2]]),
        ("aaaa", [0, 1, 2, 3], {"max_num_seqs": 3}, [[0, 1], [2, 3]]),
        ([None] * 3, [2, 0, 1], {"hold_share": 1e9}, [[2], [0], [1]]),
        ([None] * 4, [0, 1, 2], {"hold_share": 1e9, "max_num_seqs": 2}, [[0, 1], [2]]),
    ],
    ids=["whole-groups", "idle-engine", "refusal", "room-for-more", "next-turns", "next-turns-behind-a-queue"],
)
def test_results_are_held_only_while_nothing_waits_for_them(monkeypatch, groups, ends, options, expected):
    assert replies(monkeypatch, groups, ends, **options) == expected
