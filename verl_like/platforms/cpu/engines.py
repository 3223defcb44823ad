"""The options and environment with which vLLM and SGLang run on a CPU."""

import os

import torch

from verl_like.compat.sglang import (
    disable_host_registration,
    disable_pinned_memory,
    has_sgl_kernel,
    install_sgl_kernel_stub,
)
from verl_like.platforms.engines import EngineRequirements, EngineSetup

_VLLM_BLOCK_SIZE = 128  # Tokens in a block of vLLM's KV cache on a CPU.
_HAS_ADAPTER_VARIABLE = "VERL_LIKE_ENGINE_HAS_ADAPTER"  # Tells SGLang's processes that the run uses LoRA.
_RETURNS_EXPERTS_VARIABLE = "VERL_LIKE_ENGINE_RETURNS_EXPERTS"


def build_engine_setup(engine: str, needs: EngineRequirements, total_memory: int) -> EngineSetup:
    """Return an engine's setup for a worker that has `total_memory` bytes."""
    kv_cache_tokens = _compute_kv_cache_tokens(needs, total_memory)
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "TORCHDYNAMO_DISABLE": "1"}
    if engine == "vllm":
        options = {"enforce_eager": True, "kv_cache_memory_bytes": kv_cache_tokens * needs.cache_bytes_per_token}
        environment |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A single rank then needs no process beside the scheduler's.
        }
        return EngineSetup(options, environment)
    if engine == "sglang":
        setup = EngineSetup(
            options={
                "device": "cpu",
                "attention_backend": "torch_native",
                "sampling_backend": "pytorch",
                "disable_overlap_schedule": True,
                "max_total_tokens": kv_cache_tokens,
            },
            environment=environment,
        )
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        setup.environment["SGLANG_USE_CPU_ENGINE"] = "1"
        setup.environment["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([cores] * len(needs.devices))
        if needs.has_adapter:
            setup.options["lora_backend"] = "torch_native"
            setup.environment[_HAS_ADAPTER_VARIABLE] = "1"
        if needs.returns_routed_experts:
            setup.environment[_RETURNS_EXPERTS_VARIABLE] = "1"
        return setup
    return EngineSetup(environment=environment)


def _compute_kv_cache_tokens(needs: EngineRequirements, total_memory: int) -> int:
    """Size the KV cache for the largest batch, within the engine's memory, and for two sequences at least.

    Left alone, both engines would claim a fraction of the whole machine for a cache that no batch can fill.
    """
    tokens_per_sequence = (needs.max_model_len // _VLLM_BLOCK_SIZE + 2) * _VLLM_BLOCK_SIZE
    affordable = int(total_memory * needs.gpu_memory_utilization - needs.weight_bytes) // needs.cache_bytes_per_token
    return max(min(affordable, needs.max_num_seqs * tokens_per_sequence), 2 * tokens_per_sequence)


def prepare_sglang_process() -> None:
    """Let SGLang import and run in this process without its compiled kernels, unless they are installed."""
    if not has_sgl_kernel():
        install_sgl_kernel_stub()
        if os.environ.get(_HAS_ADAPTER_VARIABLE):
            disable_pinned_memory()
    if os.environ.get(_RETURNS_EXPERTS_VARIABLE):
        disable_host_registration()
