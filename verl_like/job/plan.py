"""What a run would need of each device, without loading a weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.schema import FrozenConfig, TrainedConfig, gives_answers, has_lora
from verl_like.config.stages import DISTILLING
from verl_like.errors import ConfigError
from verl_like.job.inputs import model_source, reward_model_role
from verl_like.job.placement import pool_shape
from verl_like.models.adapters import Adapter
from verl_like.models.loading import Head, ModelSource, cache_values_per_token
from verl_like.models.lora import describe
from verl_like.platforms import Platform, get_platform
from verl_like.rollout.choice import check_tensor_parallel
from verl_like.training.engine import EngineSpec
from verl_like.training.footprint import Footprint, Shape, footprint
from verl_like.training.layout import Layout

# The rest goes to the driver's context, collectives' buffers and fragmentation.
USABLE_SHARE = 0.9
FROZEN = ("reference", "teacher", "scorer")


@dataclass(frozen=True)
class Phase:
    pool: str
    name: str
    memory: dict[str, float]  # Bytes on the fullest device, by role.

    @property
    def total(self) -> float:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Plan:
    device_memory: int
    parameters: int
    roles: dict[str, Footprint]
    phases: list[Phase]
    sync_bytes: int  # That each replica takes.
    replicas: int
    shortage: str | None  # Why it does not fit, if it does not.


@cache
def shape_of(source: ModelSource, head: Head) -> Shape:
    return Shape.of(source.skeleton(head))


def roles_of(config: Config) -> Iterator[tuple[str, str, ModelSource, Head]]:
    """Those of the built-in dataflows, each with its section of the config."""
    algorithm, source = config.algorithm, model_source(config)
    yield "actor", "actor", source, "reward" if algorithm.dataflow == "rm" else "lm"
    shares = has_lora(config.model)  # A frozen copy of the actor is then its base.
    compares = (
        config.actor.use_kl_loss or algorithm.use_kl_in_reward or algorithm.dataflow in ("prime", "spin", "dpo", "kto")
    )
    if compares and (not shares or (algorithm.dataflow == "spin" and algorithm.ref_update_freq > 0)):
        yield "reference", "ref", source, "lm"
    teaches = algorithm.dataflow in DISTILLING and not config.teacher.endpoint.url
    if teaches and (config.teacher.path or not shares or algorithm.distill.refresh_freq > 0):
        yield "teacher", "teacher", model_source(config, config.teacher.path, "teacher.path"), "lm"
    if algorithm.dataflow == "ppo" and algorithm.adv_estimator == "gae":
        yield "critic", "critic", model_source(config, config.critic.model.path, "critic.model.path"), "value"
    if config.reward.reward_model.enable:
        yield "scorer", "reward.reward_model", reward_model_role(config)[0], "score"
    if algorithm.dataflow == "prime":
        yield (
            "reward_model",
            "algorithm.prime",
            model_source(config, algorithm.prime.model.path, "algorithm.prime.model.path"),
            "lm",
        )


def adapter_of(config: Config, section: str, source: ModelSource, head: Head) -> Adapter | None:
    keys = config if section == "actor" else attrgetter(section)(config)
    return describe(source, head, keys.model, section, 0) if hasattr(keys, "model") else None


def generates(config: Config) -> bool:
    return not gives_answers(config.data) or config.trainer.val_samples.enable


def target(config: Config) -> tuple[Platform, int, int]:
    """The platform, the bytes of a device, and those of a number."""
    platform, stated = get_platform(config.trainer.device), config.plan.device_memory_gb
    if stated and config.trainer.device == AUTO and platform.ray_resource is None:
        platform = get_platform("cuda")  # A laptop that plans for a cluster.
    if not platform.device_count():
        if not stated:
            raise ConfigError(f"This machine has no {platform.name} device. Give its size: plan.device_memory_gb=80.")
        return platform, int(stated * 2**30), 4 if config.model.dtype == "float32" else 2
    sharing = 1 if platform.ray_resource else pool_shape(config, "trainer", platform)[1]
    memory = int(stated * 2**30) if stated else platform.memory() // sharing
    return platform, memory, platform.compute_dtype(config.model.dtype).itemsize


def make_plan(config: Config, longest_prompt: int | None = None) -> Plan:
    if longest_prompt:
        config = replace(config, data=replace(config.data, max_prompt_length=longest_prompt))
    (platform, memory, width), data = target(config), config.data
    longest, roles, pools = data.max_prompt_length + data.max_response_length, {}, {}
    group_tokens = data.max_prompt_length + config.rollout.n * data.max_response_length
    if gives_answers(data):
        longest, group_tokens = data.max_length, data.max_length * (2 if data.kind == "pairs" else 1)
    for name, section, source, head in roles_of(config):
        settings: FrozenConfig = reward_model_role(config)[1] if head == "score" else attrgetter(section)(config)
        pools[name] = "critic" if name == "critic" and config.critic.n_gpus_per_node else "trainer"
        nodes, per_node = pool_shape(config, pools[name], platform)
        layout, shape = Layout.of(section, settings, nodes * per_node), shape_of(source, head)
        layout.check(shape.config)
        optim, groups = None, data.train_batch_size
        if isinstance(settings, TrainedConfig):
            optim, groups = settings.optim, min(groups, settings.ppo_mini_batch_size)
        spec = EngineSpec(source, head, optim, AUTO, config.model.enable_gradient_checkpointing, longest, layout)
        spec = replace(spec, adapter=adapter_of(config, section, source, head))
        layout.check_adapter(spec.adapter)
        budget = settings.ppo_max_token_len_per_gpu
        roles[name] = footprint(
            spec,
            shape,
            width,
            memory,
            platform.saturating_tokens,
            groups * group_tokens,
            None if budget == AUTO else int(budget),
        )

    policy, rollout = shape_of(model_source(config), "lm"), config.rollout
    pools["rollout"] = "rollout" if rollout.n_gpus_per_node else "trainer"
    engine = EngineFootprint(0, 0, 0, 0, None)
    if is_here := generates(config) and rollout.name != "remote":
        engine = EngineFootprint.of(config, policy, platform, memory, width, pools["rollout"])
    idle = {name: role.idle for name, role in roles.items()}
    idle["rollout"] = engine.asleep if rollout.free_cache_engine and pools["rollout"] == "trainer" else engine.awake

    def phase(name: str, busy: dict[str, float]) -> list[Phase]:
        others = {"process": platform.process_bytes} if platform.process_bytes else {}
        return [
            Phase(pool, name, {role: busy.get(role, idle[role]) for role in idle if pools[role] == pool} | others)
            for pool in dict.fromkeys(pools[role] for role in busy)
        ]

    phases = phase("generation", {"rollout": engine.awake}) * is_here
    for name, role in roles.items():
        phases += phase(f"{name} {'forward' if name in FROZEN else 'update'}", {name: role.working})
    gathering = 2 * width * policy.embedding
    phases += phase(
        "weight sync", {"actor": roles["actor"].holding + gathering, "rollout": max(engine.loading, idle["rollout"])}
    ) * generates(config)

    fullest, shortage = max(phases, key=lambda phase: phase.total), engine.shortage
    if fullest.total > USABLE_SHARE * memory:
        shortage = f"the {fullest.name} needs {fullest.total / 2**30:.1f} GiB of a device"
    return Plan(memory, policy.total, roles, phases, policy.total * width, engine.replicas, shortage)


@dataclass(frozen=True)
class EngineFootprint:
    asleep: float
    loading: float
    awake: float
    replicas: int
    shortage: str | None

    @classmethod
    def of(
        cls, config: Config, shape: Shape, platform: Platform, memory: int, width: int, pool: str
    ) -> "EngineFootprint":
        settings, data, on_cpu = config.rollout, config.data, platform.ray_resource is None
        is_ours = settings.name == "hf" or (settings.name == AUTO and on_cpu)
        (nodes, per_node), size = (
            pool_shape(config, pool, platform),
            1 if is_ours else settings.tensor_model_parallel_size,
        )
        check_tensor_parallel(size, shape.config, nodes, per_node)
        replicas, weights = nodes * per_node // size, width * shape.total / size
        share, per_token = memory * settings.gpu_memory_utilization, width * cache_values_per_token(shape.config, size)
        sequences = min(-(-data.train_batch_size * settings.n // replicas), settings.max_num_seqs)
        wanted = per_token * sequences * (data.max_prompt_length / settings.n + data.max_response_length)
        awake = min(weights + wanted, max(share, weights)) if is_ours or on_cpu else max(share, weights)
        awake += weights * (is_ours and on_cpu)  # The packed copy.
        buckets = 2 * max(settings.update_weights_bucket_megabytes * 2**20, width * shape.embedding)
        shortage = None
        if weights + per_token * (data.max_prompt_length + data.max_response_length) > share:
            shortage = (
                f"the engine's {weights / 2**30:.1f} GiB of weights leave no cache in rollout.gpu_memory_utilization"
            )
        loading = weights + (0 if is_ours and pool == "trainer" else buckets)
        return cls(awake if on_cpu and not is_ours else 0, loading, awake, replicas, shortage)
