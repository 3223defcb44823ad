"""Generation that runs ahead of training, against the checkpoints of the versions that its tokens name."""

from collections import Counter

import pytest
import torch

from tests.support import engines, formulas, oracle
from tests.support.matrices import only
from tests.support.runs import KEEP_GRADIENT, REWARDS
from tests.support.staleness import STAGGERED, ages, assert_drawn_by_their_versions, assert_each_prompt_once_an_epoch
from verl_like.algorithms import ClippedPolicy, PolicyGradient, group_normalized
from verl_like.sampling.episode_runner import EpisodeRunner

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
    [engines.case(name, at, more=True) for name, at in (("hf", 1), ("vllm", 0), ("sglang", 1))],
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
    assert groups == sorted(groups) and len(set(groups)) == 12 and max(ages(run, 3)) <= 2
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
