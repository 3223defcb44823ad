"""Values that move with the step: the learning rate and the sampling temperature."""

import math

from verl_like.config.schema import OptimConfig, RolloutConfig


def learning_rate(optim: OptimConfig, done: int, total: int) -> float:
    """For the update that follows `done` others. As in verl, warm-up starts from the schedule's floor."""
    warmup = optim.lr_warmup_steps
    if warmup is None or warmup <= 0:
        warmup = int(optim.lr_warmup_steps_ratio * total)
    cosine = optim.lr_scheduler_type == "cosine"
    floor = optim.min_lr_ratio if cosine else 0.0
    if done < warmup:
        return optim.lr * _between(floor, 1.0, done / warmup)
    return optim.lr * _between(1.0, floor, _eased((done - warmup) / max(total - warmup, 1)) if cosine else 0.0)


def temperature(rollout: RolloutConfig, step: int, total: int) -> float:
    """For step 1 to `total`: the first is at `temperature` and the last at `final_temperature`."""
    if rollout.final_temperature is None or rollout.temperature_schedule == "constant":
        return rollout.temperature
    progress = min((step - 1) / max(total - 1, 1), 1.0)
    eased = _eased(progress) if rollout.temperature_schedule == "cosine" else progress
    return _between(rollout.temperature, rollout.final_temperature, eased)


def _between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _eased(progress: float) -> float:
    return (1 - math.cos(math.pi * min(progress, 1.0))) / 2
