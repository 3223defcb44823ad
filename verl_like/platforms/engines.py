"""What a platform is asked, and answers, when a generation engine starts in processes of its own."""

from dataclasses import dataclass, field
from typing import Any

# Of the free memory. SGLang's activations and CUDA graphs need the rest.
_MOST_FOR_SGLANG = 0.9


@dataclass(frozen=True)
class EngineNeeds:
    devices: list[str]  # One for each tensor-parallel rank, as `Platform.visible_device` names them.
    memory_share: float
    sleeps: bool
    weight_bytes: int  # On one rank, as is the next.
    cache_bytes_per_token: int
    sequences: int
    longest_sequence: int
    has_adapter: bool = False  # Its base is then never sent, and must outlast its sleep.
    free_share: float = 1.0  # Of the replica's fullest device, just before the engine starts.


@dataclass(frozen=True)
class EngineSetup:
    options: dict[str, Any] = field(default_factory=dict)  # In the engine's own names.
    environment: dict[str, str] = field(default_factory=dict)


def accelerator_options(engine: str, needs: EngineNeeds) -> dict[str, Any]:
    # Ours and vLLM's is a share of the device. SGLang's is one of what it finds free.
    of_free = max(min(needs.memory_share / needs.free_share, _MOST_FOR_SGLANG), needs.memory_share)
    return {
        "vllm": {"gpu_memory_utilization": needs.memory_share, "enable_sleep_mode": needs.sleeps},
        "sglang": {"mem_fraction_static": of_free, "enable_memory_saver": needs.sleeps}
        | ({"enable_weights_cpu_backup": True} if needs.sleeps and needs.has_adapter else {}),
    }.get(engine, {})
