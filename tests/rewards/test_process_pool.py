"""Calls travel to the reward processes in batches, and each still has its own arguments, outcome and time limit."""

import asyncio
from contextlib import closing

from tests.rewards.test_rewards import ROW
from tests.support.runs import REWARDS
from verl_like.config.sections.rewards import CustomRewardConfig
from verl_like.rewards.function_set import FunctionSet
from verl_like.rewards.pool import RewardPool
from verl_like.rpc.children import ChildProcess
from verl_like.tracking.recoveries import Recoveries


def score(monkeypatch, name, texts, *, row=ROW, processes=1, timeout=60, recoveries=None):
    """Return the scores, and the size of each batch that was sent."""
    sizes, call = [], ChildProcess.call

    def count(self, method, *arguments):
        if method == "score":
            sizes.append(len(arguments[0]))
        return call(self, method, *arguments)

    async def score_all():
        config = CustomRewardConfig(str(REWARDS), name)
        [function] = FunctionSet.from_config(config).functions
        with closing(RewardPool(config, processes, timeout, recoveries)) as pool:
            calls = (pool.score(function, function.build_arguments(row, text)) for text in texts)
            return [score for [score] in await asyncio.gather(*calls)]

    monkeypatch.setattr(ChildProcess, "call", count)
    return asyncio.run(score_all()), sizes


def test_a_quick_function_takes_few_round_trips_and_each_call_has_its_own_arguments(monkeypatch):
    scores, sizes = score(monkeypatch, "takes_from_its_truth", [""] * 500, row=ROW._replace(ground_truth=[1, 2]))
    assert [each.value for each in scores] == [2] * 500 and len(sizes) < 50


def test_only_the_call_that_hangs_or_crashes_in_a_batch_fails(monkeypatch):
    texts, recoveries = ["fine"] * 100, Recoveries()
    texts[20], texts[60] = "die", "hang"
    scores, sizes = score(monkeypatch, "on_command", texts, timeout=1, recoveries=recoveries)
    failures = {index: each.failure for index, each in enumerate(scores) if each.value != 1}
    assert failures == {20: "the reward process died", 60: "on_command gave no result within reward.timeout=1 s"}
    assert max(sizes) > 8 and len(recoveries.take_unreported()) == 2


def test_a_slow_function_gets_one_call_at_a_time_in_every_process(monkeypatch):
    scores, sizes = score(monkeypatch, "slow_and_says_where", [""] * 6, processes=2)
    assert sizes == [1] * 6 and len({each.info["pid"] for each in scores}) == 2
