"""The model that a server holds: its requests, and the updates of its weights."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import safetensors
from torch import Tensor

from verl_like.chat.template import ChatTemplate
from verl_like.cluster import WorkerGroup, broadcast
from verl_like.config import Config
from verl_like.errors import EngineLost, WorkerError, WorkerLost
from verl_like.fleet.base import Stamp
from verl_like.fleet.replicas import Replica, Replicas
from verl_like.fleet.worker import RolloutWorker
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import weight_shapes
from verl_like.platforms import Platform
from verl_like.rollout.engine import RolloutSpec, temperature_fault
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.serving.messages import Refusal
from verl_like.serving.uploads import Uploads

logger = logging.getLogger(__name__)

T = TypeVar("T")

_COLDEST = 1e-4  # Below it, logits overflow, and take the whole batch with them.


class Loader:
    def __init__(self, platform: Platform, spec: RolloutSpec) -> None:
        self._source = spec.source

    @broadcast
    async def load(self, target: RolloutWorker, directory: Path | None, version: int) -> str | None:
        """From an update's files, or the model's own."""
        return await target.load_weights(_tensors_in(directory) if directory else self._own(), version)

    def _own(self) -> Iterator[tuple[str, Tensor]]:
        skeleton = self._source.skeleton()
        return WeightFiles(self._source, "lm", skeleton).read(weight_shapes(skeleton))


def _tensors_in(directory: Path) -> Iterator[tuple[str, Tensor]]:
    for file in sorted(directory.iterdir()):
        with safetensors.safe_open(file, "pt") as opened:
            yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118


class _Seat:
    """It lives as long as a request with its prompt does."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica


class ServedModel:
    def __init__(self, engines: Replicas, template: ChatTemplate, scratch: Path, config: Config) -> None:
        self._engines, self._config, self.template, spec = engines, config, template, engines.spec
        skeleton = spec.source.skeleton()
        self.name, self.max_length = config.serve.model_name or str(config.model.path), spec.longest_sequence
        self.stop_ids = frozenset({*spec.source.stop_ids(template.tokenizer), *config.rollout.stop_token_ids})
        self.call_format, self.uploads = config.rollout.multi_turn.format, Uploads(scratch, weight_shapes(skeleton))
        self._vocabulary = skeleton.get_input_embeddings().num_embeddings
        self._loaders = WorkerGroup(engines.workers.pool, "loader", Loader, spec)
        self._dtype = engines.workers.dtype()[0]
        self._gate, self._changing = asyncio.Event(), asyncio.Lock()
        self._seats = WeakValueDictionary[tuple[int, ...], _Seat]()
        self._directory: Path | None = None
        self._stamp, self._pending = Stamp("", 0), 0
        self._death: WorkerLost | None = None

    def about(self) -> dict[str, Any]:
        return {**self._stamp._asdict(), "max_length": self.max_length, "dtype": self._dtype, "pending": self._pending}

    @property
    def is_healthy(self) -> bool:
        return not self._engines.is_lost.is_set()

    async def start(self) -> None:
        await self._load(self._directory, self._stamp)

    async def keep_alive(self) -> None:
        """Replace an engine that is lost. A worker that is lost ends the server."""
        while await self._engines.is_lost.wait():
            if self._death:
                raise self._death
            logger.warning("%s\nThe engine is replaced.", self._engines.loss)
            async with self._changing:
                await self._engines.restart()
                await self.start()

    async def update(self, update: str, stamp: Stamp, probe_ids: Sequence[int]) -> list[list[float]]:
        """Requests under way go on afterwards. If it fails, they do so with the weights that they had."""
        if probe_ids:
            self.check(probe_ids, SamplingParams(1))
        directory = self.uploads.take(update)
        async with self._changing:
            try:
                return await self._watching(self._load(directory, stamp, probe_ids))
            except WorkerError:
                shutil.rmtree(directory, ignore_errors=True)
                if self.is_healthy:
                    await self._watching(self.start())
                raise

    async def _load(self, directory: Path | None, stamp: Stamp, probe_ids: Sequence[int] = ()) -> list[list[float]]:
        await self._engines.pause()
        if any(losses := await self._loaders.call("load", self._engines.workers, directory, stamp.version)):
            raise EngineLost(next(filter(None, losses)))
        scores = await self._engines.score(probe_ids or [0, 0])
        if self._directory not in (None, directory):
            shutil.rmtree(str(self._directory))
        self._directory, self._stamp = directory, stamp
        await self._engines.open(self._gate)
        return scores if probe_ids else []

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Of a request that has passed `check`."""
        seat = self._seat(prompt_ids)
        return await self._watching(self._engines.generate(self._gate, seat.replica.generate, prompt_ids, params))

    async def piece(self, wanted: Stamp, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """For a trainer: from its weights alone, no older than it says. An update cuts it short."""

        async def attempt(prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
            if self._stamp.owner != wanted.owner or self._stamp.version < wanted.version:
                raise Refusal("The server has other weights than those that were asked for.", 409)
            return await seat.replica.generate(prompt_ids, params)

        self.check(prompt_ids, params)
        seat = self._seat(prompt_ids)
        return await self._watching(self._engines.piece(self._gate, attempt, prompt_ids, params))

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        async with self._changing:
            return await self._watching(self._engines.workers.on_rank(0, "score", token_ids)) if token_ids[1:] else []

    async def likeliest(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        async with self._changing:
            asking = self._engines.workers.on_rank
            return await self._watching(asking(0, "likeliest", token_ids)) if token_ids[1:] else []

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(f"The model here is {self.name}, and not {name!r:.100}.", 404)

    @contextmanager
    def admitting(self, samples: int) -> Iterator[None]:
        if self._pending + samples > (most := self._config.serve.max_pending):
            message = f"{self._pending} samples are pending, and {samples} more would pass serve.max_pending={most}."
            raise Refusal(message, 429 if samples <= most else 400)
        self._pending += samples
        try:
            yield
        finally:
            self._pending -= samples

    def check(self, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        for ids in (prompt_ids, params.stop_ids, *params.hints):
            if ids and (min(ids) < 0 or max(ids) >= self._vocabulary):
                raise Refusal(f"Token ids must be from 0 to {self._vocabulary - 1}.")
        if 0 < params.temperature < _COLDEST:
            raise Refusal(f"temperature must be 0, or at least {_COLDEST}.")
        if fault := temperature_fault(self._engines.spec.engine, params.temperature):
            raise Refusal(fault)
        answer = params.max_tokens
        if not prompt_ids or len(prompt_ids) + answer > self.max_length:
            raise Refusal(
                f"A prompt needs a token, and with its answer may have {self.max_length} (serve.max_length). "
                f"This one has {len(prompt_ids)}, and asks for {answer}."
            )

    def _seat(self, prompt_ids: Sequence[int]) -> _Seat:
        """Equal prompts meet on one replica. Others go to the one with the fewest."""
        if (seat := self._seats.get(tuple(prompt_ids))) is None:
            replicas = self._engines.replicas
            taken = [each.replica for each in self._seats.values()] if replicas[1:] else []
            seat = self._seats[tuple(prompt_ids)] = _Seat(min(replicas, key=taken.count))
        return seat

    async def _watching(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except (EngineLost, WorkerLost) as error:
            if isinstance(error, EngineLost):
                self._engines.loss = error
            else:
                self._death = error
            self._engines.is_lost.set()
            raise
