"""`verl-like bench`: trains a few steps of a config, tabulates where their time goes, and projects the run."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from verl_like.api import train
from verl_like.cli.projection import RunSize, format_projection
from verl_like.config import Config
from verl_like.config.files.run_config import METRICS_FILE
from verl_like.errors import ConfigError
from verl_like.tracking.metrics import read_step_records

_DEFAULT_STEPS = 3
_TIMING_PREFIX = "timing_s/"
_NON_PHASE_TIMERS = ("step", "testing")


def bench(config: Config, steps: int | None) -> str:
    """Train for `steps` steps, or a few by default. Return the timing table, and a projection of the whole run."""
    size = RunSize.from_config(config)  # First, since timing changes the config's number of steps.
    timed = run_timed_steps(config, steps)
    step_seconds = statistics.fmean(step[f"{_TIMING_PREFIX}step"] for step in timed)
    return f"{format_timing_table(timed)}\n\n{format_projection(size, step_seconds)}"


def run_timed_steps(config: Config, steps: int | None) -> list[dict[str, Any]]:
    """Train in a temporary directory, and return the metrics of each step after the warm-up step.

    It changes `config`, to turn off validation, checkpoints and loggers. The real run directory is never touched.
    """
    if steps is not None and steps < 2:
        raise ConfigError("The first step is warm-up. Set --steps to 2 or more.")
    trainer = config.trainer
    trainer.total_training_steps = steps or _DEFAULT_STEPS
    trainer.save_freq = trainer.test_freq = -1
    trainer.val_before_train = trainer.val_only = trainer.final_model = config.eval.after_training = False
    trainer.time_limit = trainer.early_stopping_patience = trainer.target_score = None
    trainer.logger = ["console"]
    trainer.resume_mode = "disable"
    trainer.resume_from_path = trainer.rollout_data_dir = trainer.profile_steps = trainer.monitor.port = None
    with tempfile.TemporaryDirectory() as directory:
        trainer.default_local_dir = directory
        train(config)
        lines = list(read_step_records(Path(directory, METRICS_FILE)))
    if len(lines) < 2:
        raise ConfigError("The data ended after one step, which is warm-up. Raise trainer.total_epochs.")
    return lines[1:]


def format_timing_table(steps: list[dict[str, Any]]) -> str:
    """Format the steps' mean time in each phase, and their throughput, MFU, peak memory and roofline time."""
    names = dict.fromkeys(name for step in steps for name in step if name.startswith((_TIMING_PREFIX, "perf/")))
    means = {name: statistics.fmean(step.get(name) or 0 for step in steps) for name in names}
    step_time = means[f"{_TIMING_PREFIX}step"]
    timers = {name.removeprefix(_TIMING_PREFIX): means[name] for name in means if name.startswith(_TIMING_PREFIX)}
    slowest_first = sorted(timers, key=lambda name: -timers[name])
    phases = {name: timers[name] for name in slowest_first if name not in _NON_PHASE_TIMERS}
    phases |= {"other": max(step_time - sum(phases.values()), 0), "step": step_time}
    lines = [f"Means of {len(steps)} step(s), after a warm-up step:", "", f"{'phase':20}{'seconds':>10}{'share':>8}"]
    lines += [f"{name:20}{seconds:10.3f}{seconds / step_time:8.1%}" for name, seconds in phases.items()]

    figures = {"tokens/s": f"{means['perf/total_num_tokens'] / step_time:.1f}"}
    if response_tokens := means.get("perf/response_tokens"):
        figures["response tokens/s"] = f"{response_tokens / step_time:.1f}"
    figures |= {f"{name.rpartition('/')[2]} MFU": f"{means[name]:.1%}" for name in means if "/mfu/" in name}
    if peak_memory := max(step.get("perf/max_memory_allocated_gb", 0) for step in steps):
        figures["peak memory"] = f"{peak_memory:.2f} GiB, the maximum over ranks"
    roofline_time = means.get("perf/floor_s")
    figures["roofline floor"] = (
        f"{roofline_time:.3f} s for the weight GEMMs at peak FLOP/s: {roofline_time / step_time:.1%} of the step"
        if roofline_time
        else "unknown, because this device's peak FLOP/s is not known"
    )
    return "\n".join([*lines, "", *(f"{name:20}{figure}" for name, figure in figures.items())])
