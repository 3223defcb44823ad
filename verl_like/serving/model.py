"""The model that a server holds: its requests, and the updates of its weights."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from verl_like.chat.template import ChatTemplate
from verl_like.config import Config
from verl_like.errors import EngineLost, WorkerError, WorkerLost
from verl_like.fleet.base import WeightVersion
from verl_like.fleet.replicas import ReplicaFleet
from verl_like.models.weights.names import weight_shapes
from verl_like.rollout.engine import find_temperature_error
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.serving.messages import Refusal
from verl_like.serving.uploads import Uploads

logger = logging.getLogger(__name__)

T = TypeVar("T")

_COLDEST = 1e-4  # Below it, logits overflow, and take the whole batch with them.


class ServedModel:
    def __init__(self, fleet: ReplicaFleet, template: ChatTemplate, scratch: Path, config: Config) -> None:
        self._fleet, self._config, self.template, spec = fleet, config, template, fleet.spec
        skeleton = spec.source.build_skeleton()
        self.name, self.max_length = config.serve.model_name or str(config.model.path), spec.max_model_len
        self.stop_ids = frozenset({*spec.source.stop_ids(template.tokenizer), *config.rollout.stop_token_ids})
        self.call_format, self.uploads = config.rollout.multi_turn.format, Uploads(scratch, weight_shapes(skeleton))
        self._vocabulary = skeleton.get_input_embeddings().num_embeddings
        self._dtype = fleet.workers.dtype()[0]
        self._gate, self._changing = asyncio.Event(), asyncio.Lock()
        self._directory: Path | None = None
        self._weight_version, self._pending = WeightVersion("", 0), 0
        self._worker_error: WorkerLost | None = None

    def about(self) -> dict[str, Any]:
        return {
            **self._weight_version._asdict(),
            "max_length": self.max_length,
            "dtype": self._dtype,
            "pending": self._pending,
        }

    @property
    def is_healthy(self) -> bool:
        return self._fleet.engine_error is None

    async def start(self) -> None:
        await self._load(self._directory, self._weight_version)

    async def keep_alive(self) -> None:
        """Replace an engine that is lost. A worker that is lost ends the server."""
        while True:
            await self._fleet.wait_until_lost()
            if self._worker_error:
                raise self._worker_error
            logger.warning("%s\nThe engine is replaced.", self._fleet.engine_error)
            async with self._changing:
                await self._fleet.restart()
                await self.start()

    async def update(self, update: str, weight_version: WeightVersion, probe_ids: Sequence[int]) -> list[list[float]]:
        """Requests under way go on afterwards. If it fails, they do so with the weights that they had."""
        if probe_ids:
            self.check(probe_ids, SamplingParams(1))
        directory = self.uploads.take(update)
        async with self._changing:
            try:
                return await self._watching(self._load(directory, weight_version, probe_ids))
            except WorkerError:
                shutil.rmtree(directory, ignore_errors=True)
                if self.is_healthy:
                    await self._watching(self.start())
                raise

    async def _load(
        self, directory: Path | None, weight_version: WeightVersion, probe_ids: Sequence[int] = ()
    ) -> list[list[float]]:
        await self._fleet.load_weight_files(directory, weight_version.version)
        scores = await self._fleet.score_on_all(probe_ids or [0, 0])
        if self._directory not in (None, directory):
            shutil.rmtree(str(self._directory))
        self._directory, self._weight_version = directory, weight_version
        await self._fleet.resume(self._gate)
        return scores if probe_ids else []

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Of a request that has passed `check`."""
        attempt = self._fleet.route_one(prompt_ids)
        return await self._watching(self._fleet.generate(self._gate, attempt, prompt_ids, params))

    async def generate_partial(
        self, wanted: WeightVersion, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation:
        """For a trainer: from its weights alone, no older than it says. An update cuts it short."""

        async def attempt(prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
            if self._weight_version.owner != wanted.owner or self._weight_version.version < wanted.version:
                raise Refusal("The server has other weights than those that were asked for.", 409)
            return await on_replica(prompt_ids, params)

        self.check(prompt_ids, params)
        on_replica = self._fleet.route_one(prompt_ids)
        return await self._watching(self._fleet.generate_partial(self._gate, attempt, prompt_ids, params))

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        async with self._changing:
            return await self._watching(self._fleet.score(token_ids)) if token_ids[1:] else []

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        async with self._changing:
            return await self._watching(self._fleet.score_top1(token_ids)) if token_ids[1:] else []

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
        if fault := find_temperature_error(self._fleet.spec.engine, params.temperature):
            raise Refusal(fault)
        answer = params.max_tokens
        if not prompt_ids or len(prompt_ids) + answer > self.max_length:
            raise Refusal(
                f"A prompt needs a token, and with its answer may have {self.max_length} (serve.max_length). "
                f"This one has {len(prompt_ids)}, and asks for {answer}."
            )

    async def _watching(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except EngineLost as error:
            self._fleet.report_lost(error)
            raise
        except WorkerLost as error:  # Its engine went with it.
            self._worker_error = error
            self._fleet.report_lost(EngineLost(str(error)))
            raise
