"""What a worker and its engine's process say to each other, over a socket that only they hold."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import psutil

from verl_like.errors import ConfigError
from verl_like.rollout.requests import FinishReason, SamplingParams

# Holds "platform engine". An engine's own children inherit it.
ENGINE_VARIABLE = "VERL_LIKE_ENGINE"

Answer = tuple[list[int], list[float], FinishReason]


@dataclass(frozen=True)
class Span:
    """The nodes of a replica. Only the first one's engine is called; the others follow it."""

    nodes: int = 1
    rank: int = 0
    address: str = ""  # Where they meet.
    port: int = 0


@dataclass(frozen=True)
class Launch:
    engine: str
    platform: str
    model: str
    trust_remote_code: bool
    dtype: str
    max_num_seqs: int
    memory_share: float
    longest_sequence: int
    outlets: list[str]  # Where each tensor-parallel rank fetches its weights.
    options: dict[str, Any]
    span: Span = Span()
    model_overrides: dict[str, Any] = field(default_factory=dict)
    images: tuple[str, dict[str, Any]] | None = None  # The store's directory, and the processor's options.
    lora: tuple[int, list[str]] | None = None  # The adapter's rank and layers. The engine then loads the base itself.
    speculation: tuple[int, float | str] | None = None  # The most tokens in a draft, and hf's least acceptance.
    per_request_seed: bool = True
    revision: str | None = None

    def arguments(self, fixed: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """For the engine's constructor. The options may change `defaults`; training depends on `fixed`."""
        for name in fixed.keys() & self.options.keys():
            if self.options[name] != fixed[name]:
                raise ConfigError(f"rollout.engine_kwargs.{self.engine}.{name} must stay {fixed[name]}. Remove it.")
        return defaults | self.options | fixed


@dataclass(frozen=True)
class Seen:
    """A prompt's images. An engine either expands their placeholders and processes the files, or takes the pixels."""

    short_ids: list[int]
    files: list[Path]
    pixels: dict[str, Any]  # Arrays.


class Adapter(Protocol):
    """Built from a `Launch`. The server ends every request before it calls `load_weights` or `sleep`.

    A call of `generate` that is cancelled ends its request.
    """

    async def generate(
        self, request: str, prompt_ids: Sequence[int], params: SamplingParams, seen: Seen | None
    ) -> Answer: ...

    async def score(self, request: str, token_ids: Sequence[int]) -> list[float]: ...

    async def likeliest(self, request: str, token_ids: Sequence[int]) -> list[tuple[int, float]]: ...

    async def abort(self, requests: list[str]) -> None: ...

    async def load_weights(self) -> None:
        """Wake the weights' memory, have each rank drain its outlet, and forget cached prompts."""

    async def load_adapter(self, directory: Path) -> None:
        """Likewise, in place of the last adapter. The directory's name is new each time."""

    async def wake(self) -> None: ...

    async def sleep(self) -> None: ...

    def has_died(self) -> bool:
        """Whether one of its other processes has."""


def end_processes(group: int) -> None:
    """Kill a process group, its leader last. Python's resource tracker is spared: it frees their shared memory."""
    for process in sorted(psutil.process_iter(), key=lambda process: process.pid == group):
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group and "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
