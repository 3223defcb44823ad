"""The rollout's own pool loses workers and nodes, and the trainers go on in their processes."""

import json
import os
import signal
from dataclasses import replace

import pytest
import torch

from tests.support import lost_workers, oracle
from tests.support.lost_workers import CLUSTER_ENVIRONMENT, HEAD, ask, kill_before_sync, ray_node
from tests.support.saved_runs import FOUR_STEPS, assert_ends_as_unbroken, grpo_with, saved_steps
from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.errors import EngineLost

pytestmark = [pytest.mark.cluster, pytest.mark.exhaustive]

STEADY = ["actor.optim.eps=1e-3"]  # Or Adam would turn a gradient that is only rounding into a whole step.
APART = ["trainer.launcher=ray", "trainer.n_gpus_per_node=1", "rollout.n_gpus_per_node=2"]


def test_a_lost_worker_is_replaced_and_all_the_others_go_on(run, caplog):
    steps, trainers, engines = [], [], []

    def flow(job):
        actor = job.actor()
        stream = job.rollout(actor)
        [fleet] = [each.fleet for each in job._role_factory._fleets._placed]
        pool = fleet.workers.pool
        for batch in job.steps(stream.sample()):
            steps.append(job.step)
            trainers.append(ask(actor.workers.pool, "pid"))
            engines.append(ask(pool, "engine_id", fleet.workers))
            if job.step == 1:  # While it is idle.
                os.kill(engines[-1][0][0], signal.SIGKILL)
            elif job.step == 2:  # In the validation that follows this step.
                ask(pool, "arm", fleet.workers, 1, "generate", signal.SIGKILL)
            elif job.step == 3:
                ask(pool, "arm", fleet.workers, 1, "load_weights", signal.SIGSTOP)
            batch["advantages"] = group_normalized(batch)
            actor.update(batch, ClippedPolicy())

    validation = [f"data.val_files={run.directory / 'data.jsonl'}", "trainer.test_freq=2"]
    workers = [*APART, "trainer.n_gpus_per_node=2", "trainer.heartbeat_timeout=20"]
    run.train(*FOUR_STEPS, *STEADY, *workers, *validation, "trainer.val_before_train=false", dataflow=flow)
    assert steps == [1, 2, 3, 4] and trainers == trainers[:1] * 4
    kept = [[old == new for old, new in zip(*engines[step : step + 2], strict=True)] for step in range(3)]
    assert kept == [[False, True], [True, False], [True, False]]
    assert (run.metrics[4]["recovery/rollout_restarts"], run.metrics[4]["recovery/restarts"]) == (3, 0)
    assert "is gone" in caplog.text and "shown no life" in caplog.text
    assert any(name.startswith("val-core") for name in run.metrics[2])
    assert_ends_as_unbroken(run, *STEADY)


def test_losses_in_a_row_are_bounded_and_the_last_step_is_saved(run, monkeypatch):
    kill_before_sync(monkeypatch, lambda number: number > 2)
    settings = ["trainer.total_training_steps=4", "trainer.max_restarts=1", *APART, "rollout.n_gpus_per_node=1"]
    with pytest.raises(EngineLost, match=r"more losses in a row than trainer\.max_restarts=1"):
        run.train(*settings, dataflow=grpo_with({}))
    assert saved_steps(run) == [2]


def test_a_run_goes_on_without_a_node_takes_a_new_one_and_saves_when_none_is_left(isolated, run, tmp_path):
    flow = [
        f"algorithm.dataflow={lost_workers.__file__}:lose_nodes",
        f"+algorithm.dataflow_kwargs.directory={tmp_path}",
    ]
    settings = [*STEADY, *APART, "rollout.n_gpus_per_node=1", "rollout.nnodes=2", "trainer.total_training_steps=6"]
    with ray_node(0, tmp_path):
        result = run.process(*settings, *flow, env=os.environ | CLUSTER_ENVIRONMENT | {"RAY_ADDRESS": HEAD})
    assert result.returncode == 2 and "The rollout has no worker left" in result.stderr, result.stderr
    pids = json.loads((tmp_path / "pids.json").read_text())
    assert [step["trainers"] for step in pids] == [pids[0]["trainers"]] * 4
    assert [len(step["rollout"]) for step in pids] == [2, 1, 2, 2]
    assert all(pids[0]["rollout"][1] in step["rollout"] for step in pids)
    assert saved_steps(run) == [4] and run.metrics[3]["recovery/rollout_restarts"] == 1
    unbroken = replace(run, directory=tmp_path / "unbroken").train(*FOUR_STEPS, *STEADY, dataflow=grpo_with({}))
    weights = (oracle.load(side.role(4) / "huggingface").state_dict() for side in (run, unbroken))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
