"""Projects a whole run's time and device-hours from the time of one step."""

import math
from dataclasses import dataclass
from typing import Self

from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.config import Config
from verl_like.config.sections.trainer import parse_time_limit
from verl_like.job.placement import rollout_pool, world_size
from verl_like.platforms import get_platform
from verl_like.preflight.workload import find_workload
from verl_like.rollout.engine import REMOTE
from verl_like.sampling.inputs import read_inputs

_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, kw_only=True)
class RunSize:
    """How many steps a config trains for, and on how many devices."""

    steps: int
    devices: dict[str, int]  # By pool.
    is_cpu: bool
    remarks: list[str]  # What a projection of this config leaves out or assumes.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Read the data, and find the pools that the dataflow's roles and engines run on."""
        config = ModelResolver.for_preflight(config).config
        inputs, platform = read_inputs(config), get_platform(config.trainer.device)
        workload = find_workload(config, inputs)
        pools = [role.pool for role in workload.roles]
        if config.rollout.name != REMOTE:
            pools += [rollout_pool(config, policy.pool) for policy in workload.policies]
        steps = inputs.total_steps
        if (epochs := config.trainer.total_epochs) and inputs.order.epoch_size:  # The data may end first.
            steps = min(steps, math.ceil(inputs.order.epoch_size / config.data.train_batch_size) * epochs)
        return cls(
            steps=steps,
            devices={pool: world_size(config, pool, platform) for pool in pools},
            is_cpu=platform.is_cpu,
            remarks=_list_remarks(config, generates=bool(workload.policies)),
        )


def _list_remarks(config: Config, generates: bool) -> list[str]:
    trainer = config.trainer
    services = {
        "the remote servers": config.rollout.name == REMOTE,
        "the judge": config.reward.judge.rubric,
        "the teacher's endpoint": config.teacher.endpoint.url,
    }
    remarks = [
        "It leaves out start-up, validation, checkpoints, restarts and the final export, and counts from step 1."
    ]
    if used := [name for name, is_used in services.items() if is_used]:
        remarks.append(f"The devices of {' and '.join(used)} are not counted.")
    if generates:
        remarks.append(
            "It assumes that responses keep their length. Training often changes that, and with it the time."
        )
    if config.algorithm.filter_groups.enable:
        remarks.append("It assumes that the share of filtered groups stays the same. The data may also end sooner.")
    if trainer.early_stopping_patience or trainer.target_score is not None:
        remarks.append("Early stopping may end the run sooner.")
    if limit := parse_time_limit(trainer.time_limit):
        remarks.append(f"trainer.time_limit ends each command after {_format_duration(limit)}.")
    return remarks


def format_projection(size: RunSize, step_seconds: float) -> str:
    """Format the run's time and device-hours, if every step takes `step_seconds`."""
    seconds, count = size.steps * step_seconds, sum(size.devices.values())
    pools = ", ".join(f"{pool} {number}" for pool, number in size.devices.items())
    unit = "CPU worker(s)" if size.is_cpu else "device(s)"
    device_hours = count * seconds / _SECONDS_PER_HOUR
    amount = f"{device_hours:,.1f}" if device_hours >= 10 else f"{device_hours:.3g}"
    figures = {
        "projected time": f"{_format_duration(seconds)} for {size.steps} steps",
        "device-hours": f"{amount} on {count} {unit}: {pools}",
    }
    return "\n".join([*(f"{name:20}{figure}" for name, figure in figures.items()), *size.remarks])


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    hours = seconds / _SECONDS_PER_HOUR
    if hours < 2:
        return f"{seconds / 60:.1f} min"
    return f"{hours:.1f} h" if hours < 48 else f"{hours:,.0f} h ({hours / 24:.1f} days)"
