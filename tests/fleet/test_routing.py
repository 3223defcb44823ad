"""Requests go to the replica that has their prefix."""

import asyncio
from types import SimpleNamespace

from verl_like.fleet import ReplicaFleet, routing
from verl_like.fleet.routing import StickyRouter
from verl_like.rollout.requests import Generation, SamplingParams

EOS = 2


def test_a_served_conversation_stays_on_its_replica_in_whatever_order_its_turns_come():
    served = {}

    def replica(index):
        async def generate(prompt_ids, params):
            served.setdefault(prompt_ids[0], []).append(index)
            await asyncio.sleep(0)
            return Generation([7, EOS], [0.0, 0.0], "stop", 0)  # So that conversations differ only at their start.

        return SimpleNamespace(generate=generate)

    fleet = SimpleNamespace(_router=StickyRouter(3), _replicas=list(map(replica, range(3))))

    async def take_turn(conversation):
        turn = await ReplicaFleet.route_one(fleet, conversation)(conversation, SamplingParams(2))
        conversation += [*turn.token_ids, 8, 9]

    async def converse():
        conversations = [[first, 5] for first in (10, 11, 12)]
        await asyncio.gather(*map(take_turn, conversations))
        for index in (2, 1, 1, 0, 2, 0):  # One at a time, so load alone would choose the first replica.
            await take_turn(conversations[index])

    asyncio.run(converse())
    assert served == {10: [0, 0, 0], 11: [1, 1, 1], 12: [2, 2, 2]}


def test_a_shared_start_alone_does_not_draw_prompts_to_one_replica():
    router = StickyRouter(2)
    router.record_turn(router.route([1, 1, 1]), [1, 1, 1], [5, EOS])
    routes = [router.route([1, 1, 1, last, EOS, 9]) for last in (6, 7)]
    assert [route.replica for route in routes] == [0, 1]
    assert router.route([1, 1, 1, 7, EOS, 9]) is routes[1]


def test_only_recent_turns_are_remembered(monkeypatch):
    monkeypatch.setattr(routing, "_MAX_REMEMBERED_TURNS", 2)
    router, prompts = StickyRouter(2), [[10], [11, 11], [12, 12], [13, 13]]
    for prompt in prompts:
        router.record_turn(routing.StickyRoute(1), prompt, [EOS])
    assert [router.route([*prompt, EOS, 9]).replica for prompt in prompts] == [0, 0, 1, 1]
