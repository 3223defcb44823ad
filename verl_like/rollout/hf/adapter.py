"""The adapter that runs the built-in engine in a process of its own."""

from collections.abc import Sequence

from verl_like.config.sections.inference import SpeculationConfig
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor import ImageSettings
from verl_like.platforms import get_platform
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf.engine import HFEngine
from verl_like.rollout.process.protocol import EngineOutput, LaunchConfig, MultiModalInputs
from verl_like.rollout.requests import SamplingParams
from verl_like.rollout.transports.ipc import get_weight_receiver


class HFAdapter:
    """The `EngineAdapter` for the built-in engine. It has no `load_lora`: weight sync sends it merged weights."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        self._platform = get_platform(launch.platform)
        self._platform.prepare_worker(1)
        self._engine = HFEngine(_build_spec(launch), self._platform)

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], params: SamplingParams, images: MultiModalInputs | None
    ) -> EngineOutput:
        generation = await self._engine.generate(prompt_ids, params)
        return EngineOutput(
            token_ids=list(generation.token_ids),
            log_probs=list(generation.log_probs),
            finish_reason=generation.finish_reason,
            prefilled=generation.prefilled,
            routed_experts=generation.routed_experts,
        )

    async def score(self, request_id: str, token_ids: Sequence[int]) -> list[float]:
        return await self._engine.score(token_ids)

    async def score_top1(self, request_id: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        return await self._engine.score_top1(token_ids)

    async def abort(self, request_ids: list[str]) -> None:
        await self._engine.abort()

    async def reset_prefix_cache(self) -> None:
        await self._engine.reset_prefix_cache()

    async def load_weights(self) -> None:
        receiver = get_weight_receiver(self._launch.weight_sockets[0], self._platform)
        await self._engine.load_weights(receiver.receive(), version=0)  # The worker's side tracks the version.

    async def wake(self) -> None:
        await self._engine.wake()

    async def sleep(self) -> None:
        await self._engine.sleep()

    def has_died(self) -> bool:
        return False


def _build_spec(launch: LaunchConfig) -> RolloutSpec:
    images = speculation = None
    if launch.images:
        images = ImageSettings(launch.images.store_directory, launch.images.processor_kwargs)
    if launch.speculation:
        speculation = SpeculationConfig(
            enable=True, tokens=launch.speculation.max_draft_tokens, min_acceptance=launch.speculation.min_acceptance
        )
    source = ModelSource(
        launch.model,
        "model.path",
        trust_remote_code=launch.trust_remote_code,
        overrides=launch.model_overrides,
        images=images,
        revision=launch.revision,
    )
    return RolloutSpec(
        source=source,
        dtype=launch.dtype,
        max_num_seqs=launch.max_num_seqs,
        gpu_memory_utilization=launch.gpu_memory_utilization,
        max_model_len=launch.max_model_len,
        engine_kwargs=launch.engine_kwargs,
        speculation=speculation,
        returns_routed_experts=launch.returns_routed_experts,
    )
