"""The projection of `verl-like bench`, and `verl-like --version`."""

import re
import sys
import tomllib

import pytest

from tests.support.runs import ROOT
from verl_like import load_config
from verl_like.cli import commands
from verl_like.cli.projection import RunSize, format_projection


def test_bench_times_a_few_steps_and_projects_all_of_them(run, capsys):
    commands.run_bench([*run.overrides("trainer.total_training_steps=100000"), "--steps", "2"])
    printed = capsys.readouterr().out
    assert "Means of 1 step(s)" in printed and "for 100000 steps" in printed and "leaves out start-up" in printed
    step = float(re.search(r"(?m)^step +([\d.]+) +100", printed)[1])
    device_hours = float(re.search(r"device-hours +([\d.]+) on 1 ", printed)[1])
    assert device_hours == pytest.approx(step * 100_000 / 3600, abs=0.07)


def test_the_size_of_a_run_counts_its_epochs_and_every_pool_in_use(run):
    def measure(*settings):
        size = RunSize.from_config(load_config(run.overrides("trainer.launcher=ray", *settings)))
        return size.steps, size.devices

    cluster = ["trainer.nnodes=2", "trainer.n_gpus_per_node=4", "critic.n_gpus_per_node=2", "trainer.total_epochs=5"]
    # Twelve rows in batches of four. GRPO has no critic, so that pool never starts.
    assert measure(*cluster, "trainer.total_training_steps=null") == (15, {"trainer": 8})
    more = ["algorithm=ppo", "rollout.nnodes=3", "rollout.n_gpus_per_node=1", "trainer.total_training_steps=99"]
    assert measure(*cluster, *more) == (15, {"trainer": 8, "critic": 2, "rollout": 3})
    size = RunSize(steps=1000, devices={"trainer": 8, "rollout": 4}, is_cpu=False, remarks=[])
    assert format_projection(size, 90).split("\n") == [
        "projected time      25.0 h for 1000 steps",
        "device-hours        300.0 on 12 device(s): trainer 8, rollout 4",
    ]


def test_the_version_is_the_packages(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["verl-like", "--version"])
    commands.command()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"verl-like {version}\n"
