"""The platforms of NVIDIA's GPUs and of AMD's, which torch also calls cuda."""

import logging
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.compat.torch import export_cuda_ipc_handle, open_cuda_ipc_handle, set_collective_timeout
from verl_like.config.keys import AUTO
from verl_like.platforms import allocator, flash
from verl_like.platforms.accelerator import Accelerator
from verl_like.platforms.attention import AttentionKernel, AttentionOptions, VarlenMetadata
from verl_like.platforms.graphs import CUDAGraphPool
from verl_like.platforms.triton import TritonKernels
from verl_like.rpc.environment import override_environment

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_warn_once = cache(logger.warning)
# A group that is built under this aborts itself when it loses a peer, and does not end the process.
_CLEAN_UP_ONLY = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}


class CUDA(Accelerator):
    """NVIDIA's GPUs: NCCL, flash attention, Triton kernels, CUDA graphs and CUDA IPC."""

    name = device_type = "cuda"
    collective_backend = "cpu:gloo,cuda:nccl"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    peak_tflops: Mapping[str, float] = {
        "B200": 2250,
        "H200": 989,
        "H100 PCIe": 756,
        "H100": 989,
        "H800": 989,
        "H20": 148,
        "A100": 312,
        "A800": 312,
        "L40S": 362,
    }
    keeps_shared_buffers = False
    compiles_layers = True
    kernels: TritonKernels = TritonKernels()
    # With one queue a tensor-parallel collective starts before the matmul that hides it. FSDP's overlap needs several.
    megatron_environment: Mapping[str, str] = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    # The default, if the user has not chosen. Without them, micro-batches of changing length fragment the memory.
    uses_expandable_segments = True

    def device_count(self) -> int:
        is_own_build = bool(torch.version.hip) == (self.name == "rocm")
        return torch.cuda.device_count() if is_own_build else 0

    @final
    def diagnose_unusable_device(self) -> str | None:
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
        if self.uses_expandable_segments and allocator.get_expandable_segments() is None:
            allocator.set_expandable_segments(True)

    @final
    @contextmanager
    def temporary_worker(self) -> Iterator[None]:
        with allocator.restore_settings(), super().temporary_worker():
            yield

    def has_bfloat16(self) -> bool:
        return self.device_module.is_bf16_supported(including_emulation=False)

    @final
    def release_memory(self) -> None:
        self.device_module.ipc_collect()
        self.device_module.empty_cache()

    @final
    def synchronize(self) -> None:
        self.device_module.synchronize(self.device)

    @final
    def pin_host_memory(self, region: mmap.mmap) -> None:
        """Pin the region in place. Torch's own pinned memory comes in powers of two, and is never given back."""
        cudart = self.device_module.cudart()
        address = torch.frombuffer(region, dtype=torch.uint8).data_ptr()
        if not (status := int(cudart.cudaHostRegister(address, len(region), 0))):
            weakref.finalize(region, cudart.cudaHostUnregister, address).atexit = False
            return
        with suppress(RuntimeError):  # Clear the error, or the next kernel launch would report it as its own.
            torch.ones(1, device=self.device)
        _warn_once("Host memory could not be pinned (CUDA error %d), so offloading is slower.", status)

    @final
    def create_graph_pool(self) -> CUDAGraphPool | None:
        return CUDAGraphPool(self.device)

    def process_group(
        self, store: dist.Store, rank: int, world_size: int, timeout: timedelta
    ) -> tuple[Any, torch.device]:
        options = dist.ProcessGroupNCCL.Options()
        set_collective_timeout(options, timeout)
        with override_environment(_CLEAN_UP_ONLY):
            return dist.ProcessGroupNCCL(store, rank, world_size, options), self.device

    @final
    def create_shared_buffer(self, num_bytes: int) -> tuple[Tensor, Any]:
        if allocator.get_expandable_segments():  # A fixed segment cannot use what the expandable ones have cached.
            self.release_memory()
        with allocator.disable_expandable_segments():
            buffer = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        return buffer, (self._get_uuid(self._device_index), export_cuda_ipc_handle(buffer.untyped_storage()))

    @final
    def open_shared_buffer(self, handle: Any) -> Tensor:
        """Open a CUDA IPC buffer, and make its GPU this process's device.

        The GPU is found by UUID: it has another index here, where all of a replica's GPUs are visible.
        """
        self.device_module.init()
        uuid, ipc_handle = handle
        candidates = self.device_module.current_device(), *range(self.device_module.device_count())
        index = next((candidate for candidate in candidates if self._get_uuid(candidate) == uuid), None)
        if index is None:
            raise RuntimeError(f"the trainer's GPU {uuid} is not among those that the engine sees")
        storage = open_cuda_ipc_handle(ipc_handle, index)
        self._device_index = index
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def _get_uuid(self, index: int) -> str:
        return str(self.device_module.get_device_properties(index).uuid)

    @final
    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        yield from super().check_kernels()
        yield from self.kernels.check(self.device, self.compute_dtype(AUTO))

    def attention_kernels(self) -> Iterable[tuple[str, AttentionKernel]]:
        return flash.find_kernels()

    @final
    def attention_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        if kernel := self._select_flash_kernel(query, key, value, options):
            return kernel.forward(query, key, value, varlen, options)
        return super().attention_with_lse(query, key, value, varlen, options)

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
        if kernel := self._select_flash_kernel(query, key, value, options):
            return kernel.backward(query, key, value, varlen, options, *merged)
        return super().attention_with_lse_backward(query, key, value, varlen, options, *merged)

    def _select_flash_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> flash.FlashKernel | None:
        kernel = self._select_kernel(query, key, value, options)
        return kernel if isinstance(kernel, flash.FlashKernel) else None


class ROCm(CUDA):
    """AMD's GPUs, through torch's ROCm build."""

    name = "rocm"
    visible_devices_variable = "HIP_VISIBLE_DEVICES"
    megatron_environment: Mapping[str, str] = {}
    uses_expandable_segments = False  # Not every release of ROCm has them.
    peak_tflops: Mapping[str, float] = {"MI355X": 2500, "MI350X": 2300, "MI325X": 1307, "MI300X": 1307, "MI250X": 191}
