"""Our engine in a process of its own."""

from collections.abc import Sequence
from pathlib import Path

from verl_like.config.sections.serving import SpeculationConfig
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor import ImageSettings
from verl_like.platforms import get_platform
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf.engine import HFEngine
from verl_like.rollout.process.protocol import Answer, Launch, Seen
from verl_like.rollout.requests import SamplingParams
from verl_like.rollout.transports.shared import inlet


class HFAdapter:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._platform = launch, get_platform(launch.platform)
        self._platform.prepare_worker(1)
        images = ImageSettings(Path(launch.images[0]), launch.images[1]) if launch.images else None
        source = ModelSource(
            launch.model, "model.path", launch.trust_remote_code, launch.model_overrides, images, launch.revision
        )
        drafts = SpeculationConfig(True, *launch.speculation) if launch.speculation else None
        spec = RolloutSpec(source, launch.dtype, launch.max_num_seqs, launch.memory_share, speculation=drafts)
        self._engine = HFEngine(spec, self._platform)
        self.wake, self.sleep = self._engine.wake, self._engine.sleep

    async def generate(
        self, request: str, prompt_ids: Sequence[int], params: SamplingParams, seen: Seen | None
    ) -> Answer:
        generation = await self._engine.generate(prompt_ids, params)
        return generation.token_ids, generation.log_probs, generation.finish_reason

    async def score(self, request: str, token_ids: Sequence[int]) -> list[float]:
        return await self._engine.score(token_ids)

    async def likeliest(self, request: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        return await self._engine.likeliest(token_ids)

    async def abort(self, requests: list[str]) -> None:
        await self._engine.abort()

    def has_died(self) -> bool:
        return False

    async def load_weights(self) -> None:
        await self._engine.load_weights(inlet(self._launch.outlets[0], self._platform).stream(), 0)
