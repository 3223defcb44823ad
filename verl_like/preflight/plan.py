"""What a run would need of each device and host, without loading a weight."""

from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.roles import HeadType
from verl_like.config.schema import TrainedConfig, has_lora, is_supervised, max_rollout_length
from verl_like.errors import ConfigError
from verl_like.job.placement import pool_shape, world_size
from verl_like.models.loading import ModelSource, kv_cache_numel_per_token
from verl_like.models.weights.files import needs_dequantizing
from verl_like.models.weights.writer import MAX_EXPORT_FILE_BYTES
from verl_like.platforms import Platform, get_platform, host_memory
from verl_like.preflight.workload import Workload, find_workload
from verl_like.roles.specs import engine_spec, model_source, role_settings, role_source
from verl_like.rollout.selection import check_tensor_parallel
from verl_like.training.checkpoint_writer import MAX_STATE_FILE_BYTES
from verl_like.training.engine import EngineSpec
from verl_like.training.footprint import ModelSize, estimate_footprint, scale_activations
from verl_like.training.memory import (
    USABLE_MEMORY_FRACTION,
    MemoryFootprint,
    MemoryPlan,
    estimate_activations,
    plan_memory,
)

# The host memory of a process that has loaded torch and an accelerator's libraries. An allowance, not a measurement.
_PROCESS_HOST_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Phase:
    pool: str
    name: str
    memory: dict[str, float]  # Bytes on the fullest device, by role.
    host: float  # Bytes of host memory on the fullest node.

    @property
    def total(self) -> float:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Plan:
    device_memory: int
    host_memory: int | None  # Of a node, if it is known.
    parameters: int
    roles: dict[str, MemoryPlan]
    phases: list[Phase]
    sync_bytes: int  # That each replica takes.
    replicas: int
    checkpoint_copy: float  # On the fullest node, if a save is to overlap with training.
    shortage: str | None  # Why it does not fit, if it does not.


@dataclass(frozen=True)
class _Role:
    pool: str
    spec: EngineSpec
    shape: ModelSize
    footprint: MemoryFootprint
    budget: int | None  # The user's.
    mini_batch_tokens: int


@cache
def shape_of(source: ModelSource, head: HeadType) -> ModelSize:
    return ModelSize.from_model(source.build_skeleton(head))


_needs_dequantizing = cache(needs_dequantizing)  # A search for a layout makes hundreds of plans.


def target(config: Config) -> tuple[Platform, int, int]:
    """The platform, the bytes of a device, and those of a number."""
    platform, stated = get_platform(config.trainer.device), config.plan.device_memory_gb
    if stated and config.trainer.device == AUTO and platform.is_cpu:
        platform = get_platform("cuda")  # A laptop that plans for a cluster.
    if not platform.device_count():
        if not stated:
            raise ConfigError(f"This machine has no {platform.name} device. Give its size: plan.device_memory_gb=80.")
        return platform, int(stated * 2**30), 4 if config.model.dtype == "float32" else 2
    sharing = pool_shape(config, "trainer", platform)[1] if platform.is_cpu else 1
    memory = int(stated * 2**30) if stated else platform.memory() // sharing
    return platform, memory, platform.compute_dtype(config.model.dtype).itemsize


def make_plan(config: Config, longest_prompt: int | None = None, workload: Workload | None = None) -> Plan:
    """The memory that each phase of a step would take. `workload` is by default that of the config's dataflow."""
    workload = workload or find_workload(config)
    config = with_workload(config, workload, longest_prompt)
    (platform, memory, width), rollout = target(config), config.rollout
    roles, policy = _roles(config, workload, platform, memory, width), policy_shape(config, workload)
    pools = {name: role.pool for name, role in roles.items()}
    pools["rollout"] = "rollout" if rollout.n_gpus_per_node else "trainer"
    engine = EngineFootprint()
    if is_here := workload.policy is not None and rollout.name != "remote":
        engine = EngineFootprint.of(config, policy, platform, memory, width, pools["rollout"])
    idle = {name: role.footprint.idle for name, role in roles.items()}
    idle["rollout"] = engine.asleep if rollout.free_cache_engine and pools["rollout"] == "trainer" else engine.awake
    on_host = {name: role.footprint.offloaded for name, role in roles.items()} | {"rollout": engine.host}
    per_node = {pool: pool_shape(config, pool, platform)[1] for pool in pools.values()}

    def phase(name: str, busy: dict[str, float], passing: float = 0) -> list[Phase]:
        """`passing` is the host memory that a node needs in this phase alone."""
        found = []
        for pool in dict.fromkeys(pools[role] for role in busy):
            here = [role for role in idle if pools[role] == pool]
            device = {role: busy.get(role, idle[role]) for role in here}
            device |= {"process": platform.process_overhead_bytes} if platform.process_overhead_bytes else {}
            # A CPU's device is its host.
            own = sum(device.values()) if platform.is_cpu else _PROCESS_HOST_BYTES
            own += sum(on_host[role] for role in here)
            found.append(Phase(pool, name, device, per_node[pool] * own + passing))
        return found

    plans, phases = {}, []
    for name, role in roles.items():
        if _needs_dequantizing(role.spec.source):  # Each worker dequantizes all of it, to float32.
            phases += phase(f"{name} load", {name: role.footprint.active}, per_node[role.pool] * 4 * role.shape.total)
    if is_here:
        phases += phase("generation", {"rollout": engine.awake})
    for name, role in roles.items():
        others = sum(size for other, size in idle.items() if other != name and pools[other] == role.pool)
        plans[name], peak = _computing(role, others, platform, width)
        phases += phase(f"{name} {'update' if role.spec.optim else 'forward'}", {name: peak})
    if workload.policy:  # The engine wakes all its weights while the trainer still has the device.
        name = workload.policy.name
        busy = {name: roles[name].footprint.weight_gather, "rollout": max(engine.loading, idle["rollout"])}
        phases += phase("wake and weight sync", busy)
    copies = dict.fromkeys(per_node, 0.0)
    for name, role in roles.items():
        if role.spec.optim:
            exported, state = (4 if role.spec.adapter else width) * role.shape.total, role.footprint.checkpoint
            writing = per_node[role.pool] * min(state, MAX_STATE_FILE_BYTES) + min(exported, MAX_EXPORT_FILE_BYTES)
            phases += phase(f"{name} save", {name: role.footprint.weight_gather}, writing)
            copies[role.pool] += per_node[role.pool] * state + exported

    host, shortage = _host_memory(config, platform), engine.shortage
    if host and (fullest := max(phases, key=attrgetter("host"))).host > host:
        shortage = f"the {fullest.name} needs {fullest.host / 2**30:.1f} GiB of a node's host memory"
    if (fullest := max(phases, key=attrgetter("total"))).total > USABLE_MEMORY_FRACTION * memory:
        shortage = f"the {fullest.name} needs {fullest.total / 2**30:.1f} GiB of a device"
    sync_bytes = policy.total * width
    return Plan(memory, host, policy.total, plans, phases, sync_bytes, engine.replicas, max(copies.values()), shortage)


def with_workload(config: Config, workload: Workload, longest_prompt: int | None = None) -> Config:
    """A copy of the config with the group size that the dataflow samples, and the data's longest prompt if known."""
    data = replace(config.data, max_prompt_length=longest_prompt or config.data.max_prompt_length)
    return replace(config, data=data, rollout=replace(config.rollout, n=workload.group_size))


def policy_shape(config: Config, workload: Workload) -> ModelSize:
    """The shape of the model that generates, or else of `model.path`."""
    return shape_of(role_source(config, workload.policy) if workload.policy else model_source(config), "lm")


def _host_memory(config: Config, platform: Platform) -> int | None:
    if stated := config.plan.host_memory_gb:
        return int(stated * 2**30)
    return host_memory.total() if platform.device_count() and not config.plan.device_memory_gb else None


def _roles(config: Config, workload: Workload, platform: Platform, memory: int, width: int) -> dict[str, _Role]:
    data, roles = config.data, {}
    longest = max_rollout_length(config, data.max_prompt_length)
    group_tokens = data.max_prompt_length + config.rollout.n * data.max_response_length
    if is_supervised(data):
        longest, group_tokens = data.max_length, data.max_length * (2 if data.kind == "pairs" else 1)
    for role in workload.roles:
        settings, source = role_settings(config, role), role_source(config, role)
        size = world_size(config, role.pool, platform)
        spec, shape = (
            engine_spec(config, role, source, world_size=size, longest_sequence=longest),
            shape_of(source, role.head),
        )
        spec.parallel.check(shape.config)
        groups = data.train_batch_size
        if isinstance(settings, TrainedConfig):
            groups = min(groups, settings.ppo_mini_batch_size)
        activations = estimate_activations(shape.config, spec.parallel) if spec.optim else None
        budget = settings.ppo_max_token_len_per_gpu
        roles[role.name] = _Role(
            pool=role.pool,
            spec=spec,
            shape=shape,
            footprint=estimate_footprint(spec, shape, activations, width, memory),
            budget=None if budget == AUTO else int(budget),
            mini_batch_tokens=groups * group_tokens,
        )
    return roles


def _computing(role: _Role, others: float, platform: Platform, width: int) -> tuple[MemoryPlan, float]:
    """What the role would choose beside the others' bytes, and its peak in an update or a forward pass."""
    parallel, held, longest = role.spec.parallel, role.footprint, role.spec.max_seq_len_per_rank
    plan = plan_memory(
        held, others, longest, platform, role.budget, parallel.resolve_recompute(role.spec.gradient_checkpointing)
    )
    if saved := held.activations:
        per_token = saved.with_recompute if plan.gradient_checkpointing else saved.without_recompute
    else:  # One layer's at a time.
        per_token = scale_activations(estimate_activations(role.shape.config, parallel), width).without_recompute / len(
            role.shape.layers
        )
    tokens = max(min(plan.token_budget, role.mini_batch_tokens / parallel.dp / parallel.cp), longest)
    return plan, max(held.forward_backward + tokens * per_token, held.optimizer_step)


@dataclass(frozen=True)
class EngineFootprint:
    """The bytes that the engine takes on each of its devices."""

    asleep: float = 0
    loading: float = 0
    awake: float = 0
    host: float = 0  # Beside each device.
    replicas: int = 0
    shortage: str | None = None

    @classmethod
    def of(
        cls, config: Config, shape: ModelSize, platform: Platform, memory: int, width: int, pool: str
    ) -> "EngineFootprint":
        settings, data, on_cpu = config.rollout, config.data, platform.is_cpu
        is_ours = settings.name == "hf" or (settings.name == AUTO and on_cpu)
        (nodes, per_node), size = (
            pool_shape(config, pool, platform),
            1 if is_ours else settings.tensor_model_parallel_size,
        )
        check_tensor_parallel(size, shape.config, nodes, per_node)
        replicas, weights = nodes * per_node // size, width * shape.total / size
        share = memory * float(settings.gpu_memory_utilization)
        per_token = width * kv_cache_numel_per_token(shape.config, size)
        sequences = min(-(-data.train_batch_size * settings.n // replicas), settings.max_num_seqs)
        wanted = per_token * sequences * (data.max_prompt_length / settings.n + data.max_response_length)
        awake = min(weights + wanted, max(share, weights)) if is_ours or on_cpu else max(share, weights)
        awake += weights * (is_ours and on_cpu)  # The packed copy.
        buckets = 2 * max(settings.update_weights_bucket_megabytes * 2**20, width * shape.embedding)
        shortage = None
        if weights + per_token * max_rollout_length(config, data.max_prompt_length) > share:
            shortage = (
                f"the engine's {weights / 2**30:.1f} GiB of weights leave no cache in rollout.gpu_memory_utilization"
            )
        if is_ours:
            return cls(0, weights + (0 if pool == "trainer" else buckets), awake, 0, replicas, shortage)
        if on_cpu:  # It frees nothing there.
            return cls(awake, weights + buckets, awake, 0, replicas, shortage)
        asleep = platform.sleeping_engine_bytes
        # An adapter's base is never sent, so it waits on the host while the engine sleeps.
        keeps_base = has_lora(config.model) and not settings.merge_lora and settings.free_cache_engine
        host = _PROCESS_HOST_BYTES + (weights if keeps_base and pool == "trainer" else 0)
        return cls(asleep, asleep + weights + buckets, awake, host, replicas, shortage)
