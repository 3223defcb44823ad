"""`verl-like plan`: estimates the device and host memory of each phase of a run, without loading a weight."""

from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.roles import HeadType, Role
from verl_like.config.schema import max_rollout_length
from verl_like.config.sections.data import is_supervised
from verl_like.config.sections.training import TrainedRoleConfig
from verl_like.job.placement import pool_shape, world_size
from verl_like.models.loading import ModelSource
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
from verl_like.preflight.rollout_footprint import RolloutFootprint, estimate_rollout_footprint, rollout_pool_name
from verl_like.preflight.workload import Workload, find_workload
from verl_like.roles.specs import engine_spec, model_source, role_settings, role_source
from verl_like.rollout.engine import REMOTE
from verl_like.training.checkpoint_writer import MAX_STATE_FILE_BYTES
from verl_like.training.engine import TrainEngineSpec
from verl_like.training.footprint import ModelSize, estimate_footprint, scale_activations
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
class Plan:
    """A run's estimated memory, and whether it fits. Sizes are in bytes."""

    device_memory: int
    host_memory: int | None  # A node's, if it is known.
    parameters: int  # The policy's parameter count.
    roles: dict[str, MemoryPlan]  # The token budget and activation recomputation that each role would choose.
    phases: list[Phase]
    sync_bytes: int  # What one weight sync sends to each replica.
    replicas: int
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
    roles = {role.name: _estimate_role(config, role, device) for role in workload.roles}
    policy_size = load_policy_size(config, workload)
    has_local_engine = workload.policy is not None and config.rollout.name != REMOTE
    engine = estimate_rollout_footprint(config, policy_size, device) if has_local_engine else RolloutFootprint()

    timeline = _Timeline(config, device, list(roles.values()), engine)
    timeline.add_loading()
    if has_local_engine:
        timeline.add_generation()
    memory_plans = {name: timeline.add_compute(role) for name, role in roles.items()}
    if workload.policy:
        timeline.add_weight_sync(roles[workload.policy.name])
    staging_bytes = timeline.add_saves()

    host_memory = resolve_host_memory(config, device.platform)
    return Plan(
        device_memory=device.memory,
        host_memory=host_memory,
        parameters=policy_size.total,
        roles=memory_plans,
        phases=timeline.phases,
        sync_bytes=policy_size.total * device.itemsize,
        replicas=engine.replicas,
        checkpoint_staging_bytes=staging_bytes,
        shortage=_find_shortage(timeline.phases, device.memory, host_memory) or engine.shortage,
    )


def apply_workload(config: Config, workload: Workload, longest_prompt: int | None = None) -> Config:
    """Copy the config, with the group size that the dataflow samples, and the data's longest prompt if it is known."""
    data = replace(config.data, max_prompt_length=longest_prompt or config.data.max_prompt_length)
    return replace(config, data=data, rollout=replace(config.rollout, n=workload.group_size))


# Both are cached, since the search for a layout makes hundreds of plans.
_needs_dequantizing = cache(needs_dequantizing)


@cache
def load_model_size(source: ModelSource, head: HeadType) -> ModelSize:
    """Count a model's parameters by building it on the meta device."""
    return ModelSize.from_model(source.build_skeleton(head))


def load_policy_size(config: Config, workload: Workload) -> ModelSize:
    """Count the parameters of the model that generates, or of `model.path` if none does."""
    return load_model_size(role_source(config, workload.policy) if workload.policy else model_source(config), "lm")


def _estimate_role(config: Config, role: Role, device: TargetDevice) -> _RoleEstimate:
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
        self, config: Config, device: TargetDevice, roles: list[_RoleEstimate], engine: RolloutFootprint
    ) -> None:
        self.phases: list[Phase] = []
        self._device = device
        self._roles = roles
        self._engine = engine
        self._residents = {
            role.name: _Resident(pool=role.pool, idle=role.footprint.idle, host=role.footprint.offloaded)
            for role in roles
        }
        engine_pool = rollout_pool_name(config)
        engine_sleeps = config.rollout.free_cache_engine and engine_pool == "trainer"
        self._residents["rollout"] = _Resident(
            pool=engine_pool, idle=engine.asleep if engine_sleeps else engine.awake, host=engine.host
        )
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
        """Add the phase in which the engine holds its weights and its KV cache."""
        self._add("generation", {"rollout": self._engine.awake})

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
        activations = micro_batch_tokens * self._activation_bytes_per_token(role, memory_plan.gradient_checkpointing)
        peak = max(footprint.forward_backward + activations, footprint.optimizer_step)
        self._add(f"{role.name} {'update' if spec.optim else 'forward'}", {role.name: peak})
        return memory_plan

    def add_weight_sync(self, policy: _RoleEstimate) -> None:
        """Add the weight sync, for which the engine wakes all its weights while the trainer still has the device."""
        engine_bytes = max(self._engine.weight_sync, self._residents["rollout"].idle)
        self._add("wake and weight sync", {policy.name: policy.footprint.weight_gather, "rollout": engine_bytes})

    def add_saves(self) -> float:
        """Add each trained role's synchronous save. Return the host bytes that an asynchronous one would stage."""
        staged_by_pool = dict.fromkeys(self._workers_per_node, 0.0)
        for role in self._roles:
            if not role.spec.optim:
                continue
            workers = self._workers_per_node[role.pool]
            state = role.footprint.checkpoint
            export = (FLOAT32_BYTES if role.spec.adapter else self._device.itemsize) * role.size.total
            # Every worker holds one file of its state at a time, and one worker also holds a file of the export.
            file_buffers = workers * min(state, MAX_STATE_FILE_BYTES) + min(export, MAX_EXPORT_FILE_BYTES)
            self._add(f"{role.name} save", {role.name: role.footprint.weight_gather}, transient_host_bytes=file_buffers)
            staged_by_pool[role.pool] += workers * state + export
        return max(staged_by_pool.values())

    def _activation_bytes_per_token(self, role: _RoleEstimate, recompute: bool) -> float:
        if saved := role.footprint.activations:
            return saved.with_recompute if recompute else saved.without_recompute
        # A frozen model saves nothing for backward, so it holds one layer's activations at a time.
        in_float32 = estimate_activations(role.size.config, role.spec.parallel)
        return scale_activations(in_float32, self._device.itemsize).without_recompute / len(role.size.layers)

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
