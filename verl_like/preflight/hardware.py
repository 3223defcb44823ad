"""The hardware that a plan is made for: this machine's, or what the `plan.*` keys describe."""

from dataclasses import dataclass

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError
from verl_like.job.placement import pool_shape
from verl_like.platforms import Platform, get_platform, host_memory

GIB = 2**30
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2
# The host memory of a process that has loaded torch and an accelerator's libraries. An allowance, not a measurement.
PROCESS_HOST_BYTES = 4 * GIB


@dataclass(frozen=True, kw_only=True)
class TargetDevice:
    """The device that each rank of the planned run would have."""

    platform: Platform
    memory: int  # In bytes.
    itemsize: int  # The bytes per element of the compute dtype.


def resolve_target_device(config: Config) -> TargetDevice:
    """Describe the device to plan for. With `plan.device_memory_gb`, this machine need not have one."""
    platform = get_platform(config.trainer.device)
    stated_gib = config.plan.device_memory_gb
    if stated_gib and config.trainer.device == AUTO and platform.is_cpu:
        platform = get_platform("cuda")  # A laptop that plans for a cluster.
    has_device = platform.device_count() > 0

    if stated_gib:
        memory = int(stated_gib * GIB)
    elif not has_device:
        raise ConfigError(f"This machine has no {platform.name} device. Give its size: plan.device_memory_gb=80.")
    elif platform.is_cpu:  # A node's workers share its memory.
        _, workers_per_node = pool_shape(config, "trainer", platform)
        memory = platform.memory() // workers_per_node
    else:
        memory = platform.memory()

    if has_device:
        itemsize = platform.compute_dtype(config.model.dtype).itemsize
    else:
        itemsize = FLOAT32_BYTES if config.model.dtype == "float32" else BFLOAT16_BYTES
    return TargetDevice(platform=platform, memory=memory, itemsize=itemsize)


def resolve_host_memory(config: Config, platform: Platform) -> int | None:
    """Return a node's host memory in bytes, or None if the plan is for another machine and does not state it."""
    if stated_gib := config.plan.host_memory_gb:
        return int(stated_gib * GIB)
    is_this_machine = platform.device_count() and not config.plan.device_memory_gb
    return host_memory.total() if is_this_machine else None
