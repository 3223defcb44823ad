"""Estimates the memory of a rollout engine: its weights, its KV cache and the buffers of a weight sync."""

import math
from dataclasses import dataclass

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.schema import max_rollout_length
from verl_like.config.sections.model import has_lora
from verl_like.job.placement import pool_shape
from verl_like.models.loading import kv_cache_numel_per_token
from verl_like.platforms import Platform
from verl_like.preflight.hardware import GIB, PROCESS_HOST_BYTES, TargetDevice
from verl_like.rollout.selection import check_tensor_parallel
from verl_like.rollout.traits import BUILTIN_ENGINE, ENGINE_TRAITS, EngineTraits
from verl_like.training.footprint import ModelSize


@dataclass(frozen=True, kw_only=True)
class RolloutFootprint:
    """The bytes that a rollout engine takes on each of its devices. The defaults describe a run with no engine."""

    asleep: float = 0  # In sleep mode, while a colocated trainer has the device.
    weight_sync: float = 0  # With its weights awake and new ones arriving, but no KV cache yet.
    awake: float = 0  # While it generates.
    host: float = 0  # The host memory beside each device.
    replicas: int = 0
    shortage: str | None = None  # Why the engine does not fit, if it does not.


def rollout_pool_name(config: Config) -> str:
    """Return the pool that the engines run on: their own if disaggregated, and the trainer's if colocated."""
    return "rollout" if config.rollout.n_gpus_per_node else "trainer"


def estimate_rollout_footprint(config: Config, size: ModelSize, device: TargetDevice) -> RolloutFootprint:
    """Estimate the memory of the engine that serves a policy of this size. Raise ConfigError for an invalid TP size."""
    rollout, data, platform = config.rollout, config.data, device.platform
    traits = _predict_engine(rollout.name, platform)
    pool = rollout_pool_name(config)
    is_colocated = pool == "trainer"
    num_nodes, workers_per_node = pool_shape(config, pool, platform)
    tp_size = rollout.tensor_model_parallel_size if traits.supports_tensor_parallel else 1
    check_tensor_parallel(tp_size, size.config, num_nodes, workers_per_node)
    replicas = num_nodes * workers_per_node // tp_size

    weights = device.itemsize * size.total / tp_size
    kv_bytes_per_token = device.itemsize * kv_cache_numel_per_token(size.config, tp_size)
    budget = device.memory * float(rollout.gpu_memory_utilization)
    shortage = None
    if weights + kv_bytes_per_token * max_rollout_length(config, data.max_prompt_length) > budget:
        shortage = (
            f"the engine's {weights / GIB:.1f} GiB of weights leave no KV cache in rollout.gpu_memory_utilization"
        )

    # On an accelerator, vLLM and SGLang allocate the whole budget. Otherwise the KV cache is as large as a step needs.
    awake = max(budget, weights)
    if traits.is_builtin or platform.is_cpu:
        num_seqs = min(math.ceil(data.train_batch_size * rollout.n / replicas), rollout.max_num_seqs)
        tokens_per_seq = data.max_prompt_length / rollout.n + data.max_response_length  # A group shares its prompt.
        awake = min(weights + kv_bytes_per_token * num_seqs * tokens_per_seq, awake)
    if traits.is_builtin and platform.is_cpu:
        awake += weights  # The copy that is packed for the CPU's GEMM.

    # Weight sync has two buckets in flight, and each must hold the largest tensor.
    buckets = 2 * max(rollout.update_weights_bucket_megabytes * 2**20, device.itemsize * size.embedding)
    asleep: float
    host: float = 0
    if traits.is_builtin:  # It runs inside the worker, where a colocated trainer hands it tensors with no buckets.
        asleep = 0
        weight_sync = weights if is_colocated else weights + buckets
    elif platform.is_cpu:  # Sleep mode frees nothing there.
        asleep = awake
        weight_sync = weights + buckets
    else:
        asleep = platform.sleeping_engine_bytes
        weight_sync = asleep + weights + buckets
        host = PROCESS_HOST_BYTES
        # Weight sync never sends a LoRA adapter's base, so the base waits on the host while the engine sleeps.
        if has_lora(config.model) and not rollout.merge_lora and rollout.free_cache_engine and is_colocated:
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
