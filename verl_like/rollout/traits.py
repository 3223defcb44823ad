"""What differs between the rollout engines, for the code outside their adapters. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

BUILTIN_ENGINE = "hf"


@dataclass(frozen=True, kw_only=True)
class EngineTraits:
    """One engine's capabilities and quirks. Shared code reads these, and never tests an engine's name."""

    display_name: str
    adapter_class: str  # Its `EngineAdapter` as "module:Class", which only the engine's own process imports.
    # The built-in engine takes weights under the trainer's names, and merges a LoRA adapter into the base model.
    is_builtin: bool = False
    supports_tensor_parallel: bool = True
    # How a prompt's images reach the engine. With None, it reads them from the image store itself.
    image_format: Literal["files", "pixels"] | None = None
    temperature_range: tuple[float, float] | None = None  # Every engine also takes 0, which is greedy.
    # Its `quantization` option for FP8 with a scale for each channel. None if, once quantized, it takes no new weights.
    fp8_method: str | None = None
    can_speculate_with_truncation: bool = True  # Whether a draft token's log-prob is from before the truncation.
    environment: Mapping[str, str] = field(default_factory=dict)  # For the engine's processes.
    host_ip_variable: str | None = None  # The environment variable that tells the engine its node's address.
    init_method_variable: str | None = None  # The one that overrides its torch.distributed `init_method`.


# `rollout.name=auto` takes the first of the other engines that is installed.
ENGINE_TRAITS = {
    BUILTIN_ENGINE: EngineTraits(
        display_name="hf",
        adapter_class="verl_like.rollout.hf.adapter:HFAdapter",
        is_builtin=True,
        supports_tensor_parallel=False,
        fp8_method="fp8",
    ),
    "vllm": EngineTraits(
        display_name="vLLM",
        adapter_class="verl_like.rollout.vllm:VLLMAdapter",
        image_format="files",
        temperature_range=(0.01, 2.0),  # It refuses a higher one, and raises a lower one without telling its caller.
        fp8_method="fp8_per_channel",
        can_speculate_with_truncation=False,
        environment={
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # The job has already warned if it passes the model's limit.
        },
        host_ip_variable="VLLM_HOST_IP",
    ),
    "sglang": EngineTraits(
        display_name="SGLang",
        adapter_class="verl_like.rollout.sglang:SGLangAdapter",
        image_format="pixels",  # Given files, it would decode the prompt and tokenize it again.
        environment={
            "SGLANG_BLOCK_NONZERO_RANK_CHILDREN": "0",
            # It would refuse devices whose free memory differs by a tenth, as it does beside uneven pipeline stages.
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # As for vLLM.
        },
        host_ip_variable="SGLANG_HOST_IP",
        init_method_variable="SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
    ),
}
