"""Schedules of the learning rate and the sampling temperature."""

import math

from verl_like.config.sections.rollout import RolloutConfig
from verl_like.config.sections.training import OptimConfig


def compute_learning_rate(
    optim: OptimConfig, num_updates: int, total_steps: int, horizon: float | None = None
) -> float:
    """Compute the learning rate after `num_updates` updates: a linear warm-up, then a constant or a decay.

    `horizon` is the number of updates that the run will really have, if that is below the planned `total_steps`. As in
    verl, the warm-up of a cosine schedule starts from `min_lr_ratio`, not from 0.
    """
    horizon = total_steps if horizon is None else horizon
    warmup_steps = _count_warmup_steps(optim, total_steps, horizon)
    is_cosine = optim.lr_scheduler_type == "cosine"
    if num_updates < warmup_steps:
        return optim.lr * _lerp(optim.min_lr_ratio if is_cosine else 0.0, 1.0, num_updates / warmup_steps)
    if optim.lr_scheduler_type == "constant":
        return optim.lr
    progress = min((num_updates - warmup_steps) / max(horizon - warmup_steps, 1), 1.0)
    return optim.lr * _lerp(1.0, optim.min_lr_ratio, _cosine_ramp(progress) if is_cosine else progress)


def _count_warmup_steps(optim: OptimConfig, total_steps: int, horizon: float) -> float:
    """Return the length of the warm-up.

    A run that is cut short spends at most half of its updates on `lr_warmup_steps`, or else the share that was planned.
    """
    if (steps := optim.lr_warmup_steps or 0) > 0:
        return steps if horizon >= total_steps else min(steps, horizon * max(steps / total_steps, 0.5))
    share = optim.lr_warmup_steps_ratio * horizon
    # A float is an estimate, which changes with each step. Rounding it would make the rate go up and down.
    return int(share) if isinstance(horizon, int) else share


def compute_temperature(rollout: RolloutConfig, step: int, total_steps: float) -> float:
    """Compute the sampling temperature, which is `temperature` at step 1 and `final_temperature` at the last step."""
    if rollout.final_temperature is None or rollout.temperature_schedule == "constant":
        return rollout.temperature
    progress = min((step - 1) / max(total_steps - 1, 1), 1.0)
    if rollout.temperature_schedule == "cosine":
        progress = _cosine_ramp(progress)
    return _lerp(rollout.temperature, rollout.final_temperature, progress)


def _lerp(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine_ramp(progress: float) -> float:
    """Map a progress from 0 to 1 onto half a cosine wave, which also runs from 0 to 1."""
    return (1 - math.cos(math.pi * progress)) / 2
