import gzip
import json
import re

import pytest

from tests.support.runs import read_lines
from verl_like.cli import bench, commands


def trace(run, step):
    return json.loads(gzip.decompress((run.directory / "profile" / f"step_{step}.json.gz").read_bytes()))["traceEvents"]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=[pytest.mark.cluster, pytest.mark.exhaustive])])
def test_one_trace_has_the_driver_and_every_worker_on_one_clock(run, workers):
    ray = ["trainer.launcher=ray", f"trainer.n_gpus_per_node={workers}"] * (workers > 1)
    run.train("trainer.total_training_steps=3", "global_profiler.steps=[2]", "trainer.save_freq=-1", *ray)
    assert [file.name for file in (run.directory / "profile").iterdir()] == ["step_2.json.gz"]
    events = trace(run, 2)
    assert {event["pid"] for event in events} == {"driver", *(f"trainer rank {rank}" for rank in range(workers))}
    logs = [(run.directory / f"logs/trainer_{rank}.log").read_text() for rank in range(workers)] if ray else []
    assert all("Loading the actor" in log for log in logs) and len(set(logs)) == len(logs)
    driver = {event["name"]: event for event in events if event["pid"] == "driver"}
    assert driver["step"]["dur"] / 1e6 == pytest.approx(run.metrics[2]["timing_s/step"], abs=0.05)
    call = driver["actor.forward_backward"]
    backward = [event for event in events if event["name"] == "EmbeddingBackward0"]
    assert len({event["pid"] for event in backward}) == workers
    assert all(call["ts"] < event["ts"] < call["ts"] + call["dur"] for event in backward)


def test_bench_leaves_the_run_alone_and_its_phases_add_up(run, capsys):
    before = run.train().metrics
    commands.run_bench([each for each in run.overrides("actor.use_kl_loss=true") if "total_training_steps" not in each])
    printed = capsys.readouterr().out
    phases = {name: float(share) for name, share in re.findall(r"(?m)^(\w+) +[\d.]+ +([\d.]+)%$", printed)}
    assert "Means of 2 step(s)" in printed and {"gen", "ref", "update_actor", "update_weights"} < set(phases)
    assert phases.pop("step") == 100 == pytest.approx(sum(phases.values()), abs=1)
    assert all(label in printed for label in ("response tokens/s", "peak memory", "floor"))
    assert run.metrics == before and len(list((run.directory / "samples").iterdir())) == 1
    with pytest.raises(SystemExit, match="2"):
        commands.run_bench([*run.overrides(), "--steps", "1"])
    assert "2 or more" in capsys.readouterr().err


def test_the_floor_counts_each_product_and_each_prompt_once(run, monkeypatch, platform):
    monkeypatch.setattr(type(platform), "peak_flops", lambda *_: 1e6)
    run.train("actor.use_kl_loss=true")
    samples, weights = run.samples(1), 2 * (32 * 32 * 2 + 32 * 16 * 2 + 32 * 48 * 3) + 32 * 32
    tokens = sum(len(s["response_ids"]) for s in samples) + sum(map(len, {tuple(s["prompt_ids"]) for s in samples}))
    # One pass to sample, one for the reference, and three to train.
    assert run.metrics[1]["perf/floor_s"] == pytest.approx(5 * 2 * weights * tokens / 1e6, rel=0.02)
    assert "floor" in bench.format_timing_table(read_lines(run.directory / "metrics.jsonl"))
