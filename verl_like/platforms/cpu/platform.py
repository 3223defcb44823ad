"""Workers as processes that share a machine's cores."""

import ctypes
import mmap
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from verl_like.config.keys import AUTO
from verl_like.platforms import host_memory
from verl_like.platforms.attention import AttentionOptions, Spans
from verl_like.platforms.base import Platform
from verl_like.platforms.cpu import attention, engines, kernels, megatron, products
from verl_like.platforms.cpu.kernels import CPUKernels
from verl_like.platforms.engines import EngineNeeds, EngineSetup

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8


class CPU(Platform):
    name = "cpu"
    collective_backend = "gloo"
    saturating_tokens = 1536
    activation_share = 0.3  # Other programs use the same memory, and running out kills the process.
    decoding_overhead = 16
    head_chunk = 2**20  # Stays in cache.
    process_bytes = 2**29
    kernels = CPUKernels()

    def __init__(self) -> None:
        self.worker_environment = {"MALLOC_ARENA_MAX": "1"}  # Or the thread that computes gets a heap of its own.
        self._workers_on_node = 1

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def device_count(self) -> int:
        return 1

    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        self._workers_on_node = workers_on_node
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        torch.set_num_threads(max(int(chosen) if chosen.isdigit() else _cores() // workers_on_node, 1))
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # Its threads would each keep what they had loaded.
        _keep_the_heap(self.memory() // 2)

    def has_bfloat16(self) -> bool:
        return torch.cpu._is_avx512_bf16_supported()

    def memory(self) -> int:
        return host_memory.total() // self._workers_on_node

    def device_name(self) -> str:
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()}{' and bf16' if self.has_bfloat16() else ''}"

    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        yield "attention", attention.checked_library()[1]
        for dtype in dict.fromkeys((torch.float32, self.compute_dtype(AUTO))):
            name = str(dtype).removeprefix("torch.")
            yield f"norms, SwiGLU, RoPE and the head in {name}", kernels.checked_library(dtype)[1]
            if products.pays(dtype):
                yield f"matmul in {name}", products.checked_library(dtype)[1]

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def peak_flops(self, dtype: torch.dtype) -> float:
        """The better of our product and torch's, or a slow kernel would lower the bar that it is held to."""
        size, seconds = 768, []
        matrix = torch.ones(size, size, dtype=dtype, device=self.device)
        for linear in [self.kernels.linear, torch.nn.functional.linear] * 4:
            start = time.perf_counter()
            linear(matrix, matrix)
            seconds.append(time.perf_counter() - start)
        return 2 * size**3 / min(seconds)

    def release_memory(self) -> None:
        """Freed blocks already serve whichever role asks next."""

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    @contextmanager
    def copying_in_step(self) -> Iterator[None]:
        """Each takes half the cores. With all, either's idle threads would spin on the cores that the other needs."""
        threads = torch.get_num_threads()
        torch._C.set_num_threads(max(threads // 2, 1))  # vLLM disables the public name.
        try:
            yield
        finally:
            torch._C.set_num_threads(threads)

    def engine_setup(self, engine: str, needs: EngineNeeds) -> EngineSetup:
        return engines.setup(engine, needs, self.memory())

    def prepare_engine_process(self, engine: str) -> None:
        super().prepare_engine_process(engine)
        if engine == "sglang":
            engines.prepare_sglang()

    def finish_vllm_update(self, model: Any) -> None:
        engines.repack_experts(model)

    def running_megatron(self) -> AbstractContextManager[None]:
        return megatron.running()

    def attention(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        fused = attention.fused_attention(query, key, value, spans, options)
        return super().attention(query, key, value, spans, options) if fused is None else fused

    def frozen_linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        return products.frozen_linear(weight, bias)


def _keep_the_heap(expected_bytes: int) -> None:
    """glibc hands large blocks back to the kernel, which then zeroes them again, page by page, in every layer."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        return
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1), (_M_MXFAST, 0)):
        libc.mallopt(option, value)
    # Stretch the heap once and ask for huge pages on it. These are addresses only, until a tensor uses them.
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(expected_bytes)):
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(expected_bytes), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _cores() -> int:
    """Physical cores that this process may use."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores
