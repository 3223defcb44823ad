"""The CPU platform: workers are processes that share a machine's cores and memory."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, final

import psutil
import torch
from torch import Tensor

from verl_like.compat.megatron import redirect_cuda_to_cpu
from verl_like.compat.torch import cpu_has_avx512_bf16, cpu_has_float16_matmul, force_num_threads
from verl_like.compat.vllm import repack_cpu_experts
from verl_like.config.keys import AUTO
from verl_like.platforms import glibc_malloc, host_memory
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, round_up
from verl_like.platforms.base import Platform
from verl_like.platforms.cpu import attention, engines, float16, gemm, kernels
from verl_like.platforms.cpu.graphs import CPUGraphPool
from verl_like.platforms.cpu.kernels import CPUKernels
from verl_like.platforms.engines import EngineRequirements, EngineSetup
from verl_like.platforms.precision import dtype_name


@cache
def _measure_peak_flops(dtype: torch.dtype, num_threads: int) -> float:
    """Time a matmul by our GEMM and by torch, and take the faster, so that a slow kernel cannot inflate the MFU."""
    size = 768
    seconds: list[float] = []
    matrix = torch.ones(size, size, dtype=dtype, device="cpu")
    CPU.kernels.linear(matrix, matrix)  # It may have to be compiled first.
    # On a shared machine, it can be a large part of a second before all the threads run at once.
    while len(seconds) < 8 or (num_threads > 1 and sum(seconds) < 1):
        for linear in (CPU.kernels.linear, torch.nn.functional.linear):
            start = time.perf_counter()
            linear(matrix, matrix)
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


class CPU(Platform):
    """The CPU as a device, with gloo for collectives. A node's workers divide its cores and memory evenly."""

    name = "cpu"
    collective_backend = "gloo"
    saturating_tokens = 3072
    max_activation_fraction = 0.3  # Other programs use the same memory, and running out kills the process.
    decode_overhead_tokens = 16
    lm_head_chunk_numel = 2**20  # So that a chunk stays in the CPU's cache.
    process_overhead_bytes = 2**29
    kernels = CPUKernels()

    def __init__(self) -> None:
        self.worker_environment = {"MALLOC_ARENA_MAX": "1"}  # Or the compute thread gets a heap of its own.
        self._workers_on_node = 1

    @property
    @final
    def is_cpu(self) -> bool:
        return True

    @property
    @final
    def device(self) -> torch.device:
        return torch.device("cpu")

    def device_count(self) -> int:
        return 1

    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        self._workers_on_node = workers_on_node
        requested = os.environ.get("OMP_NUM_THREADS", "")
        num_threads = int(requested) if requested.isdigit() else _count_cores() // workers_on_node
        torch.set_num_threads(max(num_threads, 1))
        # Transformers' loading threads would each keep the memory of what they had loaded.
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
        glibc_malloc.use_one_heap()
        glibc_malloc.keep_freed_memory(self.memory() // 2)

    @final
    @contextmanager
    def temporary_worker(self) -> Iterator[None]:
        num_threads = torch.get_num_threads()
        try:
            yield
        finally:
            torch.set_num_threads(num_threads)
            glibc_malloc.return_freed_memory()

    def has_bfloat16(self) -> bool:
        return cpu_has_avx512_bf16()

    def memory(self) -> int:
        return host_memory.total() // self._workers_on_node

    @final
    def device_name(self) -> str:
        name = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
        return f"{name} and bf16" if self.has_bfloat16() else name

    @final
    def has_native_matmul(self, dtype: torch.dtype) -> bool:
        return cpu_has_float16_matmul() if dtype == torch.float16 else super().has_native_matmul(dtype)

    @final
    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        is_emulated = dtype == torch.float16 and not self.has_native_matmul(dtype)
        return float16.upcast_matmuls() if is_emulated else super().computing_in(dtype)

    @final
    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        yield "attention", attention.load_library(torch.float32).error
        for dtype in dict.fromkeys((torch.float32, self.compute_dtype(AUTO))):
            name = dtype_name(dtype)
            yield f"RMSNorm, SwiGLU, RoPE and the LM head in {name}", kernels.load_library(dtype).error
            if gemm.is_enabled(dtype):
                yield f"matmul in {name}", gemm.load_library(dtype).error
                if dtype != torch.float32:
                    yield f"attention in {name}", attention.load_library(dtype).error

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    @final
    def peak_flops(self, dtype: torch.dtype) -> float:
        """Measure it once for all of a worker's roles, so that their MFUs compare."""
        return _measure_peak_flops(dtype, torch.get_num_threads())

    @final
    def release_memory(self) -> None:
        """Do nothing: freed blocks already serve whichever role allocates next."""

    @final
    def synchronize(self) -> None:
        """Do nothing: no work is ever queued."""

    @final
    @contextmanager
    def ipc_copy_context(self) -> Iterator[None]:
        """Use half the threads. With all, each process's idle threads would spin on the cores that the other needs."""
        num_threads = torch.get_num_threads()
        force_num_threads(max(num_threads // 2, 1))
        try:
            yield
        finally:
            force_num_threads(num_threads)

    def engine_setup(self, engine: str, needs: EngineRequirements) -> EngineSetup:
        return engines.build_engine_setup(engine, needs, self.memory())

    def prepare_engine_process(self, engine: str) -> None:
        super().prepare_engine_process(engine)
        if engine == "sglang":
            engines.prepare_sglang_process()

    @final
    def finish_vllm_update(self, model: Any) -> None:
        repack_cpu_experts(model)

    def running_megatron(self) -> AbstractContextManager[None]:
        return redirect_cuda_to_cpu()

    @final
    def dense_attention(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> Tensor:
        fused = attention.fused_attention(query, key, value, varlen, options)
        return super().dense_attention(query, key, value, varlen, options) if fused is None else fused

    @final
    def attention_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        kernel = attention.select_kernel(query, key, value, varlen)
        return (kernel.forward if kernel else super().attention_with_lse)(query, key, value, varlen, options)

    @final
    def attention_with_lse_backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        varlen: VarlenMetadata,
        options: AttentionOptions,
        *merged: Tensor,
    ) -> tuple[Tensor, ...]:
        kernel = attention.select_kernel(query, key, value, varlen)
        backward = kernel.backward if kernel else super().attention_with_lse_backward
        return backward(query, key, value, varlen, options, *merged)

    @final
    def create_graph_pool(self) -> CPUGraphPool:
        return CPUGraphPool()

    @final
    def graph_size(self, num_tokens: int) -> int:
        """Pad little, since here a padding token costs as much as any other."""
        return round_up(num_tokens, max(2 ** (num_tokens - 1).bit_length() // 16, 4))

    @final
    def prepack_linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        return gemm.prepack_linear(weight, bias)


def _count_cores() -> int:
    """Return the number of physical cores that this process may use, within its affinity and its cgroup's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores
