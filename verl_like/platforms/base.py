"""What a platform provides. The defaults work on any device, through plain torch and the host's memory."""

import importlib
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError, cause_of
from verl_like.platforms import allocator, host_memory
from verl_like.platforms.attention import AttentionOptions, BlockSizes, Spans, blocked_attention, normalized_attention
from verl_like.platforms.engines import EngineNeeds, EngineSetup, accelerator_options
from verl_like.platforms.graphs import GraphPool
from verl_like.platforms.kernels import Kernels


@dataclass(frozen=True)
class Build:
    """A library as it is built for a platform."""

    package: str  # What to tell a user to install.
    imports: tuple[str, ...] = ()  # Imported in this order before the library is used,
    environment: Mapping[str, str] = field(default_factory=dict)  # once these are set.


_USUAL_BUILDS = {
    "megatron": Build("verl-like's megatron extra", ("megatron.core",)),
    "transformer_engine": Build("transformer-engine", ("transformer_engine.pytorch",)),
}


class Platform(ABC):
    name: str
    collective_backend: str
    # What a worker reserves one of from Ray. With None, workers share the cores, and may outnumber them.
    ray_resource: str | None = None
    # The variable that limits which devices a process sees.
    visible_devices_variable: str | None = None
    # Variables that a worker's process must start with.
    worker_environment: Mapping[str, str] = {}
    # And those that it must start with if one of its roles runs on Megatron.
    megatron_environment: Mapping[str, str] = {}
    # Its own builds of torch, megatron, transformer_engine, vllm and sglang, where it has them.
    builds: Mapping[str, Build] = {}
    # A micro-batch of this many tokens keeps the device busy; a larger one only takes memory.
    saturating_tokens: int
    # Recomputing activations costs less than training on micro-batches of fewer tokens than this would.
    least_training_tokens = 0
    # Of its memory, the most that activations may take, however much the roles leave.
    activation_share = 1.0
    attention_blocks = BlockSizes()
    # A decoding pass costs as much as this many further tokens in it would. It says when a draft pays.
    decoding_overhead = 256
    # Logits that the chunked head holds at once.
    head_chunk: int
    # Of its memory, what a worker takes before it has a model.
    process_bytes = 0
    # And what an engine's process keeps of it while it sleeps.
    sleeping_engine_bytes = 0
    has_fused_adamw = True
    kernels = Kernels()
    # Whether the buffers that carry weights to an engine last between updates. Fresh pages cost more than a copy.
    keeps_shared_buffers = True

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This worker's device."""

    @abstractmethod
    def device_count(self) -> int:
        """Devices that this process sees, and the default number of workers on a node."""

    @abstractmethod
    def prepare_worker(self, workers_on_node: int, local_rank: int = 0) -> None:
        """Set up this process before it loads a model."""

    @abstractmethod
    def has_bfloat16(self) -> bool:
        """Whether bfloat16 runs natively."""

    @abstractmethod
    def memory(self) -> int:
        """Bytes of device memory for this worker. Capacity, not what is free, so that it is the same on every run."""

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes that this worker has held."""

    @abstractmethod
    def peak_flops(self, dtype: torch.dtype) -> float | None:
        """Of this worker's matrix products, if known."""

    @abstractmethod
    def release_memory(self) -> None:
        """Return cached, unused memory to the device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the device's queued work."""

    def device_name(self) -> str:
        """The model of this worker's device."""
        return self.name

    def unusable_device(self) -> str | None:
        """If this machine has such a device and torch cannot use it: that, and the remedy."""
        return None

    def free_memory(self) -> int:
        """Bytes of the device that no process holds at this moment."""
        return self.memory()

    def pin(self, region: mmap.mmap) -> None:  # noqa: B027
        """Page-lock host memory for as long as it lives, so that copies to and from the device are fast."""

    def check_kernels(self) -> Iterator[tuple[str, str | None]]:
        """Each fast kernel's name, and its fault if it does not run or does not match its reference."""
        return iter(())

    def is_out_of_memory(self, error: Exception) -> bool:
        words = ("out of memory", "can't allocate memory", "not enough memory")  # The host's allocator has no type.
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)

    def compute_dtype(self, name: str) -> torch.dtype:
        if name == AUTO:
            return torch.bfloat16 if self.has_bfloat16() else torch.float32
        return getattr(torch, name)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        """Variable-length causal attention over [tokens, heads, size], aligned bottom-right."""
        return blocked_attention(
            query, key, value, spans, options, self.attention_blocks, softmax=self.kernels.causal_softmax
        )

    def partial_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Attention to some of the keys, with the log of each softmax's sum, by which the parts are merged."""
        return normalized_attention(query, key, value, spans, options, self.attention_blocks)

    def partial_attention_gradients(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions, *whole: Tensor
    ) -> tuple[Tensor, ...]:
        """That part's, given the merged output, its log sums and its gradient."""
        output, normalizer, grad = (tensor.float() for tensor in whole)
        with torch.enable_grad():
            leaves = [tensor.detach().float().requires_grad_() for tensor in (query, key, value)]
            share, own = normalized_attention(leaves[0], leaves[1], leaves[2], spans, options, self.attention_blocks)
            merged = (own - normalizer).exp()[..., None] * (share - output)
        return torch.autograd.grad(merged, leaves, grad)

    def frozen_linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """A faster linear map for decoding with weights that will not change, if there is one."""
        return None

    def graph_pool(self) -> GraphPool | None:
        """For decoding with CUDA graphs, if it has them."""
        return None

    def process_group(self, store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> tuple[Any, torch.device]:
        """A collective apart from the process's default one, and the device whose tensors it takes."""
        return dist.ProcessGroupGloo(store, rank, ranks, timeout), torch.device("cpu")

    def shared_buffer(self, size: int) -> tuple[Tensor, Any]:
        """Bytes, and a picklable handle by which another process can open them."""
        return host_memory.shared_buffer(size)

    def open_shared_buffer(self, handle: Any) -> Tensor:
        return host_memory.open_shared_buffer(handle)

    def copying_in_step(self) -> AbstractContextManager[None]:
        """While one process fills shared buffers and another empties them."""
        return nullcontext()

    def visible_device(self) -> str:
        """This worker's device, as a child process must name it."""
        return "0"

    def load_build(self, library: str) -> None:
        build = self.builds.get(library) or _USUAL_BUILDS.get(library) or Build(library)
        for name, value in build.environment.items():
            os.environ.setdefault(name, value)
        try:
            for module in build.imports:
                importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as error:
            raise ConfigError(
                f"{library} on {self.name} needs {build.package}. Install it. ({cause_of(error)})"
            ) from None

    def has_build(self, library: str) -> bool:
        try:
            self.load_build(library)
        except ConfigError:
            return False
        return True

    def running_megatron(self) -> AbstractContextManager[None]:
        """Every call into Megatron-Core is made inside this."""
        return nullcontext()

    def engine_setup(self, engine: str, needs: EngineNeeds) -> EngineSetup:
        # An engine's allocator for sleeping cannot be combined with torch's expandable segments.
        environment = dict.fromkeys(allocator.VARIABLES, "")
        # Ray may have named this worker's one device under either variable.
        for variable in filter(None, {self.visible_devices_variable, "CUDA_VISIBLE_DEVICES"}):
            if variable == self.visible_devices_variable or variable in os.environ:
                environment[variable] = ",".join(needs.devices)
        return EngineSetup(accelerator_options(engine, needs), environment)

    def prepare_engine_process(self, engine: str) -> None:
        """Runs in each of an engine's processes, before the engine is imported."""
        self.load_build(engine)

    def finish_vllm_update(self, model: Any) -> None:  # noqa: B027
        """Runs in each of vLLM's ranks, once it has finished with new weights."""
