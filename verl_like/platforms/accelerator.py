"""`Accelerator`, the base of every platform whose device has a torch module like `torch.cuda`."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, final

import torch
from torch import Tensor

from verl_like.errors import ConfigError, describe_error
from verl_like.platforms.attention import (
    AttentionKernel,
    AttentionOptions,
    BlockSizes,
    VarlenMetadata,
    blocked_attention,
)
from verl_like.platforms.base import Platform
from verl_like.platforms.kernels import describe_mismatch, isolated_autograd

logger = logging.getLogger(__name__)

_MAX_RELATIVE_ERROR = 0.05
_PROBE_WINDOW = 24
_HALF_DTYPES = (torch.bfloat16, torch.float16)


class Accelerator(Platform):
    """A platform with a device of its own. A vendor's subclass need only set attributes: see vendor.py."""

    device_type: str  # `torch.<device_type>` is used as `torch.cuda` would be.
    ray_resource = "GPU"
    # Dense bfloat16 and float16 TFLOP/s. The first key that is in the device's name wins.
    peak_tflops: Mapping[str, float] = {}

    saturating_tokens = 16384
    max_micro_batch_scale = 4
    # Below it FSDP's all-gathers and reduce-scatters, which every micro-batch repeats, outlast the matmuls.
    min_training_tokens = 8192
    lm_head_chunk_numel = 2**26
    # A kernel launch takes as long as a small matmul, so blocks are few and large.
    attention_blocks = BlockSizes(max_queries=1024, max_pairs=2**23, bucket_multiples=(256, 512))
    # The CUDA context, CUDA graphs and NCCL buffers. An allowance, not a measurement.
    sleeping_engine_bytes = 3 * 2**30

    def __init__(self) -> None:
        self._device_index = 0
        self._selected_kernels: dict[tuple[object, ...], AttentionKernel | None] = {}

    def device_count(self) -> int:
        return self.device_module.device_count() if self.has_build("torch") else 0

    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        if not (num_devices := self.device_count()):
            raise ConfigError(f"trainer.device={self.name}, but torch sees none. Install its build, or set it to cpu.")
        # Ray hides the other workers' devices only if it knows this kind of device.
        self._device_index = local_rank % num_devices
        self.device_module.set_device(self.device)

    def has_bfloat16(self) -> bool:
        return self.device_module.is_bf16_supported()

    def memory(self) -> int:
        return self.device_module.get_device_properties(self.device).total_memory

    def peak_memory(self) -> int:
        return self.device_module.max_memory_allocated(self.device)

    def attention_kernels(self) -> Iterable[tuple[str, AttentionKernel]]:
        """Return named 16-bit implementations of `attention`, the best first. Each is checked before it is used."""
        return ()

    @property
    @final
    def device_module(self) -> Any:
        """The device's counterpart of `torch.cuda`."""
        return torch.get_device_module(self.device_type)

    @contextmanager
    def temporary_worker(self) -> Iterator[None]:
        if not self.device_count():  # `prepare_worker` will say so.
            yield
            return
        device = self.device_module.current_device()
        try:
            yield
        finally:
            with suppress(RuntimeError):  # After a failed kernel every call fails, and the first error matters.
                self.release_memory()
                self.device_module.set_device(device)

    @property
    @final
    def device(self) -> torch.device:
        return torch.device(self.device_type, self._device_index)

    @final
    def visible_device(self) -> str:
        listed = os.environ.get(self.visible_devices_variable or "")
        return listed.split(",")[self._device_index] if listed else str(self._device_index)

    @final
    def free_memory(self) -> int:
        return self.device_module.mem_get_info(self.device)[0]

    @final
    def device_name(self) -> str:
        return self.device_module.get_device_name(self.device)

    @final
    def peak_flops(self, dtype: torch.dtype) -> float | None:
        known = (tflops * 1e12 for name, tflops in self.peak_tflops.items() if name in self.device_name())
        return next(known, None) if dtype in _HALF_DTYPES else None

    def release_memory(self) -> None:
        self.device_module.empty_cache()

    def synchronize(self) -> None:
        self.device_module.synchronize()

    @final
    def dense_attention(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> Tensor:
        kernel = self._select_kernel(query, key, value, options)
        return (kernel or super().dense_attention)(query, key, value, varlen, options)

    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        """Check each attention kernel on today's models' heads: GQA, head_dim 64 and 128, and a sliding window."""
        if not self.has_bfloat16():
            return
        for name, kernel in self.attention_kernels():
            errors = []
            for head_dim, window in ((64, None), (128, None), (128, 4)):
                query = torch.empty(1, 4, head_dim, dtype=torch.bfloat16, device=self.device)
                key = value = query[:, :2]
                errors.append(self.check_attention_kernel(kernel, query, key, value, AttentionOptions(1.0, window)))
            yield name, next(filter(None, errors), None)

    def _select_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> AttentionKernel | None:
        """Return the first kernel that passes its check for these heads and options. The choice is cached."""
        if query.device.type != self.device_type or query.dtype not in _HALF_DTYPES:
            return None
        case = query.dtype, query.shape[1:], key.shape[1:], value.shape[1:], bool(options.window), options.softcap
        if case not in self._selected_kernels:
            failures = []
            selected = None
            for name, kernel in self.attention_kernels():
                if not (error := self.check_attention_kernel(kernel, query, key, value, options)):
                    selected = kernel
                    break
                failures.append(f"{name} ({error})")
            self._selected_kernels[case] = selected
            if failures:
                logger.warning("These kernels failed their check, so attention is slower: %s", "; ".join(failures))
        return self._selected_kernels[case]

    @final
    def check_attention_kernel(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> str | None:
        """Compare a kernel with `blocked_attention`, forward and backward, on a tiny input with these tensors' heads.

        Returns why it failed, or None.
        """
        varlen, generator = _build_probe(query.device), torch.Generator().manual_seed(0)
        shapes = [(sum(varlen.seqlens_q), *x.shape[1:]) for x in (query, key, value)]
        inputs = [torch.randn(shape, generator=generator, device="cpu").to(query) for shape in shapes]
        tiny_options = AttentionOptions(
            scale=query.shape[-1] ** -0.5,
            window=_PROBE_WINDOW if options.window else None,
            softcap=1.0 if options.softcap else None,
        )

        def compute_output_and_grads(attend: AttentionKernel, dtype: torch.dtype) -> list[Tensor]:
            leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
            output = attend(leaves[0], leaves[1], leaves[2], varlen, tiny_options)
            return [x.detach().float() for x in (output, *torch.autograd.grad(output.float().square().sum(), leaves))]

        try:
            with isolated_autograd():
                actual = compute_output_and_grads(kernel, query.dtype)
                expected = compute_output_and_grads(blocked_attention, torch.float)
        except Exception as error:  # Each library has its own way to say that it lacks this device or case.
            if self.is_out_of_memory(error):  # That says nothing of the kernel.
                raise
            return describe_error(error).splitlines()[0]
        return describe_mismatch(actual, expected, _MAX_RELATIVE_ERROR)


def _build_probe(device: torch.device) -> VarlenMetadata:
    """Two prompts, each long enough for its responses to share its keys. Only the last response outgrows the window."""
    seqlens_q: list[int] = []
    rows: list[list[int]] = []
    for lengths in ((17, 6, 5), (16, 7, 8, 48)):
        prompt: list[int] = []
        for length in lengths:
            rows.append([*prompt, *range(sum(seqlens_q), sum(seqlens_q) + length)])
            seqlens_q.append(length)
            prompt = prompt or rows[-1]
    key_index = torch.tensor([row for each in rows for row in each], device="cpu")
    return VarlenMetadata(seqlens_q, list(map(len, rows)), key_index, device)
