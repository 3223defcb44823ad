"""The model behind the server: admission control, generation, weight updates, and restarts of lost engines."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from verl_like.chat.constraints import Constraint, check_constraint
from verl_like.chat.template import ChatTemplate
from verl_like.config import Config
from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, EngineLost, RequestError, WorkerError, WorkerLost
from verl_like.fleet.base import WeightVersion
from verl_like.fleet.replicas import ReplicaFleet
from verl_like.models.weights.names import weight_shapes
from verl_like.rollout.engine import find_temperature_error
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.transports.delta import DELTA_FORMAT
from verl_like.serving.deltas import rebuild_weights
from verl_like.serving.uploads import WeightUploads

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MIN_TEMPERATURE = 1e-4  # Below it the logits overflow, which fails the whole batch.


class ServedModel:
    """One model on a fleet of replicas, as the server's routes use it. Uploaded weights are kept in `upload_dir`."""

    def __init__(self, fleet: ReplicaFleet, template: ChatTemplate, upload_dir: Path, config: Config) -> None:
        source = fleet.spec.source
        skeleton = source.build_skeleton()
        self.name = config.serve.model_name or str(config.model.path or config.model.lora_adapter_path)
        self.max_length = fleet.spec.max_model_len
        self.template = template
        self.stop_ids = frozenset({*template.stop_ids, *config.rollout.stop_token_ids})
        self.stop_strings = tuple(config.rollout.stop)
        self.tool_call_format = config.rollout.multi_turn.format
        self.uploads = WeightUploads(upload_dir, weight_shapes(skeleton))
        self._fleet = fleet
        self._max_pending = config.serve.max_pending
        self._vocab_size = skeleton.get_input_embeddings().num_embeddings
        self._dtype = fleet.workers.dtype()[0]
        self._gate = asyncio.Event()  # The fleet holds requests at it while weights load.
        self._weights_lock = asyncio.Lock()  # Keeps weight loads, restarts and scoring from overlapping.
        self._compile_lock = asyncio.Lock()  # Each check of a new constraint is a process, which may take much memory.
        self._weights_dir: Path | None = None  # Of the last update. None means the model's own weights.
        self._weight_version = WeightVersion("", 0)
        self._num_pending = 0
        self._worker_error: WorkerLost | None = None

    def get_status(self) -> dict[str, Any]:
        """Return the body of `GET /v1/weights`: whose weights are loaded, the model's limits, and the server's load."""
        return {
            **self._weight_version._asdict(),
            "max_length": self.max_length,
            "dtype": self._dtype,
            "pending": self._num_pending,
            "max_num_seqs": self._fleet.spec.max_num_seqs * self._fleet.num_replicas,
            "delta_format": DELTA_FORMAT,
        }

    @property
    def is_healthy(self) -> bool:
        """Whether no engine is lost."""
        return self._fleet.engine_error is None

    async def start(self) -> None:
        """Load the current weights into the engines, and let requests through."""
        await self._load_weights(self._weights_dir, self._weight_version)

    async def supervise_engines(self) -> None:
        """Replace each engine that is lost, for as long as the server runs. A lost worker raises, and so ends it."""
        while True:
            await self._fleet.wait_until_lost()
            if self._worker_error:
                raise self._worker_error
            logger.warning("%s\nThe engine is replaced.", self._fleet.engine_error)
            async with self._weights_lock:
                await self._fleet.restart()
                await self.start()

    async def update_weights(
        self,
        update_id: str,
        weight_version: WeightVersion,
        probe_ids: Sequence[int],
        *,
        base: WeightVersion | None,
        num_parts: int | None,
    ) -> list[list[float]]:
        """Load an uploaded update, and return each replica's log-probs of `probe_ids` under the new weights.

        With a `base`, the update is a delta against it. Requests under way continue afterwards. If the load fails,
        they do so with the previous weights.
        """
        if probe_ids:
            self.check_request(probe_ids, SamplingParams(max_tokens=1))
        directory = self.uploads.take(update_id, num_parts, is_delta=base is not None)
        async with self._weights_lock:
            if base is not None:
                directory = await self._rebuild_from_delta(directory, base)
            try:
                return await self._report_if_lost(self._load_weights(directory, weight_version, probe_ids))
            except WorkerError:
                shutil.rmtree(directory, ignore_errors=True)
                if self.is_healthy:
                    await self._report_if_lost(self.start())
                raise

    async def _rebuild_from_delta(self, delta_dir: Path, base: WeightVersion) -> Path:
        """Turn a delta's directory into one of whole weights. The engines generate meanwhile."""
        try:
            if self._weights_dir is None or self._weight_version != base:
                raise RequestError("The server has other weights than the delta's base. Send whole weights.", 409)
            return await asyncio.to_thread(rebuild_weights, delta_dir, self._weights_dir)
        finally:
            shutil.rmtree(delta_dir, ignore_errors=True)

    async def _load_weights(
        self, directory: Path | None, weight_version: WeightVersion, probe_ids: Sequence[int] = ()
    ) -> list[list[float]]:
        await self._fleet.load_weight_files(directory, weight_version.version)
        # Even with no probe, every replica runs the new weights once before the previous ones are deleted.
        log_probs = await self._fleet.score_on_all(probe_ids or [0, 0])
        if self._weights_dir is not None and self._weights_dir != directory:
            shutil.rmtree(self._weights_dir)
        self._weights_dir, self._weight_version = directory, weight_version
        await self._fleet.resume(self._gate)
        return log_probs if probe_ids else []

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Generate a whole response, across any weight updates. The request must have passed `check_request`."""
        attempt = self._fleet.route_one(prompt_ids)
        return await self._report_if_lost(self._fleet.generate(self._gate, attempt, prompt_ids, params))

    async def generate_partial(
        self, min_version: WeightVersion, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation:
        """Generate for a trainer, only from its own weights of at least `min_version`.

        A weight update cuts the response short, and the trainer continues it as a partial rollout.
        """
        self.check_request(prompt_ids, params)
        generate_on_replica = self._fleet.route_one(prompt_ids)

        async def attempt(prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
            loaded = self._weight_version
            if loaded.owner != min_version.owner or loaded.version < min_version.version:
                raise RequestError("The server has other weights than those that were asked for.", 409)
            return await generate_on_replica(prompt_ids, params)

        return await self._report_if_lost(self._fleet.generate_partial(self._gate, attempt, prompt_ids, params))

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        """Return the log-prob of each token after the first."""
        async with self._weights_lock:
            return await self._report_if_lost(self._fleet.score(token_ids)) if len(token_ids) > 1 else []

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        """Return the most likely token, with its log-prob, at each position after the first."""
        async with self._weights_lock:
            return await self._report_if_lost(self._fleet.score_top1(token_ids)) if len(token_ids) > 1 else []

    def check_name(self, name: str | None) -> None:
        """Reject a request that names another model."""
        if name not in (None, self.name):
            raise RequestError(f"The model here is {self.name}, and not {name!r:.100}.", 404)

    @contextmanager
    def admit(self, num_samples: int) -> Iterator[None]:
        """Count a request's samples as pending during the block, or reject it if they exceed `serve.max_pending`."""
        if self._num_pending + num_samples > self._max_pending:
            raise RequestError(
                f"{self._num_pending} samples are pending, and {num_samples} more would pass "
                f"serve.max_pending={self._max_pending}.",
                429 if num_samples <= self._max_pending else 400,  # A retry cannot help one that is too large alone.
            )
        self._num_pending += num_samples
        try:
            yield
        finally:
            self._num_pending -= num_samples

    def check_request(self, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        """Reject token ids, a temperature or a length that the engine cannot handle."""
        for token_ids in (prompt_ids, params.stop_ids, *params.hints):
            if token_ids and (min(token_ids) < 0 or max(token_ids) >= self._vocab_size):
                raise RequestError(f"Token ids must be from 0 to {self._vocab_size - 1}.")
        if 0 < params.temperature < _MIN_TEMPERATURE:
            raise RequestError(f"temperature must be 0, or at least {_MIN_TEMPERATURE}.")
        if reason := find_temperature_error(self._fleet.spec.engine, params.temperature):
            raise RequestError(reason)
        if not prompt_ids or len(prompt_ids) + params.max_tokens > self.max_length:
            raise RequestError(
                f"A prompt needs a token, and with its response may have {self.max_length} (serve.max_length). "
                f"This one has {len(prompt_ids)}, and asks for {params.max_tokens}.",
                code=CONTEXT_LENGTH_EXCEEDED if prompt_ids else None,
            )

    async def check_constraint(self, constraint: Constraint | None) -> None:
        """Reject a constraint that does not compile. Other requests go on meanwhile."""
        if constraint:
            async with self._compile_lock:
                await asyncio.to_thread(check_constraint, constraint)

    async def _report_if_lost(self, work: Awaitable[T]) -> T:
        """Await `work`, and wake `supervise_engines` if it fails because an engine or a worker is lost."""
        try:
            return await work
        except EngineLost as error:
            self._fleet.report_lost(error)
            raise
        except WorkerLost as error:  # Its engine went with it.
            self._worker_error = error
            self._fleet.report_lost(EngineLost(str(error)))
            raise
