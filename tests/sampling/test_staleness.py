"""Generation that runs ahead of training, against the checkpoints of the versions that its tokens name."""

import asyncio
import json
import random
from collections import Counter, defaultdict

import pytest
import torch

from tests.support import engines, formulas, oracle
from tests.support.matrices import only
from tests.support.runs import KEEP_GRADIENT, REWARDS
from tests.support.staleness import STAGGERED, ages, assert_drawn_by_their_versions, assert_each_prompt_once_an_epoch
from verl_like.algorithms import ClippedPolicy, PolicyGradient, group_normalized
from verl_like.sampling.episode_runner import EpisodeRunner
from verl_like.sampling.staleness import Selection

TWO_EPOCHS = ["trainer.total_training_steps=null", "trainer.total_epochs=2"]


@pytest.mark.parametrize("bound", only([0, 2], [0, 1, 2, 4]))
def test_it_runs_ahead_within_the_bound_and_not_past_the_end(run, monkeypatch, bound):
    begun, one = [], EpisodeRunner._run_episode
    monkeypatch.setattr(EpisodeRunner, "_run_episode", lambda *given: begun.append(given[1].number) or one(*given))
    run.train(*STAGGERED, "trainer.total_training_steps=6", f"rollout.max_staleness={bound}")
    assert_each_prompt_once_an_epoch(run, bound)
    assert Counter(begun) == dict.fromkeys(range(24), 4)
    assert bool(assert_drawn_by_their_versions(run)) == bool(bound) == any(ages(run, 5))
    assert 0 < run.metrics[2]["perf/idle/trainer"] < 1 and 0 < run.metrics[2]["perf/idle/rollout"] < 1


@pytest.mark.parametrize("is_filtered", only([True], [False, True]))
def test_a_slow_group_is_overtaken_and_then_awaited_and_a_resume_knows_which_were_used(run, monkeypatch, is_filtered):
    run_episode, begun, seen = EpisodeRunner._run_episode, [], []
    may_end = defaultdict(asyncio.Event)  # By each run's event loop.

    async def hold_the_first_draw(runner, draw, *more):
        begun.append(draw.number)
        sample = await run_episode(runner, draw, *more)
        if draw.number == 0:
            await may_end[asyncio.get_running_loop()].wait()
        elif draw.number == 7 + is_filtered:  # The last that step 3 starts, which so has three others to choose from.
            may_end[asyncio.get_running_loop()].set()
        return sample

    def all_but_one(group):
        seen.append(int(group["group"][0]))
        return len(seen) > 1

    def flow(job):
        actor = job.actor()
        stream = job.rollout(actor).sample()
        for batch in job.steps(stream.filter(all_but_one) if is_filtered else stream):
            batch["advantages"] = group_normalized(batch)
            actor.update(batch, ClippedPolicy())
            if job.step == 1:
                break

    def trained(*steps):
        return sorted(sample["group"] for step in steps for sample in run.samples(step)[::4])

    monkeypatch.setattr(EpisodeRunner, "_run_episode", hold_the_first_draw)
    settings = ["rollout.max_staleness=1", "trainer.total_training_steps=4", "data.train_batch_size=2"]
    run.train(*settings, dataflow=flow)
    saved = json.loads((run.directory / "global_step_1/job.json").read_text())["streams"]["actor"]
    assert (saved["position"], saved["used_ahead"]) == (0, sorted([*seen[:1], *trained(1)]))
    run.train(*settings, dataflow=flow)
    assert sorted([*seen[:1], *trained(1, 2, 3, 4)]) == list(range(8 + is_filtered))
    assert 0 in trained(3) and begun.count(0) == 2 * 4  # Once in each run.
    assert max(line["training/staleness/max"] for line in run.metrics.values()) == 1


@pytest.mark.parametrize("bound", [1, 2, 5])
def test_whatever_finishes_first_no_group_outlives_the_bound(bound):
    generator, batch_size, longest_wait = random.Random(0), 6, 0
    in_flight = []  # Each group's duration, and the step at which it began.
    for step in range(200):
        in_flight += [(generator.random(), step) for _ in range((bound + 1) * batch_size - len(in_flight))]
        in_flight.sort()
        selection = Selection([began + bound - step for _, began in in_flight], batch_size, batch_size)
        assert any(map(selection.offer, range(len(in_flight)))) and (step or selection.taken == list(range(batch_size)))
        longest_wait = max(longest_wait, *(step - began for _, began in in_flight))
        in_flight = [group for index, group in enumerate(in_flight) if index not in selection.taken]
    assert longest_wait == bound


@pytest.mark.cluster
@pytest.mark.parametrize("bound", [2, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (0, 1, 4))])
def test_a_kill_skips_no_prompt_and_repeats_none(run, tmp_path, bound):
    (tmp_path / "killer.py").write_text(
        "import os\ndef compute_score(solution_str):\n"
        f"    if os.path.exists('{run.role(2)}'): os.kill(os.getpid(), 9)\n    return len(solution_str)\n"
    )
    settings = [*STAGGERED, *TWO_EPOCHS, f"rollout.max_staleness={bound}"]
    assert run.process(*settings, f"custom_reward_function.path={tmp_path}/killer.py").returncode == -9
    assert_each_prompt_once_an_epoch(run.train(*settings), bound)
    assert_drawn_by_their_versions(run)


@pytest.mark.cluster
@pytest.mark.parametrize(
    "case",
    [engines.case(name, at, more=True) for name, at in (("hf", 2), ("vllm", 0), ("sglang", 1))],
)
def test_under_ray_on_a_pool_of_its_own_or_a_shared_one(run, model_path, case):
    (engine, apart), run.model = case, model_path("qwen3", **engines.WIDE)
    settings = [*engines.settings(engine), "trainer.launcher=ray", f"rollout.n_gpus_per_node={apart}"]
    run.train(*STAGGERED, *TWO_EPOCHS, *settings, "rollout.max_staleness=2", "data.max_response_length=60")
    assert_each_prompt_once_an_epoch(run, 2)
    assert assert_drawn_by_their_versions(run) and max(ages(run, 3)) > 0


@pytest.mark.parametrize(
    ("loss", "corrects"), [(ClippedPolicy(), True), (PolicyGradient(), True), (ClippedPolicy(), False)]
)
def test_any_dataflows_loss_weighs_stale_tokens(run, loss, corrects):
    def flow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            batch["advantages"] = group_normalized(batch)
            actor.update(batch, loss)

    settings = ["rollout.max_staleness=1", "trainer.total_training_steps=2", f"rollout.correct_staleness={corrects}"]
    run.train(*settings, *KEEP_GRADIENT, "trainer.save_freq=1", dataflow=flow)
    model, samples, terms = oracle.load(run.role(1) / "huggingface"), run.samples(2), []
    for sample, own in zip(samples, formulas.log_probs(model, samples), strict=True):
        weights = (own.detach() - torch.tensor(sample["rollout_log_probs"])).exp().clamp(max=2) if corrects else 1
        terms.append(-weights * torch.tensor(sample["advantages"]) * own)
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(2), expected), expected)
    assert run.metrics[2]["training/rollout_probs_diff_max"] > 0.05


@pytest.mark.parametrize("algorithm", ["ppo", "remax", "dapo", "prime", "spin", "sppo", "distill"])
def test_every_online_dataflow_runs_ahead(run, model_path, algorithm):
    settings = [f"algorithm={algorithm}", "rollout.max_staleness=2", "trainer.total_training_steps=3"]
    settings += [f"teacher.path={model_path(seed=1)}"] * (algorithm == "distill")
    settings += [f"custom_reward_function.path={REWARDS}", "custom_reward_function.name=coin", "trainer.save_freq=-1"]
    run.train(*settings, "actor.ppo_mini_batch_size=2", "trainer.final_model=false")
    groups = [sample["group"] for step in (1, 2, 3) for sample in run.samples(step)]
    assert len(set(groups)) == 12 and max(ages(run, 3)) <= 2
    assert run.metrics[2]["training/staleness/max"] == 1 and run.metrics[2]["actor/grad_norm"] > 0


def test_a_dataflow_that_updates_twice_in_a_step_keeps_the_bound(run):
    def flow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            batch["advantages"] = group_normalized(batch)
            for _ in range(2):
                actor.update(batch, ClippedPolicy())

    run.train("rollout.max_staleness=3", "trainer.total_training_steps=5", dataflow=flow)
    assert [line["training/staleness/max"] for line in run.metrics.values()] == [0, 2, 0, 2, 2]  # Step 3 began again.
