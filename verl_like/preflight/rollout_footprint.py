"""Estimates the memory of a run's rollout engines: their weights, their KV caches and the buffers of a weight sync."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.roles import HeadType, Role
from verl_like.config.schema import has_agents, max_rollout_length
from verl_like.config.sections.model import has_lora
from verl_like.fleet.sharing import describe_engine_model, split_device_memory
from verl_like.job.placement import pool_shape, rollout_pool
from verl_like.models.loading import ModelSource, kv_cache_numel_per_token
from verl_like.platforms import Platform
from verl_like.preflight.hardware import GIB, PROCESS_HOST_BYTES, TargetDevice
from verl_like.roles.specs import lora_adapter, lora_settings, parallel_dims, role_source, weights_owner
from verl_like.rollout.engine import REMOTE
from verl_like.rollout.selection import check_tensor_parallel
from verl_like.rollout.traits import BUILTIN_ENGINE, ENGINE_TRAITS, EngineTraits
from verl_like.training.footprint import ModelSize

_CACHED_FRACTION = 1 / 16  # Of the built-in engine's KV budget: the most that finished single-turn requests keep.


@dataclass(frozen=True, kw_only=True)
class RolloutFootprint:
    """The bytes that a rollout engine takes on each of its devices."""

    asleep: float  # In sleep mode, while a colocated trainer has the device.
    weight_sync: float  # With its weights awake and new ones arriving, but no KV cache yet.
    awake: float  # While it generates.
    host: float  # The host memory beside each device.
    replicas: int
    shortage: str | None  # Why the engine does not fit, if it does not.


@dataclass(frozen=True, kw_only=True)
class FleetEstimate:
    """One set of engines, and the policies that take turns on it."""

    policies: list[Role]
    pool: str
    size: ModelSize
    sleeps: bool  # While another role has the device.
    footprint: RolloutFootprint


@cache  # The search for a layout makes hundreds of plans.
def load_model_size(source: ModelSource, head: HeadType) -> ModelSize:
    """Count a model's parameters by building it on the meta device."""
    return ModelSize.from_model(source.build_skeleton(head))


def estimate_fleets(config: Config, policies: Sequence[Role], device: TargetDevice) -> list[FleetEstimate]:
    """Give the policies engines as a run does, and estimate their memory. Raise ConfigError for an invalid TP size."""
    if config.rollout.name == REMOTE:
        return []
    by_pool: dict[str, list[Role]] = {}
    for policy in policies:
        by_pool.setdefault(rollout_pool(config, weights_owner(config, policy).pool), []).append(policy)
    return [fleet for pool, colocated in by_pool.items() for fleet in _estimate_pool(config, pool, colocated, device)]


def _estimate_pool(config: Config, pool: str, policies: list[Role], device: TargetDevice) -> Iterator[FleetEstimate]:
    sleeps = config.rollout.free_cache_engine and pool != "rollout"
    groups = _group_by_engine(config, policies) if sleeps and len(policies) > 1 else [[each] for each in policies]
    sizes = [load_model_size(role_source(config, group[0]), "lm") for group in groups]
    utilization = float(config.rollout.gpu_memory_utilization)
    fractions = [utilization] * len(groups)
    if not sleeps:
        weight_bytes = [
            _weight_bytes(config, group[0], size, device) for group, size in zip(groups, sizes, strict=True)
        ]
        fractions = split_device_memory(utilization, device.memory, weight_bytes)
    for group, size, fraction in zip(groups, sizes, fractions, strict=True):
        footprint = _estimate_footprint(config, group[0], size, device, pool=pool, memory_fraction=fraction)
        yield FleetEstimate(policies=group, pool=pool, size=size, sleeps=sleeps, footprint=footprint)


def _group_by_engine(config: Config, policies: list[Role]) -> list[list[Role]]:
    models: list[object] = []
    groups: dict[int, list[Role]] = {}
    for policy in policies:
        source = role_source(config, policy)
        adapter = lora_adapter(config, policy, source) if _syncs_adapter(config, policy) else None
        models.append(describe_engine_model(source, adapter))
        groups.setdefault(models.index(models[-1]), []).append(policy)
    return list(groups.values())


def _syncs_adapter(config: Config, policy: Role) -> bool:
    return has_lora(lora_settings(config, policy)) and not config.rollout.merge_lora


def _base_quantization(config: Config, policy: Role, platform: Platform) -> str | None:
    """The format in which the engine holds a QLoRA policy's base, or None if it holds float weights."""
    rollout = config.rollout
    is_in_worker = _predict_engine(rollout.name, platform).is_builtin and not rollout.python
    keeps_format = is_in_worker and _syncs_adapter(config, policy) and not rollout.quantization
    return lora_settings(config, policy).quantization if keeps_format else None


def _weight_bytes(config: Config, policy: Role, size: ModelSize, device: TargetDevice) -> float:
    """The bytes of the model on one device. FP8 is not counted on, since only some devices hold weights in it."""
    quantization = _base_quantization(config, policy, device.platform)
    return size.weight_bytes(device.itemsize, quantization) / _tp_size(config, device.platform)


def _tp_size(config: Config, platform: Platform) -> int:
    traits = _predict_engine(config.rollout.name, platform)
    return config.rollout.tensor_model_parallel_size if traits.supports_tensor_parallel else 1


def _estimate_footprint(
    config: Config, policy: Role, size: ModelSize, device: TargetDevice, *, pool: str, memory_fraction: float
) -> RolloutFootprint:
    """Estimate the memory of an engine that serves a model of this size."""
    rollout, data, platform = config.rollout, config.data, device.platform
    traits = _predict_engine(rollout.name, platform)
    is_colocated = pool != "rollout"
    num_nodes, workers_per_node = pool_shape(config, pool, platform)
    tp_size = _tp_size(config, platform)
    check_tensor_parallel(tp_size, size.config, num_nodes, workers_per_node)
    replicas = num_nodes * workers_per_node // tp_size

    weights = _weight_bytes(config, policy, size, device)
    kv_numel_per_token = kv_cache_numel_per_token(size.config, tp_size, caches_latent=not traits.is_builtin)
    kv_bytes_per_token = device.itemsize * kv_numel_per_token
    budget = device.memory * memory_fraction
    shortage = None
    if weights + kv_bytes_per_token * max_rollout_length(config, data.max_prompt_length) > budget:
        shortage = (
            f"the engine's {weights / GIB:.1f} GiB of weights leave no KV cache in rollout.gpu_memory_utilization"
        )

    # On an accelerator, vLLM and SGLang allocate the whole budget. Otherwise the KV cache is as large as a step needs.
    awake = max(budget, weights)
    if traits.is_builtin or platform.is_cpu:
        num_episodes = math.ceil(data.train_batch_size * rollout.n / replicas)
        num_seqs = min(num_episodes, rollout.max_num_seqs)
        tokens_per_seq = data.max_prompt_length / rollout.n + data.max_response_length  # A group shares its prompt.
        kv_cache = kv_bytes_per_token * num_seqs * tokens_per_seq
        if traits.is_builtin:  # Its prefix cache keeps finished requests, and all of them for an episode's next turn.
            finished = kv_bytes_per_token * (num_episodes - num_seqs) * tokens_per_seq
            kv_cache += finished if has_agents(config) else min(finished, (awake - weights) * _CACHED_FRACTION)
        awake = min(weights + kv_cache, awake)
    holds_quantized_base = bool(_base_quantization(config, policy, platform))
    if traits.is_builtin and platform.is_cpu and not holds_quantized_base:
        awake += weights  # The copy that is packed for the CPU's GEMM.

    # Weight sync has two buckets in flight, and each must hold the largest tensor.
    buckets = 2 * max(rollout.update_weights_bucket_megabytes * 2**20, device.itemsize * size.embedding)
    asleep: float
    host: float = 0
    if traits.is_builtin:  # It runs inside the worker, where a colocated trainer hands it tensors with no buckets.
        asleep = 0
        weight_sync = weights if is_colocated else weights + buckets
        if holds_quantized_base:
            trainer = parallel_dims(config, policy, num_nodes * workers_per_node) if is_colocated else None
            if trainer and trainer.dp_shard == 1 and not trainer.param_offload:  # It uses the trainer's own tensors.
                weight_sync, awake = 0, awake - weights
            elif not platform.is_cpu:
                host = weights
    elif platform.is_cpu:  # Sleep mode frees nothing there.
        asleep = awake
        weight_sync = weights + buckets
    else:
        asleep = platform.sleeping_engine_bytes
        weight_sync = asleep + weights + buckets
        host = PROCESS_HOST_BYTES
        # Weight sync never sends a LoRA adapter's base, so the base waits on the host while the engine sleeps.
        if _syncs_adapter(config, policy) and rollout.free_cache_engine and is_colocated:
            host += weights
    return RolloutFootprint(
        asleep=asleep, weight_sync=weight_sync, awake=awake, host=host, replicas=replicas, shortage=shortage
    )


def _predict_engine(name: str, platform: Platform) -> EngineTraits:
    """Return the traits of the engine that `rollout.name` would select.

    A plan may be for another machine, so it does not look at what is installed here. On an accelerator, `auto` is
    taken to find an external engine.
    """
    if name == AUTO and platform.is_cpu:
        return ENGINE_TRAITS[BUILTIN_ENGINE]
    return ENGINE_TRAITS.get(name) or next(traits for traits in ENGINE_TRAITS.values() if not traits.is_builtin)
