"""NVIDIA's GPUs, and AMD's, which torch also calls cuda."""

import logging
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.config.keys import AUTO
from verl_like.platforms import allocator, flash
from verl_like.platforms.accelerator import Accelerator, Kernel
from verl_like.platforms.attention import AttentionOptions, Spans
from verl_like.platforms.graphs import GraphPool
from verl_like.platforms.triton import TritonKernels

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_warn_once = cache(logger.warning)


class CUDA(Accelerator):
    name = device_type = "cuda"
    collective_backend = "cpu:gloo,cuda:nccl"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    peak_tflops: Mapping[str, float] = {
        **{"B200": 2250, "H200": 989, "H100 PCIe": 756, "H100": 989, "H800": 989, "H20": 148},
        **{"A100": 312, "A800": 312, "L40S": 362},
    }
    keeps_shared_buffers = False
    kernels: TritonKernels = TritonKernels()
    # With one queue a tensor-parallel collective starts before the matmul that hides it. FSDP's overlap needs several.
    megatron_environment: Mapping[str, str] = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    # Unless the user has said. Without them, micro-batches of changing length fragment the memory.
    expands_segments = True

    def device_count(self) -> int:
        return torch.cuda.device_count() if bool(torch.version.hip) == (self.name == "rocm") else 0

    def unusable_device(self) -> str | None:
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if self.name != "cuda" or is_hidden or torch.cuda.is_available() or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
            return None
        if not torch.version.cuda:
            return f"There is an NVIDIA GPU, but torch {torch.__version__} has no CUDA. Install its CUDA build."
        return (
            f"There is an NVIDIA GPU, but torch's CUDA {torch.version.cuda} does not start on it. Upgrade the driver, "
            "or install a torch for the CUDA version that nvidia-smi shows."
        )

    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        super().prepare_worker(workers_on_node, local_rank)
        if self.expands_segments and allocator.expandable_segments() is None:
            allocator.set_expandable_segments(True)

    def has_bfloat16(self) -> bool:
        return self.module.is_bf16_supported(including_emulation=False)

    def release_memory(self) -> None:
        self.module.ipc_collect()
        self.module.empty_cache()

    def synchronize(self) -> None:
        self.module.synchronize(self.device)

    def pin(self, region: mmap.mmap) -> None:
        """In place. Torch's own pinned memory comes in powers of two, and is never given back."""
        runtime, address = self.module.cudart(), torch.frombuffer(region, dtype=torch.uint8).data_ptr()
        if not (status := int(runtime.cudaHostRegister(address, len(region), 0))):
            weakref.finalize(region, runtime.cudaHostUnregister, address).atexit = False
            return
        with suppress(RuntimeError):  # The next launch would report that error as its own.
            torch.ones(1, device=self.device)
        _warn_once("Host memory could not be pinned (CUDA error %d), so offloading is slower.", status)

    def graph_pool(self) -> GraphPool | None:
        return GraphPool(self.device)

    def process_group(self, store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> tuple[Any, torch.device]:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, ranks, options), self.device

    def shared_buffer(self, size: int) -> tuple[Tensor, Any]:
        if allocator.expandable_segments():  # A fixed segment cannot use what the expandable ones have cached.
            self.release_memory()
        with allocator.fixed_segments():
            buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        return buffer, (self._uuid(self._index), buffer.untyped_storage()._share_cuda_()[1:])

    def open_shared_buffer(self, handle: Any) -> Tensor:
        """Its GPU becomes this process's device. It has another index here, where a whole replica's are visible."""
        self.module.init()
        uuid, fields = handle
        candidates = self.module.current_device(), *range(self.module.device_count())
        if (index := next((each for each in candidates if self._uuid(each) == uuid), None)) is None:
            raise RuntimeError(f"the trainer's GPU {uuid} is not among those that the engine sees")
        self._index, storage = index, torch.UntypedStorage._new_shared_cuda(index, *fields)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def _uuid(self, index: int) -> str:
        return str(self.module.get_device_properties(index).uuid)

    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        yield from super().check_kernels()
        yield from self.kernels.check(self.device, self.compute_dtype(AUTO))

    def attention_kernels(self) -> Iterable[tuple[str, Kernel]]:
        return flash.kernels()

    def partial_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        run = flash.forward if self._torchs_kernel_works(query, key, value, options) else super().partial_attention
        return run(query, key, value, spans, options)

    def partial_attention_gradients(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions, *whole: Tensor
    ) -> tuple[Tensor, ...]:
        if self._torchs_kernel_works(query, key, value, options):
            return flash.backward(query, key, value, spans, options, *whole)
        return super().partial_attention_gradients(query, key, value, spans, options, *whole)

    def _torchs_kernel_works(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
        kernels = [("torch's flash attention", flash.torch_attention)]
        return bool(self.proven("ring", lambda: kernels, query, key, value, options))


class ROCm(CUDA):
    name = "rocm"
    visible_devices_variable = "HIP_VISIBLE_DEVICES"
    megatron_environment: Mapping[str, str] = {}
    expands_segments = False  # Not every release of ROCm has them.
    peak_tflops: Mapping[str, float] = {"MI355X": 2500, "MI350X": 2300, "MI325X": 1307, "MI300X": 1307, "MI250X": 191}
