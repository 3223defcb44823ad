"""`Platform`, the interface to a kind of device. Its defaults work on any, through plain torch and host memory."""

import importlib
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError, describe_error
from verl_like.platforms import allocator, host_memory
from verl_like.platforms.attention import (
    AttentionOptions,
    BlockSizes,
    VarlenMetadata,
    blocked_attention,
    blocked_attention_with_lse,
    round_up,
)
from verl_like.platforms.attention_sinks import attention_with_sinks
from verl_like.platforms.engines import EngineRequirements, EngineSetup, build_accelerator_options
from verl_like.platforms.graphs import GraphPool
from verl_like.platforms.kernels import Kernels


@dataclass(frozen=True)
class Build:
    """A platform's own build of a library, such as torch-npu for torch, and how to load it."""

    package: str  # What to tell a user to install.
    imports: tuple[str, ...] = ()  # Modules to import, in this order, before the library is used.
    environment: Mapping[str, str] = field(default_factory=dict)  # Defaults of variables, set before those imports.


_DEFAULT_BUILDS = {
    "megatron": Build("verl-like's megatron extra", ("megatron.core",)),
    "transformer_engine": Build("transformer-engine", ("transformer_engine.pytorch",)),
}
# The CPU allocator raises a plain RuntimeError, so only its message tells.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


class Platform(ABC):
    """A kind of device: its memory, collectives, kernels, and what Megatron and the rollout engines need on it.

    A vendor's subclass may override only what vendor.py lists, which the first section of attributes and the first
    section of methods hold. The rest is internal: it is `final`, or overridden by built-in platforms alone.
    """

    # Attributes that a vendor may set.

    name: str
    collective_backend: str  # As `init_process_group` takes it.
    # The Ray resource that each worker reserves one of. With None, workers share the cores, and may outnumber them.
    ray_resource: str | None = None
    # The variable that limits which devices a process sees.
    visible_devices_variable: str | None = None
    # Variables that a worker's process must start with.
    worker_environment: Mapping[str, str] = {}
    # Further variables for a worker that has a Megatron role.
    megatron_environment: Mapping[str, str] = {}
    # The platform's own builds of torch, megatron, transformer_engine, vllm and sglang, where it has them.
    builds: Mapping[str, Build] = {}
    has_fused_adamw = True

    # Internal attributes.

    kernels = Kernels()
    attention_blocks = BlockSizes()
    # A micro-batch of this many tokens keeps the device busy; a larger one only takes memory.
    saturating_tokens: int
    # The most that a role may multiply that by, if it saves no activations or gathers its weights for each micro-batch.
    max_micro_batch_scale = 1
    # Whether `use_torch_compile=auto` compiles the trainer's decoder layers.
    compiles_layers = False
    # Activation recomputation costs less than training on micro-batches of fewer tokens than this.
    min_training_tokens = 0
    # The largest fraction of device memory that activations may take, however much the roles leave free.
    max_activation_fraction = 1.0
    # The fixed cost of a decode step, in tokens. Speculative decoding uses it to decide when a draft pays.
    decode_overhead_tokens = 256
    # The number of logits that the chunked LM head holds at once.
    lm_head_chunk_numel: int
    # Device memory that a worker takes before it has a model.
    process_overhead_bytes = 0
    # Device memory that a rollout engine's process keeps while it sleeps.
    sleeping_engine_bytes = 0
    # Whether the IPC buffers of weight sync are kept between syncs. In host memory, fresh pages cost more than a copy.
    keeps_shared_buffers = True

    # Methods that a vendor may override.

    @abstractmethod
    def device_count(self) -> int:
        """Return the number of devices that this process sees, which is the default number of workers on a node."""

    @abstractmethod
    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        """Set up this process before it loads a model."""

    @abstractmethod
    def has_bfloat16(self) -> bool:
        """Whether bfloat16 runs natively."""

    @abstractmethod
    def memory(self) -> int:
        """Return this worker's total device memory in bytes. Unlike free memory, it is the same on every run."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Return the most bytes of device memory that this worker has held."""

    def process_group(
        self, store: dist.Store, rank: int, world_size: int, timeout: timedelta
    ) -> tuple[Any, torch.device]:
        """Create a process group apart from the default one. Returns it and the device whose tensors it takes."""
        return dist.ProcessGroupGloo(store, rank, world_size, timeout), torch.device("cpu")

    def running_megatron(self) -> AbstractContextManager[None]:
        """Return the context manager that wraps every call into Megatron-Core."""
        return nullcontext()

    def engine_setup(self, engine: str, needs: EngineRequirements) -> EngineSetup:
        """Return the options and environment variables with which a rollout engine's process starts."""
        # The allocator behind an engine's sleep mode cannot be combined with torch's expandable segments.
        environment = dict.fromkeys(allocator.VARIABLES, "")
        # Ray may have named this worker's one device under either variable.
        for variable in filter(None, {self.visible_devices_variable, "CUDA_VISIBLE_DEVICES"}):
            if variable == self.visible_devices_variable or variable in os.environ:
                environment[variable] = ",".join(needs.devices)
        return EngineSetup(build_accelerator_options(engine, needs), environment)

    def prepare_engine_process(self, engine: str) -> None:
        """Set up one of a rollout engine's processes, before the engine is imported."""
        self.load_build(engine)

    # Internal: the device and its memory.

    @property
    def is_cpu(self) -> bool:
        """Whether workers compute on the CPU, so that device memory is the host's memory, which they all share."""
        return False

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This worker's device."""

    @abstractmethod
    def peak_flops(self, dtype: torch.dtype) -> float | None:
        """Return this worker's peak matmul FLOP/s, if known."""

    @abstractmethod
    def release_memory(self) -> None:
        """Return cached, unused memory to the device, as `torch.cuda.empty_cache` does."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the device's queued work."""

    def device_name(self) -> str:
        """Return the product name of this worker's device."""
        return self.name

    def visible_device(self) -> str:
        """Return this worker's device as a child process must name it in `visible_devices_variable`."""
        return "0"

    def diagnose_unusable_device(self) -> str | None:
        """Return the cause and the remedy if this machine has such a device and torch cannot use it."""
        return None

    def free_memory(self) -> int:
        """Return the bytes of device memory that no process holds at this moment."""
        return self.memory()

    def pin_host_memory(self, region: mmap.mmap) -> None:  # noqa: B027
        """Page-lock a region of host memory for as long as it lives, so that copies to and from the device are fast."""

    @final
    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether an error means that the device or the host ran out of memory."""
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)

    @final
    def compute_dtype(self, name: str) -> torch.dtype:
        """Return the dtype that a config names. `auto` is bfloat16 where that runs natively, and else float32."""
        if name == AUTO:
            return torch.bfloat16 if self.has_bfloat16() else torch.float32
        return getattr(torch, name)

    # Internal: kernels.

    def has_native_matmul(self, dtype: torch.dtype) -> bool:
        """Whether the device has instructions for matmuls in this dtype."""
        return dtype != torch.bfloat16 or self.has_bfloat16()

    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """Return the context manager that wraps a trainer's forward and backward passes in this dtype."""
        return nullcontext()

    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        """Yield each fast kernel's name, with the reason if it does not run or match its reference, and else None."""
        return iter(())

    @final
    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> Tensor:
        """Compute variable-length causal attention over packed sequences, with the mask aligned bottom-right.

        `query` and the result are `[num_tokens, num_heads, head_dim]`, and `key` and `value` are
        `[num_kv_tokens, num_kv_heads, head_dim]`. Under MLA, `value` and the result have another head_dim.
        """
        if options.selected_keys is not None:  # No fused kernel takes a selection of keys.
            return Platform.dense_attention(self, query, key, value, varlen, options)
        if options.chunk_size:
            varlen, options = varlen.split_into_chunks(options.chunk_size), replace(options, chunk_size=None)
        if options.sinks is not None:
            return attention_with_sinks(self, query, key, value, varlen, options)
        return self.dense_attention(query, key, value, varlen, options)

    def dense_attention(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> Tensor:
        """Compute `attention` by the best kernel, for options that have only a scale, a window and a soft cap."""
        return blocked_attention(
            query, key, value, varlen, options, sizes=self.attention_blocks, softmax=self.kernels.causal_softmax
        )

    def attention_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Compute `attention` to one KV block, and its log-sum-exp, `[num_tokens, num_heads]`.

        Ring attention merges the blocks' outputs by their log-sum-exp. The options are those of `dense_attention`.
        """
        return blocked_attention_with_lse(query, key, value, varlen, options, sizes=self.attention_blocks)

    def attention_with_lse_backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        varlen: VarlenMetadata,
        options: AttentionOptions,
        *merged: Tensor,
    ) -> tuple[Tensor, ...]:
        """Compute one KV block's part of the gradients of `query`, `key` and `value`.

        `merged` is the output over all blocks, its log-sum-exp and its gradient.
        """
        output, lse, grad_output = (tensor.float() for tensor in merged)
        with torch.enable_grad():
            query, key, value = (tensor.detach().float().requires_grad_() for tensor in (query, key, value))
            block_output, block_lse = blocked_attention_with_lse(
                query, key, value, varlen, options, sizes=self.attention_blocks
            )
            # It has the merged output's derivative with respect to this block.
            surrogate = (block_lse - lse).exp()[..., None] * (block_output - output)
        return torch.autograd.grad(surrogate, (query, key, value), grad_output)

    def prepack_linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """Return a faster `F.linear` for decoding, with the weight packed once, or None. The weight must not change."""
        return None

    def create_graph_pool(self) -> GraphPool | None:
        """Create a pool of graphs for decoding, or return None if the platform has no graphs."""
        return None

    def graph_size(self, num_tokens: int) -> int:
        """Return the number of tokens to which a graph pads a decode batch.

        Every weight update invalidates the graphs, so there are few sizes: powers of two, then multiples of 256.
        """
        return min(max(2 ** (num_tokens - 1).bit_length(), 8), round_up(num_tokens, 256))

    # Internal: weight sync to a colocated engine.

    def create_shared_buffer(self, num_bytes: int) -> tuple[Tensor, Any]:
        """Allocate a uint8 buffer for IPC. Returns it and a picklable handle by which another process opens it."""
        return host_memory.create_shared_buffer(num_bytes)

    def open_shared_buffer(self, handle: Any) -> Tensor:
        """Map another process's IPC buffer into this one."""
        return host_memory.open_shared_buffer(handle)

    def ipc_copy_context(self) -> AbstractContextManager[None]:
        """Return the context manager that both sides hold while one fills IPC buffers and the other drains them."""
        return nullcontext()

    def finish_vllm_update(self, model: Any) -> None:  # noqa: B027
        """Post-process a vLLM rank's model once it has loaded new weights."""

    # Internal: the calling process.

    @contextmanager
    def temporary_worker(self) -> Iterator[None]:
        """Let this process be a worker within the block. Then undo `prepare_worker`, and give back the freed memory."""
        yield

    # Internal: libraries.

    @final
    def load_build(self, library: str) -> None:
        """Import the platform's build of a library, or raise a ConfigError that names the package to install."""
        build = self.builds.get(library) or _DEFAULT_BUILDS.get(library) or Build(library)
        for name, value in build.environment.items():
            os.environ.setdefault(name, value)
        try:
            for module in build.imports:
                importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as error:
            raise ConfigError(
                f"{library} on {self.name} needs {build.package}. Install it. ({describe_error(error)})"
            ) from None

    @final
    def has_build(self, library: str) -> bool:
        """Whether the platform's build of a library loads."""
        try:
            self.load_build(library)
        except ConfigError:
            return False
        return True
