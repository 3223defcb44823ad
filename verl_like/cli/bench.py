"""A few steps of a config, and a table of where their time goes."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from verl_like.api import train
from verl_like.config import Config
from verl_like.errors import ConfigError

_STEPS = 3
_TIMING = "timing_s/"
_NOT_PHASES = ("step", "testing", "save_checkpoint")


def bench(config: Config, steps: int | None) -> str:
    return table(timed_steps(config, steps))


def timed_steps(config: Config, steps: int | None) -> list[dict[str, Any]]:
    """The metrics of each step but the first. It leaves nothing behind, and never touches the run directory."""
    if steps == 1:
        raise ConfigError("The first step is warm-up. Set trainer.total_training_steps to 2 or more.")
    trainer = config.trainer
    trainer.total_training_steps, trainer.save_freq, trainer.test_freq = steps or _STEPS, -1, -1
    trainer.val_before_train = trainer.val_only = trainer.final_model = config.eval.after_training = False
    trainer.logger, trainer.monitor.port = ["console"], None
    trainer.resume_mode, trainer.resume_from_path = "disable", None
    trainer.rollout_data_dir = trainer.profile_steps = None
    with tempfile.TemporaryDirectory() as trainer.default_local_dir:
        train(config)
        lines = Path(trainer.default_local_dir, "metrics.jsonl").read_text().splitlines()
    if len(lines) < 2:
        raise ConfigError("The data ended after one step, which is warm-up. Raise trainer.total_epochs.")
    return list(map(json.loads, lines[1:]))


def table(steps: list[dict[str, Any]]) -> str:
    names = dict.fromkeys(name for step in steps for name in step if name.startswith((_TIMING, "perf/")))
    means = {name: statistics.fmean(step.get(name) or 0 for step in steps) for name in names}
    whole = means[f"{_TIMING}step"]
    phases = {name.removeprefix(_TIMING): mean for name, mean in means.items() if name.startswith(_TIMING)}
    phases = {name: phases[name] for name in sorted(phases, key=lambda name: -phases[name]) if name not in _NOT_PHASES}
    phases |= {"other": max(whole - sum(phases.values()), 0), "step": whole}
    lines = [f"Means of {len(steps)} step(s), after one of warm-up:", "", f"{'phase':20}{'seconds':>10}{'share':>8}"]
    lines += [f"{name:20}{seconds:10.3f}{seconds / whole:8.1%}" for name, seconds in phases.items()]

    figures = {"tokens/s": f"{means['perf/total_num_tokens'] / whole:.1f}"}
    if responses := means.get("perf/response_tokens"):
        figures["response tokens/s"] = f"{responses / whole:.1f}"
    figures |= {f"MFU of the {name.rpartition('/')[2]}": f"{means[name]:.1%}" for name in means if "/mfu/" in name}
    if peak := max(step.get("perf/max_memory_allocated_gb", 0) for step in steps):
        figures["peak memory"] = f"{peak:.2f} GiB on the fullest worker"
    floor = means.get("perf/floor_s")
    figures["floor"] = (
        f"{floor:.3f} s for the products with the weights at the peak rate: {floor / whole:.1%} of the step"
        if floor
        else "unknown, as this device's peak rate is"
    )
    return "\n".join([*lines, "", *(f"{name:20}{figure}" for name, figure in figures.items())])
