"""How the policies of one run share rollout engines, or a device's memory. A run and its `plan` both use this."""

from collections.abc import Sequence
from typing import Any

from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter

# What a model's config says of its files, and not of what it computes.
_FILE_ENTRIES = ("_name_or_path", "transformers_version", "dtype")


def describe_engine_model(source: ModelSource, adapter: LoraAdapter | None = None) -> tuple[Any, ...]:
    """What an engine is built for. Two policies can take turns on one engine if theirs are equal.

    `adapter` is the one that weight sync sends alone, to an engine that has loaded the base model itself.
    """
    architecture = {name: value for name, value in source.config().to_dict().items() if name not in _FILE_ENTRIES}
    reads_files = adapter or "auto_map" in architecture or source.images
    files = (source.path, source.revision) if reads_files else None
    return architecture, files, adapter and (adapter.peft_config, adapter.shapes, adapter.base_quantization)


def split_device_memory(utilization: float, device_memory: int, weight_bytes: Sequence[float]) -> list[float]:
    """Divide `utilization` among engines that are awake together, and return each one's fraction of the device.

    Each gets room for its weights on that device, and an equal part of the rest for its KV cache.
    """
    total = sum(weight_bytes)
    spare = utilization * device_memory - total
    if spare <= 0:  # They do not fit, which each engine then reports.
        return [utilization * weights / total for weights in weight_bytes]
    return [(weights + spare / len(weight_bytes)) / device_memory for weights in weight_bytes]
