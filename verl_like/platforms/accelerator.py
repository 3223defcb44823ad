"""A platform whose device has a torch module like `torch.cuda`. A vendor's subclass need only name things."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from verl_like.errors import ConfigError, cause_of
from verl_like.platforms.attention import AttentionOptions, BlockSizes, Spans, blocked_attention
from verl_like.platforms.base import Platform

logger = logging.getLogger(__name__)

Kernel = Callable[[Tensor, Tensor, Tensor, Spans, AttentionOptions], Tensor]


class Accelerator(Platform):
    device_type: str
    ray_resource = "GPU"
    # Dense bfloat16 TFLOP/s. The first key that is in the device's name wins.
    peak_tflops: Mapping[str, float] = {}
    saturating_tokens = 16384
    # Below it FSDP's all-gathers and reduce-scatters, which every micro-batch repeats, outlast the matmuls.
    least_training_tokens = 8192
    head_chunk = 2**26
    # A launch takes as long as a small matmul, so there are few large blocks.
    attention_blocks = BlockSizes(most_queries=1024, pairs=2**23, similar=(256, 512))
    # Its context, CUDA graphs and NCCL buffers. An allowance, not a measurement.
    sleeping_engine_bytes = 3 * 2**30

    def __init__(self) -> None:
        self._index = 0
        self._chosen: dict[tuple[object, ...], Kernel | None] = {}

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.device_type)

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type, self._index)

    def device_count(self) -> int:
        return self.module.device_count() if self.has_build("torch") else 0

    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        if not (devices := self.device_count()):
            raise ConfigError(f"trainer.device={self.name}, but torch sees none. Install its build, or set it to cpu.")
        self._index = local_rank % devices  # Ray shows a worker only its own, of the kinds that Ray knows.
        self.module.set_device(self.device)

    def visible_device(self) -> str:
        listed = os.environ.get(self.visible_devices_variable or "")
        return listed.split(",")[self._index] if listed else str(self._index)

    def has_bfloat16(self) -> bool:
        return self.module.is_bf16_supported()

    def memory(self) -> int:
        return self.module.get_device_properties(self.device).total_memory

    def free_memory(self) -> int:
        return self.module.mem_get_info(self.device)[0]

    def device_name(self) -> str:
        return self.module.get_device_name(self.device)

    def peak_memory(self) -> int:
        return self.module.max_memory_allocated(self.device)

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        known = (tflops * 1e12 for name, tflops in self.peak_tflops.items() if name in self.device_name())
        return next(known, None) if dtype == torch.bfloat16 else None

    def release_memory(self) -> None:
        self.module.empty_cache()

    def synchronize(self) -> None:
        self.module.synchronize()

    def attention_kernels(self) -> Iterable[tuple[str, Kernel]]:
        """Named kernels for bfloat16, the best first. Each is checked before it is used."""
        return ()

    def attention(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        kernel = self.proven("attention", self.attention_kernels, query, key, value, options)
        return (kernel or super().attention)(query, key, value, spans, options)

    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        """On the heads of today's models: GQA of 64 and of 128, with and without a sliding window."""
        for name, kernel in self.attention_kernels() if self.has_bfloat16() else ():
            faults = []
            for size, window in ((64, None), (128, None), (128, 4)):
                query = torch.empty(1, 4, size, dtype=torch.bfloat16, device=self.device)
                faults.append(self.fault_of(kernel, query, query[:, :2], query[:, :2], AttentionOptions(1.0, window)))
            yield name, next(filter(None, faults), None)

    def proven(
        self,
        purpose: str,
        kernels: Callable[[], Iterable[tuple[str, Kernel]]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Kernel | None:
        """The first kernel that is right for these heads and options."""
        if query.device.type != self.device_type or query.dtype != torch.bfloat16:
            return None
        case = purpose, query.shape[1:], key.shape[1:], value.shape[1:], bool(options.window), options.softcap
        if case not in self._chosen:
            faults, chosen = [], None
            for name, kernel in kernels():
                if not (fault := self.fault_of(kernel, query, key, value, options)):
                    chosen = kernel
                    break
                faults.append(f"{name} ({fault})")
            self._chosen[case] = chosen
            if faults:
                logger.warning("These kernels failed their check, so attention is slower: %s", "; ".join(faults))
        return self._chosen[case]

    def fault_of(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> str | None:
        """Try a kernel, forward and backward, on a tiny input with the heads of the given one."""
        spans = Spans([5, 3], [5, 8], torch.tensor([*range(5), *range(8)], device=query.device))
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn((8, *x.shape[1:]), generator=generator, device="cpu").to(x) for x in (query, key, value)]
        tiny = AttentionOptions(query.shape[-1] ** -0.5, options.window and 4, options.softcap and 1.0)

        def results(run: Kernel, dtype: torch.dtype) -> list[Tensor]:
            leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
            output = run(leaves[0], leaves[1], leaves[2], spans, tiny)
            return [x.float() for x in (output, *torch.autograd.grad(output.float().square().sum(), leaves))]

        try:
            # Its own hooks, or a recomputed layer would count what the check saves, and miss it the second time.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
                pairs = zip(results(kernel, query.dtype), results(blocked_attention, torch.float), strict=True)
        except Exception as error:  # Each library has its own way to say that it lacks this device or case.
            if self.is_out_of_memory(error):  # That says nothing of the kernel.
                raise
            return cause_of(error).splitlines()[0]
        error_share = max(((got - right).norm() / right.norm()).nan_to_num(1).item() for got, right in pairs)
        return f"off by {error_share:.0%}" if error_share > 0.05 else None
