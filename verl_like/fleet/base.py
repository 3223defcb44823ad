"""The engines that answer requests, wherever they are. A request outlives a pause, a weight update and its engine."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from verl_like.cluster import WorkerGroup
from verl_like.errors import EngineLost
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams
from verl_like.training.engine import Part

# Mean gaps in log-prob. Rounding stays far below these, and a weight in the wrong place goes above.
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.3}


class Dropped(Exception):
    """A request came to nothing, through no fault of its own."""


class Stamp(NamedTuple):
    """Whose weights, and which of them. A run that restarts is another owner, since its versions repeat."""

    owner: str
    version: int


@dataclass(frozen=True)
class Probe:
    """Tokens that the trainer and every replica score after each update."""

    token_ids: Sequence[int]
    tolerance: float | None = None
    expected: Sequence[float] = ()
    dtype: str = "float32"
    role: str = "actor"

    def gap(self, scores: Sequence[float]) -> float:
        return sum(abs(ours - theirs) for ours, theirs in zip(self.expected, scores, strict=True)) / len(self.expected)

    def fault(self, scores: Sequence[float], dtype: str = "float32") -> str | None:
        tolerance = self.tolerance or max(_TOLERANCES[self.dtype], _TOLERANCES.get(dtype, 0))
        if (gap := self.gap(scores)) <= tolerance:
            return None
        return (
            f"disagrees with the {self.role}: its log-probs on a probe are off by {gap:.3g} on average, where "
            f"{tolerance:g} is allowed. It has other weights, or computes this model differently. If you have "
            "quantized it, raise rollout.probe_tolerance."
        )


class Link(Protocol):
    """The way from one model's workers to the engines."""

    def send(self, version: int, part: Part = "merged") -> None: ...

    def close(self) -> None: ...


class Engines(ABC):
    """They hold one model's weights at a time. That model's requests pass a gate, which is open only then."""

    def __init__(self, spec: RolloutSpec) -> None:
        self.spec = spec
        self.stamp: Stamp | None = None
        self.loss: EngineLost | None = None
        self.is_lost = asyncio.Event()
        self._gate = asyncio.Event()
        self._in_flight, self._busy_seconds, self._counted_at = 0, 0.0, time.perf_counter()

    @abstractmethod
    def link(self, source: WorkerGroup, files: Path | None) -> Link: ...

    @abstractmethod
    async def accept(self, stamp: Stamp, probe: Probe) -> None:
        """A link has sent these weights. No request meets them on an engine that fails the probe."""

    @abstractmethod
    def assign(self, prompt_lengths: Sequence[int], samples: Sequence[SamplingParams]) -> list[list[Generate]]:
        """For each sample of each prompt, what makes one attempt at a request."""

    @abstractmethod
    async def abandon(self) -> None:
        """Drop every request that is still out."""

    @abstractmethod
    def take_metrics(self) -> dict[str, float]: ...

    def hold(self, stamp: Stamp) -> bool:
        return self.stamp == stamp

    async def open(self, gate: asyncio.Event) -> None:
        self._gate = gate
        gate.set()

    async def pause(self) -> None:
        """Requests wait, with the tokens that they have, until their gate is opened again."""
        self._gate.clear()

    async def restart(self) -> None:
        self._gate.clear()
        await self.abandon()
        self.stamp = self.loss = None
        self.is_lost.clear()

    async def generate(
        self, gate: asyncio.Event, attempt: Generate, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation:
        """After an abort it goes on from its tokens, whose keys and values the new weights compute again."""
        whole: Generation | None = None
        while whole is None or whole.finish_reason == "abort":
            context, rest = prompt_ids, params
            if whole and (count := len(whole.token_ids)):
                if whole.token_ids[-1] in params.stop_ids or count >= params.max_tokens:
                    return replace(whole, finish_reason="stop" if whole.token_ids[-1] in params.stop_ids else "length")
                context = (*prompt_ids, *whole.token_ids)
                rest = params.seeded("after", count, max_tokens=params.max_tokens - count)
            piece = await self.piece(gate, attempt, context, rest)
            whole = whole.followed_by(piece) if whole else piece
        return whole

    async def piece(
        self, gate: asyncio.Event, attempt: Generate, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation:
        """From one version of the weights, so perhaps cut short."""
        while True:
            while not gate.is_set():
                await gate.wait()
            self._count(1)
            try:
                return await attempt(prompt_ids, params)
            except Dropped:
                pass
            except EngineLost as error:
                self._gate.clear()
                self.loss = error
                self.is_lost.set()
            finally:
                self._count(-1)

    def busy_seconds(self) -> float:
        """So far, with any request out."""
        self._count(0)
        return self._busy_seconds

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        self._busy_seconds += (now - self._counted_at) * bool(self._in_flight)
        self._in_flight, self._counted_at = self._in_flight + change, now
