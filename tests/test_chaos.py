"""kill -9 at random moments, and the same command again: the run ends as an unbroken one does, bit for bit."""

import random
import subprocess
import time
from dataclasses import replace

import pytest

from tests.runs import read_lines

pytestmark = pytest.mark.cluster

ALGORITHMS = {
    "grpo": ["actor.use_kl_loss=true", "actor.ppo_mini_batch_size=2"],
    "ppo": [
        "algorithm=ppo",
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.type=adaptive",
        "critic.optim.lr=1e-3",
    ],
    "dapo": ["algorithm=dapo", "custom_reward_function.name=coin", "rollout.n=2"],
}


def kill_at_a_random_moment(run, settings, rng, in_a_save):
    """Once it has begun to train. Returns whether it left half a checkpoint."""
    began = run.directory / "config.yaml"
    began.unlink(missing_ok=True)
    with subprocess.Popen(run.command(*settings), stdout=subprocess.DEVNULL) as driver:
        try:
            while not began.exists() or (in_a_save and not any(run.directory.glob("global_step_*.partial"))):
                assert driver.poll() is None
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.01 if in_a_save else 1.0))
            assert driver.poll() is None, "it ended before it could be killed"
        finally:
            driver.kill()
    return any(run.directory.glob("global_step_*.partial"))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("algorithm", "kills", "launcher"),
    [
        pytest.param("ppo", 2, "local", marks=pytest.mark.exhaustive),
        ("dapo", 2, "local"),
        *(pytest.param(name, 20, "local", marks=pytest.mark.exhaustive) for name in ALGORITHMS),
        pytest.param("dapo", 4, "ray", marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(run, algorithm, kills, launcher):
    steps, rng = 12 * (kills // 2) + 20, random.Random(algorithm)
    settings = [*ALGORITHMS[algorithm], f"trainer.total_training_steps={steps}", "trainer.save_freq=2"]
    settings += ["trainer.max_actor_ckpt_to_keep=1", "actor.optim.lr=1e-3", "actor.optim.lr_scheduler_type=cosine"]
    settings += ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"] * (launcher == "ray")
    half_saved = [kill_at_a_random_moment(run, settings, rng, in_a_save=kill % 3 == 0) for kill in range(kills)]
    run.train(*settings)
    unbroken = replace(run, directory=run.directory / "unbroken").train(*settings)

    assert any(half_saved) and [path.name for path in run.directory.glob("global_step_*")] == [f"global_step_{steps}"]
    for role in ("actor", "critic")[: 1 + (algorithm == "ppo")]:
        ends = [(side.role(steps, role) / "huggingface/model.safetensors").read_bytes() for side in (run, unbroken)]
        assert ends[0] == ends[1]
    assert [line["step"] for line in read_lines(run.directory / "metrics.jsonl")] == list(range(1, steps + 1))
    assert all(run.samples(step) == unbroken.samples(step) for step in range(1, steps + 1))
    if algorithm == "dapo":
        assert sum(line["training/groups_rejected"] > 0 for line in run.metrics.values()) > steps / 2
