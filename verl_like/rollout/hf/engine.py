"""The built-in rollout engine: its step loop, and its life cycle from loading weights to sleep."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.chat.stop_strings import Detokenizer, StopStringMatcher
from verl_like.errors import UserError
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import Platform
from verl_like.platforms.precision import FLOAT16_RANGE_HINT
from verl_like.rollout.engine import RolloutSpec, check_request
from verl_like.rollout.grammar.matcher import GrammarCompiler, mask_rows
from verl_like.rollout.hf.fused_linears import InferenceLinears
from verl_like.rollout.hf.model_runner import ModelRunner, PagedModelRunner
from verl_like.rollout.hf.request import Request
from verl_like.rollout.hf.routing_log import RoutingLog
from verl_like.rollout.hf.sampler import sample
from verl_like.rollout.hf.scheduler import ScheduledBatch, Scheduler
from verl_like.rollout.hf.unpacked.runner import UnpackedModelRunner
from verl_like.rollout.hf.weights import EngineWeights
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.transports.buckets import WeightStream


class HFEngine:
    """The `RolloutEngine` over Transformers' model classes. It steps as a task on its caller's event loop."""

    def __init__(self, spec: RolloutSpec, platform: Platform) -> None:
        self._spec = spec
        self._platform = platform
        self._wrapper = wrapper = HFModelWrapper(spec.source, "lm", platform, spec.max_model_len)
        self._model = wrapper.model
        # These two probe the model on its dummy weights.
        self._routing_log = RoutingLog(wrapper, spec) if spec.returns_routed_experts else None
        on_pass = self._routing_log.record_padded_pass if self._routing_log else None
        unpacked_runner = None if wrapper.uses_packing else UnpackedModelRunner(wrapper, spec, on_pass)
        self._weights = EngineWeights(wrapper, spec)
        if wrapper.vision:
            wrapper.vision.enable_feature_cache()

        self._runner: ModelRunner = unpacked_runner or PagedModelRunner(wrapper)
        weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        max_cache_bytes = platform.memory() * spec.gpu_memory_utilization - weight_bytes
        on_release = self._routing_log.collect if self._routing_log else None
        self._scheduler = Scheduler(self._runner.plan_limits(spec, max_cache_bytes), on_release)
        self._step_task: asyncio.Task[None] | None = None

        self._vocab_size = self._model.get_input_embeddings().num_embeddings
        head_size = self._model.get_output_embeddings().out_features
        self._grammars = GrammarCompiler(spec.source.tokenizer, head_size)
        self._linears = InferenceLinears(self._model, platform)
        self._version: int | None = None
        self._free_memory()

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        version = check_request(prompt_ids, self._vocab_size, self._version, self._spec)
        result = asyncio.get_running_loop().create_future()
        request = Request(prompt=tuple(prompt_ids), params=params, result=result, weight_version=version)
        if params.stop:
            request.stop_matcher = StopStringMatcher(self._detokenizer, params.stop, params.get_resumed_ids(prompt_ids))
        if matcher := self._grammars.start_request(prompt_ids, params):
            request.grammar_matcher = matcher
        self._scheduler.add(request)
        if self._step_task is None or self._step_task.done():
            self._step_task = asyncio.create_task(self._run_until_idle())
        generation = await result
        if matcher:
            matcher.check()
        # The experts were collected after that, as the request left the scheduler.
        return replace(generation, routed_experts=request.routed_experts) if request.routed_experts else generation

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._spec.source.tokenizer())

    async def _run_until_idle(self) -> None:
        try:
            while self._scheduler.has_requests():
                self._step()
                await asyncio.sleep(0)  # Lets new requests join, and finished ones return.
        except Exception as error:
            for request in self._scheduler.remove_all():
                request.result.set_exception(error)

    @torch.no_grad()
    def _step(self) -> None:
        """Schedule a batch, run the model, sample, and postprocess."""
        self._linears.prepack()
        batch = self._scheduler.schedule()
        if batch is None:
            return
        logits = self._runner.run(batch)
        token_ids, log_probs = ([], []) if logits is None else _sample_batch(logits, batch)
        if any(map(math.isnan, log_probs)):
            hint = f" {FLOAT16_RANGE_HINT}" if self._spec.dtype == "float16" else ""
            raise UserError(
                f"The model's logits are not finite. Its weights have diverged; try a lower actor.optim.lr.{hint}"
            )
        if self._routing_log:
            self._routing_log.record(batch)
        self._scheduler.postprocess(batch, token_ids, log_probs)

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        check_request(token_ids, self._vocab_size, self._version, self._spec)
        return self._wrapper(Batch.from_token_ids([token_ids[:1]], [token_ids[1:]]))["log_probs"].tolist()

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        check_request(token_ids, self._vocab_size, self._version, self._spec)
        batch = Batch.from_token_ids([token_ids[:1]], [token_ids[1:]])
        outputs = self._wrapper(batch, return_hidden=True)
        lm_head = self._model.get_output_embeddings()
        rows_per_chunk = max(self._platform.lm_head_chunk_numel // self._vocab_size, 1)
        top1_ids: list[int] = []
        for hidden in outputs["hidden"].split(rows_per_chunk):
            top1_ids += lm_head(hidden).argmax(-1).tolist()
        return list(zip(top1_ids, outputs["top_log_probs"].tolist(), strict=True))

    async def abort(self) -> None:
        for request in self._scheduler.remove_all():
            request.finish("abort")

    async def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    async def load_weights(self, weights: WeightStream, version: int) -> None:
        await self.sleep()
        self._weights.load(weights)
        self._version = version

    async def wake(self) -> None:
        """Do nothing: the first requests prepack the weights, and show how large the KV cache must be."""

    async def sleep(self) -> None:
        await self.abort()
        self._free_memory()

    def close(self) -> None:
        self._free_memory()

    def _free_memory(self) -> None:
        """Free the weights, the KV cache, any recurrent states and the cached image features."""
        self._linears.restore()
        self._weights.free()
        self._version = None
        self._runner.release_cache()
        if self._wrapper.vision:
            self._wrapper.vision.clear_feature_cache()
        self._platform.release_memory()


def _sample_batch(logits: Tensor, batch: ScheduledBatch) -> tuple[list[int], list[float]]:
    """Sample a token from each row of `[num_rows, vocab_size]` logits, by its request's settings and random numbers."""
    params: list[SamplingParams] = []
    uniforms: list[float] = []
    masks: dict[int, np.ndarray] = {}
    for request, draft in zip(batch.requests, batch.drafts, strict=True):
        num_rows = 1 + len(draft)
        if request.grammar_matcher:
            masks.update(enumerate(request.grammar_matcher.compute_masks(draft), len(params)))
        params += [request.params] * num_rows
        uniforms += request.draw_uniforms(num_rows)
    if masks:
        mask_rows(logits, masks)
    return sample(logits, params, uniforms)
