"""`verl-like plan`: estimates the device and host memory of each phase of a run, without loading a weight."""

from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.roles import Role
from verl_like.config.schema import max_rollout_length
from verl_like.config.sections.data import is_supervised
from verl_like.config.sections.training import TrainedRoleConfig
from verl_like.job.placement import pool_shape, world_size
from verl_like.models.weights.files import needs_dequantizing
from verl_like.models.weights.writer import MAX_EXPORT_FILE_BYTES
from verl_like.preflight.hardware import (
    FLOAT32_BYTES,
    GIB,
    PROCESS_HOST_BYTES,
    TargetDevice,
    resolve_host_memory,
    resolve_target_device,
)
from verl_like.preflight.rollout_footprint import FleetEstimate, estimate_fleets, load_model_size
from verl_like.preflight.workload import Workload, find_workload
from verl_like.roles.specs import engine_spec, holds_same_base, model_source, role_settings, role_source, weights_owner
from verl_like.training.dcp_writer import MAX_STATE_FILE_BYTES
from verl_like.training.engine import TrainEngineSpec
from verl_like.training.footprint import ModelSize, estimate_footprint
from verl_like.training.memory import (
    USABLE_MEMORY_FRACTION,
    MemoryFootprint,
    MemoryPlan,
    estimate_activations,
    plan_memory,
)


@dataclass(frozen=True, kw_only=True)
class Phase:
    """The peak memory of one pool in one phase of a step, such as generation or the actor's update."""

    pool: str
    name: str
    memory: dict[str, float]  # Bytes on the fullest device, by role.
    host: float  # Bytes of host memory on the fullest node.

    @property
    def total(self) -> float:
        """The bytes of all roles on the fullest device."""
        return sum(self.memory.values())


@dataclass(frozen=True, kw_only=True)
class FleetPlan:
    """One set of rollout engines that the run starts."""

    policies: list[str]  # They take turns on it.
    replicas: int
    sync_bytes: int  # What one weight sync sends to each replica.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run's estimated memory, and whether it fits. Sizes are in bytes."""

    device_memory: int
    host_memory: int | None  # A node's, if it is known.
    parameters: int  # The first policy's parameter count.
    roles: dict[str, MemoryPlan]  # The token budget and activation recomputation that each role would choose.
    phases: list[Phase]
    fleets: list[FleetPlan]
    checkpoint_staging_bytes: float  # The host memory in which the fullest node stages an asynchronous save.
    shortage: str | None  # Why the run does not fit, if it does not.


@dataclass(frozen=True, kw_only=True)
class _RoleEstimate:
    """One model role of the run, with its estimated memory."""

    name: str
    pool: str
    spec: TrainEngineSpec
    size: ModelSize
    footprint: MemoryFootprint
    token_budget: int | None  # `ppo_max_token_len_per_gpu`, or None if that is auto.
    mini_batch_tokens: int  # Over all ranks, if every sequence is as long as it may be.


@dataclass(frozen=True, kw_only=True)
class _Resident:
    """What a role or the rollout engine keeps for the whole run, on each rank of its pool."""

    pool: str
    idle: float  # On the device, while another role computes.
    host: float


def make_plan(config: Config, longest_prompt: int | None = None, workload: Workload | None = None) -> Plan:
    """Estimate the memory of each phase of a step. `workload` is by default that of the config's dataflow."""
    workload = workload or find_workload(config)
    config = apply_workload(config, workload, longest_prompt)
    device = resolve_target_device(config)
    roles: dict[str, _RoleEstimate] = {}
    for role in workload.roles:
        colocated = [other.spec for other in roles.values() if other.pool == role.pool]
        roles[role.name] = _estimate_role(config, role, device, colocated)
    fleets = estimate_fleets(config, workload.policies, device)

    timeline = _Timeline(config, device, list(roles.values()), fleets)
    timeline.add_loading()
    timeline.add_generation()
    memory_plans = {name: timeline.add_compute(role) for name, role in roles.items()}
    for policy in workload.policies:
        phase = f"{policy.name} weight sync" if len(workload.policies) > 1 else "wake and weight sync"
        timeline.add_weight_sync(phase, policy, roles[weights_owner(config, policy).name])
    staging_bytes = timeline.add_saves()

    host_memory = resolve_host_memory(config, device.platform)
    engine_shortage = next((fleet.footprint.shortage for fleet in fleets if fleet.footprint.shortage), None)
    return Plan(
        device_memory=device.memory,
        host_memory=host_memory,
        parameters=load_policy_size(config, workload).total,
        roles=memory_plans,
        phases=timeline.phases,
        fleets=[
            FleetPlan(
                policies=[policy.name for policy in fleet.policies],
                replicas=fleet.footprint.replicas,
                sync_bytes=fleet.size.total * device.itemsize,
            )
            for fleet in fleets
        ],
        checkpoint_staging_bytes=staging_bytes,
        shortage=_find_shortage(timeline.phases, device.memory, host_memory) or engine_shortage,
    )


def apply_workload(config: Config, workload: Workload, longest_prompt: int | None = None) -> Config:
    """Copy the config, with the group size that the dataflow samples, and the data's longest prompt if it is known."""
    data = replace(config.data, max_prompt_length=longest_prompt or config.data.max_prompt_length)
    return replace(config, data=data, rollout=replace(config.rollout, n=workload.group_size))


# Cached, since the search for a layout makes hundreds of plans.
_needs_dequantizing = cache(needs_dequantizing)


def load_policy_size(config: Config, workload: Workload) -> ModelSize:
    """Count the parameters of the first model that generates, or of `model.path` if none does."""
    source = role_source(config, workload.policies[0]) if workload.policies else model_source(config)
    return load_model_size(source, "lm")


def _estimate_role(config: Config, role: Role, device: TargetDevice, colocated: list[TrainEngineSpec]) -> _RoleEstimate:
    """Estimate one role's memory. Raise ConfigError if its parallel dims do not fit its pool or its model."""
    data = config.data
    if is_supervised(data):
        longest_sequence = data.max_length
        tokens_per_group = data.max_length * (2 if data.kind == "pairs" else 1)
    else:
        longest_sequence = max_rollout_length(config, data.max_prompt_length)
        # Sequence packing stores a group's prompt once.
        tokens_per_group = data.max_prompt_length + config.rollout.n * data.max_response_length

    settings = role_settings(config, role)
    groups_per_mini_batch = data.train_batch_size
    if isinstance(settings, TrainedRoleConfig):
        groups_per_mini_batch = min(groups_per_mini_batch, settings.ppo_mini_batch_size)
    token_budget = settings.ppo_max_token_len_per_gpu

    source = role_source(config, role)
    num_ranks = world_size(config, role.pool, device.platform)
    spec = engine_spec(config, role, source, world_size=num_ranks, longest_sequence=longest_sequence)
    spec = replace(spec, shares_base=holds_same_base(spec, colocated))
    size = load_model_size(source, role.head)
    spec.parallel.check(size.config)
    activations = estimate_activations(size.config, spec.parallel) if spec.optim else None
    return _RoleEstimate(
        name=role.name,
        pool=role.pool,
        spec=spec,
        size=size,
        footprint=estimate_footprint(spec, size, activations, itemsize=device.itemsize, device_memory=device.memory),
        token_budget=None if token_budget == AUTO else int(token_budget),
        mini_batch_tokens=groups_per_mini_batch * tokens_per_group,
    )


class _Timeline:
    """Builds the list of a run's phases. In each, one or two roles are active and those colocated with them idle."""

    def __init__(
        self, config: Config, device: TargetDevice, roles: list[_RoleEstimate], fleets: list[FleetEstimate]
    ) -> None:
        self.phases: list[Phase] = []
        self._device = device
        self._roles = roles
        self._residents = {
            role.name: _Resident(pool=role.pool, idle=role.footprint.idle, host=role.footprint.offloaded)
            for role in roles
        }
        self._fleets: dict[str, FleetEstimate] = {}
        for fleet in fleets:
            name = f"{fleet.policies[0].name}'s rollout" if "rollout" in self._residents else "rollout"
            engine, self._fleets[name] = fleet.footprint, fleet
            idle = engine.asleep if fleet.sleeps else engine.awake
            self._residents[name] = _Resident(pool=fleet.pool, idle=idle, host=engine.host)
        self._workers_per_node = {
            resident.pool: pool_shape(config, resident.pool, device.platform)[1]
            for resident in self._residents.values()
        }

    def add_loading(self) -> None:
        """Add a phase for each quantized model, which every worker dequantizes whole to float32 on its host."""
        for role in self._roles:
            if _needs_dequantizing(role.spec.source):
                dequantized = self._workers_per_node[role.pool] * FLOAT32_BYTES * role.size.total
                self._add(f"{role.name} load", {role.name: role.footprint.active}, transient_host_bytes=dequantized)

    def add_generation(self) -> None:
        """Add the phases in which an engine holds its weights and its KV cache."""
        for name, fleet in self._fleets.items():
            phase = f"{fleet.policies[0].name} generation" if len(self._fleets) > 1 else "generation"
            self._add(phase, {name: fleet.footprint.awake})

    def add_compute(self, role: _RoleEstimate) -> MemoryPlan:
        """Add a role's update, or its forward pass if it is frozen. Return the micro-batching that it would choose."""
        spec, footprint = role.spec, role.footprint
        colocated_bytes = sum(
            other.idle for name, other in self._residents.items() if name != role.name and other.pool == role.pool
        )
        memory_plan = plan_memory(
            footprint,
            others=colocated_bytes,
            longest=spec.max_seq_len_per_rank,
            platform=self._device.platform,
            budget=role.token_budget,
            recompute=spec.parallel.resolve_recompute(spec.gradient_checkpointing),
        )
        tokens_per_rank = role.mini_batch_tokens / spec.parallel.dp / spec.parallel.cp
        micro_batch_tokens = max(min(memory_plan.token_budget, tokens_per_rank), spec.max_seq_len_per_rank)
        saved = footprint.activations
        per_token = saved.per_token(memory_plan.recomputed_share) if saved else footprint.forward_activations
        peak = max(footprint.forward_backward + micro_batch_tokens * per_token, footprint.optimizer_step)
        self._add(f"{role.name} {'update' if spec.optim else 'forward'}", {role.name: peak})
        return memory_plan

    def add_weight_sync(self, phase: str, policy: Role, trainer: _RoleEstimate) -> None:
        """Add a weight sync, for which the engine wakes all its weights while the trainer still has the device."""
        active = {trainer.name: trainer.footprint.weight_gather}
        for name, fleet in self._fleets.items():
            if policy in fleet.policies:
                active[name] = max(fleet.footprint.weight_sync, self._residents[name].idle)
        self._add(phase, active)

    def add_saves(self) -> float:
        """Add each trained role's synchronous save. Return the host bytes that an asynchronous one would stage."""
        staged_by_pool = dict.fromkeys(self._workers_per_node, 0.0)
        for role in self._roles:
            if not role.spec.optim:
                continue
            workers = self._workers_per_node[role.pool]
            state = role.footprint.checkpoint
            itemsize = FLOAT32_BYTES if role.spec.adapter else self._device.itemsize
            export = itemsize * role.size.total / role.spec.parallel.world_size
            # Every worker holds one file of its state at a time, and one of its share of the export.
            file_buffers = workers * (min(state, MAX_STATE_FILE_BYTES) + min(export, MAX_EXPORT_FILE_BYTES))
            self._add(f"{role.name} save", {role.name: role.footprint.weight_gather}, transient_host_bytes=file_buffers)
            is_in_state = role.spec.parallel.backend == "fsdp" and not role.spec.adapter
            staged_by_pool[role.pool] += workers * (state if is_in_state else state + export)
        return max(staged_by_pool.values())

    def _add(self, name: str, active: dict[str, float], transient_host_bytes: float = 0) -> None:
        """Add a phase on each pool that has an active role.

        `active` has those roles' device bytes. `transient_host_bytes` is what a node needs in this phase alone.
        """
        platform = self._device.platform
        for pool in dict.fromkeys(self._residents[role].pool for role in active):
            colocated = {role: resident for role, resident in self._residents.items() if resident.pool == pool}
            memory = {role: active.get(role, resident.idle) for role, resident in colocated.items()}
            if platform.process_overhead_bytes:
                memory["process"] = platform.process_overhead_bytes
            # On a CPU, device memory is host memory.
            host_per_worker = sum(memory.values()) if platform.is_cpu else PROCESS_HOST_BYTES
            host_per_worker += sum(resident.host for resident in colocated.values())
            host = self._workers_per_node[pool] * host_per_worker + transient_host_bytes
            self.phases.append(Phase(pool=pool, name=name, memory=memory, host=host))


def _find_shortage(phases: list[Phase], device_memory: int, host_memory: int | None) -> str | None:
    """Name the phase that overfills a device, or else a host. Return None if every phase fits."""
    fullest = max(phases, key=attrgetter("total"))
    if fullest.total > USABLE_MEMORY_FRACTION * device_memory:
        return f"the {fullest.name} needs {fullest.total / GIB:.1f} GiB of a device"
    fullest = max(phases, key=attrgetter("host"))
    if host_memory and fullest.host > host_memory:
        return f"the {fullest.name} needs {fullest.host / GIB:.1f} GiB of a node's host memory"
    return None
