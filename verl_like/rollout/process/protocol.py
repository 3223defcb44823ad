"""The messages between a worker and its engine's process, and the interface that each engine's adapter implements.

The messages travel over a socket that only those two processes hold.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from verl_like.errors import ConfigError
from verl_like.rollout.requests import FinishReason, SamplingParams

# Holds "PLATFORM ENGINE". The processes that an engine starts inherit it.
ENGINE_VARIABLE = "VERL_LIKE_ENGINE"


class EngineOutput(NamedTuple):
    """A sampled response, as an engine's process returns it."""

    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    prefilled: int = 0  # Only the built-in engine counts these.
    routed_experts: tuple[Any, ...] = ()  # NumPy arrays, as `Generation` has them, but of any dtype and order.
    # The tokens through the one that completes a stop string, where that aborted the request. It may have a few more.
    stop_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class MultiNodeOptions:
    """One node's place in a replica that spans several. Only node 0's engine is called, and the others follow it."""

    num_nodes: int
    node_rank: int
    master_address: str
    master_port: int


@dataclass(frozen=True)
class ImageOptions:
    """Where the engine finds images, and how its processor prepares them."""

    store_directory: Path
    processor_kwargs: dict[str, Any]


@dataclass(frozen=True)
class LoRAOptions:
    """The shape of the LoRA adapters that the engine will be sent. It then loads the base model itself."""

    rank: int
    target_modules: list[str]


@dataclass(frozen=True)
class SpeculativeOptions:
    """The settings of n-gram speculative decoding."""

    max_draft_tokens: int
    min_acceptance: float | str  # Only the built-in engine reads it.


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """Everything that an engine's process needs to start, as plain data that any Python environment can unpickle."""

    engine: str
    platform: str
    model: str
    trust_remote_code: bool
    dtype: str
    max_num_seqs: int
    gpu_memory_utilization: float
    max_model_len: int
    weight_sockets: list[str]  # The address of each tensor-parallel rank's `IpcWeightSender`.
    engine_kwargs: dict[str, Any]  # The platform's and the user's, in the engine's own names.
    multi_node: MultiNodeOptions | None = None
    model_overrides: dict[str, Any] = field(default_factory=dict)
    images: ImageOptions | None = None
    lora: LoRAOptions | None = None
    speculation: SpeculativeOptions | None = None
    per_request_seed: bool = True
    revision: str | None = None
    returns_routed_experts: bool = False

    @property
    def tp_size(self) -> int:
        """The number of tensor-parallel ranks, over all nodes."""
        return len(self.weight_sockets)

    def merge_arguments(self, fixed: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """Merge the engine constructor's arguments. `engine_kwargs` may override `defaults`, but not `fixed`.

        Training depends on the fixed ones.
        """
        for name in fixed.keys() & self.engine_kwargs.keys():
            if self.engine_kwargs[name] != fixed[name]:
                raise ConfigError(f"rollout.engine_kwargs.{self.engine}.{name} must stay {fixed[name]}. Remove it.")
        return defaults | self.engine_kwargs | fixed


@dataclass(frozen=True, kw_only=True)
class MultiModalInputs:
    """A prompt's images, in the engine's `image_format`: files that it processes itself, or the processor's outputs."""

    files: list[Path] = field(default_factory=list)
    # With files: the prompt with one placeholder for each image, which the engine expands.
    placeholder_prompt_ids: list[int] = field(default_factory=list)
    processor_outputs: dict[str, Any] = field(default_factory=dict)  # NumPy arrays, such as `pixel_values`.


class EngineAdapter(Protocol):
    """One inference library behind the calls of `RolloutEngine`. It is built from the launch config, in its process.

    The server aborts every request before it calls `load_weights`, `load_lora`, `reset_prefix_cache` or `sleep`.
    """

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], params: SamplingParams, images: MultiModalInputs | None
    ) -> EngineOutput:
        """Sample one response. Cancelling the call aborts its request."""

    async def score(self, request_id: str, token_ids: Sequence[int]) -> list[float]:
        """Return the log-prob of each token after the first."""

    async def score_top1(self, request_id: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        """Return the top-1 token id and its log-prob at each position after the first."""

    async def abort(self, request_ids: list[str]) -> None:
        """Make these requests, which are all that are in flight, return the tokens that they have so far."""

    async def load_weights(self) -> None:
        """Wake the weights' memory, have each rank receive an update from its socket, and reset the prefix cache."""

    async def load_lora(self, directory: Path) -> None:
        """Wake the weights' memory, replace the LoRA adapter, and reset the prefix cache.

        The directory has a new name each time.
        """

    async def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Only the built-in engine is asked to."""

    async def wake(self) -> None:
        """Take back all the device memory that `sleep` freed."""

    async def sleep(self) -> None:
        """Free the device memory of the weights and the KV cache."""

    def has_died(self) -> bool:
        """Whether one of the engine's other processes has died."""


def kill_process_group(group_id: int) -> None:
    """Kill a process group, its leader last. Python's resource tracker is spared, to free the group's shared memory."""
    for process in sorted(psutil.process_iter(), key=lambda process: process.pid == group_id):
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group_id and "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
