"""Faults at random moments, and the same command again: the run ends as an unbroken one does, bit for bit."""

import random
import subprocess
import time
from dataclasses import replace

import psutil
import pytest

from tests.support.runs import read_lines
from tests.support.saved_runs import saved_steps
from tests.support.stopping import last_end, service, terminate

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
    # At a higher rate the model learns that the empty answer wins, and then no group passes DAPO's filter.
    settings += ["trainer.max_actor_ckpt_to_keep=1", "actor.optim.lr=1e-4", "actor.optim.lr_scheduler_type=cosine"]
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


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_so_does_its_best_model(run):
    rng, settings = random.Random(0), ["trainer.total_training_steps=120", "trainer.save_freq=3", "trainer.test_freq=1"]
    settings += [f"data.val_files={run.directory / 'data.jsonl'}", "custom_reward_function.name=share_of_letters"]
    settings += ["trainer.max_actor_ckpt_to_keep=1", "actor.optim.lr=1e-3"]
    for kill in range(8):
        kill_at_a_random_moment(run, settings, rng, in_a_save=kill % 3 == 0)
    run.train(*settings)
    unbroken = replace(run, directory=run.directory / "unbroken").train(*settings)
    for name in ("best_model/best.json", "best_model/model.safetensors"):
        assert (run.directory / name).read_bytes() == (unbroken.directory / name).read_bytes()
    assert not list(run.directory.glob(".best_model*"))


def last_step(run):
    """The run may be writing its line."""
    return (
        (run.directory / "metrics.jsonl").read_text().count("\n") if (run.directory / "metrics.jsonl").exists() else 0
    )


def strike_at_a_random_moment(run, settings, rng, fault, outage):
    """Once it has made a step. Returns what it printed, and its status."""
    began, options = last_step(run), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    def wait_until(condition):
        while not condition():
            assert driver.poll() is None, driver.stdout.read()
            time.sleep(0.002)

    with subprocess.Popen(run.command(*settings), start_new_session=True, **options) as driver:
        try:
            wait_until(lambda: last_step(run) > began)
            time.sleep(rng.uniform(0, 0.5))
            if fault == "reward":
                outage.touch()
            elif fault == "disk":  # No file of any of its processes can grow, for three steps.
                family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
                # The limit's SIGXFSZ would kill these, and a full disk sends no signal.
                family = [each for each in family if each.name() not in ("raylet", "gcs_server")]
                limits = family[0].rlimit(psutil.RLIMIT_FSIZE)
                for process in family:
                    process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
                assert any("the disk at" in line for line in driver.stdout)
                assert all(any(line.startswith("step ") for line in driver.stdout) for _ in range(3))
                for process in family:
                    process.rlimit(psutil.RLIMIT_FSIZE, limits)
                assert any("is now written" in line for line in driver.stdout)
                driver.terminate()
            else:
                terminate(driver, fault)
            return driver.communicate(timeout=50)[0], driver.returncode
        finally:
            driver.kill()
            outage.unlink(missing_ok=True)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("algorithm", "faults", "launcher"),
    [
        ("ppo", ["disk", "reward"], "local"),
        *(
            pytest.param(name, ["group", "every process", "disk", "reward"] * 2, "local", marks=pytest.mark.exhaustive)
            for name in ("grpo", "ppo")
        ),
        pytest.param("grpo", ["group", "every process", "disk", "reward"], "ray", marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_run_that_meets_fault_after_fault_loses_no_step(run, tmp_path, algorithm, faults, launcher):
    steps, rng, outage = 20 * len(faults) + 10, random.Random(algorithm + launcher), tmp_path / "outage"
    settings = [
        *ALGORITHMS[algorithm],
        *service(outage),
        f"trainer.total_training_steps={steps}",
        "trainer.save_freq=7",
    ]
    # With no share of failures allowed, a batch that an outage begins in is not trained on in part.
    settings += ["trainer.max_actor_ckpt_to_keep=1", "actor.optim.lr=1e-3", "reward.max_failure_share=0"]
    settings += ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"] * (launcher == "ray")
    for fault in rng.sample(faults, len(faults)):
        output, status = strike_at_a_random_moment(run, settings, rng, fault, outage)
        assert status == (2 if fault == "reward" else 143) and "Traceback" not in output, output
        assert last_end(run)[:3] == ("failed" if fault == "reward" else "stopped", last_step(run), last_step(run))
    run.train(*settings)
    unbroken = replace(run, directory=run.directory / "unbroken").train(*settings)

    ends = [(side.directory / "final_model/model.safetensors").read_bytes() for side in (run, unbroken)]
    assert ends[0] == ends[1] and saved_steps(run) == [steps] and not list(run.directory.glob("previous_*"))
    assert [line["step"] for line in read_lines(run.directory / "metrics.jsonl")] == list(range(1, steps + 1))
    assert all(run.samples(step) == unbroken.samples(step) for step in range(1, steps + 1))
