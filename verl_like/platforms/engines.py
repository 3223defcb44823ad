"""What a rollout engine in processes of its own needs from a platform, and the setup that the platform returns."""

from dataclasses import dataclass, field
from typing import Any

# The largest fraction of free memory for SGLang's weights and KV cache. Its activations and CUDA graphs need the rest.
_MAX_SGLANG_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class EngineRequirements:
    """What one replica of a rollout engine needs of its devices."""

    devices: list[str]  # One for each tensor-parallel rank, as `Platform.visible_device` names them.
    gpu_memory_utilization: float  # The fraction of each device's memory that the engine may take.
    enable_sleep_mode: bool  # Whether it frees its memory while the trainer runs.
    weight_bytes: int  # On one rank.
    cache_bytes_per_token: int  # Of the KV cache, on one rank.
    max_num_seqs: int  # The most that run at once.
    max_model_len: int  # In tokens, prompt included.
    has_adapter: bool = False  # With LoRA the base weights are never synced, so they must outlast a sleep.
    # The free fraction of the replica's fullest device, just before the engine starts.
    free_memory_fraction: float = 1.0
    returns_routed_experts: bool = False


@dataclass(frozen=True)
class EngineSetup:
    """The options and environment variables with which an engine's process starts."""

    options: dict[str, Any] = field(default_factory=dict)  # In the engine's own names.
    environment: dict[str, str] = field(default_factory=dict)


def build_accelerator_options(engine: str, needs: EngineRequirements) -> dict[str, Any]:
    """Return an engine's options for memory and sleep mode on an accelerator."""
    if engine == "vllm":
        return {"gpu_memory_utilization": needs.gpu_memory_utilization, "enable_sleep_mode": needs.enable_sleep_mode}
    if engine == "sglang":
        # The config's fraction, like vLLM's, is of the whole device. SGLang's is of the memory that it finds free.
        fraction_of_free = min(needs.gpu_memory_utilization / needs.free_memory_fraction, _MAX_SGLANG_MEMORY_FRACTION)
        options: dict[str, Any] = {
            "mem_fraction_static": max(fraction_of_free, needs.gpu_memory_utilization),
            "enable_memory_saver": needs.enable_sleep_mode,
        }
        if needs.enable_sleep_mode and needs.has_adapter:
            options["enable_weights_cpu_backup"] = True
        return options
    return {}
