"""Multi-tenant LoRA: several runs on one base model."""

from dataclasses import replace
from itertools import count

import psutil
import pytest
import safetensors.torch
import torch
import yaml

from tests.support.faults import refusal
from tests.support.lost_workers import kill_before_sync
from tests.support.runs import WORDS, Run, row, write_lines
from verl_like.cli.commands import run_host
from verl_like.compat.torch import local_shard
from verl_like.errors import WorkerLost
from verl_like.training.fsdp import FSDPEngine

pytest.importorskip("peft")

RUNS = {
    "first": {"model.lora_rank": 4, "trainer.total_training_steps": 3, "actor.use_kl_loss": True},
    "second": {
        **{"algorithm": "rloo", "model.lora_rank": 2, "model.lora_alpha": 6, "model.target_modules": "q_proj"},
        **{"actor.optim.lr": 3e-2, "actor.optim.lr_scheduler_type": "cosine", "trainer.total_training_steps": 4},
        **{"custom_reward_function.name": "coin", "trainer.seed": 5},
    },
}


@pytest.fixture
def add_tenant(run, tmp_path):
    """A function that writes a tenant's run.yaml, and returns its run."""

    def admit(name, settings):
        (directory := tmp_path / "runs" / name).mkdir(parents=True, exist_ok=True)
        (directory / "run.yaml").write_text(yaml.safe_dump(settings))
        return replace(run, directory=directory)

    return admit


def host(run, *more):
    directory = run.directory.with_name("runs")
    run_host(run.overrides(f"host.directory={directory}", "host.stay=false", "trainer.rollout_data_dir=null", *more))


def load_adapter(run):
    return safetensors.torch.load_file(run.directory / "final_model/lora_adapter/adapter_model.safetensors")


@pytest.mark.cluster
def test_after_a_lost_worker_every_tenant_goes_on_from_its_checkpoint(run, add_tenant, monkeypatch):
    calls, step = count(), FSDPEngine.step

    def lose_the_fourth(engine, lr):
        if next(calls) == 3:
            raise WorkerLost("The worker is gone.")
        return step(engine, lr)

    monkeypatch.setattr(FSDPEngine, "step", lose_the_fourth)
    settings = {"model.lora_rank": 2, "trainer.total_training_steps": 3, "trainer.save_freq": 1}
    tenants = [add_tenant(name, settings) for name in ("first", "second")]
    host(run)
    for tenant in tenants:
        assert list(tenant.metrics) == [1, 2, 3] and tenant.metrics[3]["recovery/restarts"] == 1
    torch.testing.assert_close(*map(load_adapter, tenants), atol=0, rtol=0)


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_a_lost_rollout_worker_restarts_no_tenant(run, add_tenant, monkeypatch):
    kill_before_sync(monkeypatch, lambda number: number == 3)
    settings = {"model.lora_rank": 2, "trainer.total_training_steps": 3}
    tenants = [add_tenant(name, settings) for name in ("first", "second")]
    host(run, "trainer.launcher=ray", "trainer.n_gpus_per_node=1", "rollout.n_gpus_per_node=1")
    assert sum(tenant.metrics[3]["recovery/rollout_restarts"] for tenant in tenants) == 1
    assert not any(tenant.metrics[3]["recovery/restarts"] for tenant in tenants)
    torch.testing.assert_close(*map(load_adapter, tenants), atol=0, rtol=0)


def write_reward_function(tmp_path, name, body):
    (tmp_path / f"{name}.py").write_text(f"import os, pathlib\ndef compute_score(solution_str):\n    {body}\n")
    return {
        "model.lora_rank": 2,
        "trainer.total_training_steps": 9,
        "custom_reward_function.path": f"{tmp_path}/{name}.py",
    }


@pytest.mark.parametrize(
    "where",
    [
        [],
        pytest.param(
            ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"], marks=[pytest.mark.cluster, pytest.mark.exhaustive]
        ),
    ],
)
def test_two_runs_end_as_they_would_alone_while_a_third_is_evicted(run, add_tenant, tmp_path, where):
    own = {"data.train_files": str(write_lines(tmp_path / "own.jsonl", [row(word[::-1]) for word in WORDS]))}
    settings = {**RUNS, "second": RUNS["second"] | own}
    together = {name: add_tenant(name, each) for name, each in settings.items()}
    failing = add_tenant(
        "failing",
        write_reward_function(
            tmp_path, "fails", f"return 1 / (not os.path.exists('{tmp_path}/runs/first/config.yaml'))"
        ),
    )
    host(run, *where)
    for name, each in settings.items():
        alone = Run(tmp_path / name, run.model, run.device).train(*(f"{key}={value}" for key, value in each.items()))
        expected = load_adapter(alone)
        torch.testing.assert_close(load_adapter(together[name]), expected, atol=1e-4, rtol=0)
        assert all(value.abs().max() > 1e-2 for value in expected.values())
        assert list(together[name].metrics) == list(alone.metrics)
    assert "ZeroDivisionError" in (failing.directory / "evicted.txt").read_text()
    assert [path.parent.name for path in tmp_path.glob("runs/*/evicted.txt")] == ["failing"]


@pytest.mark.cluster
def test_runs_join_and_leave_while_others_go_on_and_hold_one_base(run, add_tenant, tmp_path, monkeypatch):
    early, steps, bases, step = (
        add_tenant("early", RUNS["first"] | {"trainer.total_training_steps": 9}),
        [],
        [],
        FSDPEngine.step,
    )

    def stepping(self, lr):
        steps.append(self._adapter.rank)
        if len(steps) == 1:
            add_tenant("late", RUNS["second"] | {"rollout.max_staleness": 1})
        if len(steps) == 4:
            (early.directory / "run.yaml").unlink()
        bases.append({local_shard(p).data_ptr() for p in self._model.parameters() if not p.requires_grad})
        return step(self, lr)

    monkeypatch.setattr(FSDPEngine, "step", stepping)
    host(run)
    assert steps == [4, 4, 2, 4, 2, 2, 2] and all(each == bases[0] for each in bases)
    assert early.role(3).is_dir() and not (early.directory / "final_model").exists()
    add_tenant("early", RUNS["first"] | {"trainer.total_training_steps": 4})
    host(run)
    assert steps[7:] == [4] and list(early.metrics) == [1, 2, 3, 4]


def test_a_run_that_cannot_work_is_evicted_with_the_reason(run, add_tenant, tmp_path):
    reasons = {
        "3 steps in a row gave no gradient": write_reward_function(tmp_path, "flat", "return 1"),
        "model.dtype is the host's": {"model.lora_rank": 2, "model.dtype": "bfloat16"},
        "Set model.lora_rank": {"rollout.n": 2},
        "Unknown key modle": {"modle": 1},
        "take text of up to 522 tokens": {"model.lora_rank": 2, "data.max_response_length": 600},
    }
    runs = {reason: add_tenant(str(number), each) for number, (reason, each) in enumerate(reasons.items())}
    host(run, "host.max_useless_steps=3")
    for reason, each in runs.items():
        assert reason in (each.directory / "evicted.txt").read_text()
    assert runs["3 steps in a row gave no gradient"].role(3).is_dir()


@pytest.mark.cluster
def test_a_second_host_a_bad_file_and_a_renamed_folder_cost_no_step(run, add_tenant, tmp_path, monkeypatch, capsys):
    live, steps, step = (
        add_tenant("live", {"model.lora_rank": 2, "trainer.total_training_steps": 5}),
        [],
        FSDPEngine.step,
    )
    (add_tenant("deep", {}).directory / "run.yaml").write_text("a: " + "[" * 200 + "]" * 200)

    def stepping(self, lr):
        steps.append(lr)
        if len(steps) == 2:
            assert "Another host is using" in refusal(lambda _: host(run), [], capsys)
        if len(steps) == 3:
            live.directory.rename(tmp_path / "runs/renamed")
        return step(self, lr)

    monkeypatch.setattr(FSDPEngine, "step", stepping)
    host(run)
    assert len(steps) == 5 and list(replace(live, directory=tmp_path / "runs/renamed").metrics) == [1, 2, 3, 4, 5]
    assert [path.parent.name for path in tmp_path.glob("runs/*/evicted.txt")] == ["deep"]


@pytest.mark.cluster
def test_runs_that_come_and_go_leave_no_descriptor_or_thread(run, add_tenant, monkeypatch):
    held, step = [], FSDPEngine.step

    def stepping(self, lr):
        held.append((psutil.Process().num_fds(), psutil.Process().num_threads()))
        if len(held) < 5:
            add_tenant(str(len(held)), {"model.lora_rank": 2})
        return step(self, lr)

    monkeypatch.setattr(FSDPEngine, "step", stepping)
    add_tenant("0", {"model.lora_rank": 2})
    host(run)
    assert len(held) == 5 and held[4][0] <= held[1][0] and held[4][1] <= held[1][1] + 1, held
