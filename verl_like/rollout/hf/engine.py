"""The built-in rollout engine: its step loop, and the loading and freeing of its weights."""

import asyncio
import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.errors import UserError
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import weight_shapes, weight_views
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import Platform
from verl_like.rollout.engine import RolloutSpec, check_request
from verl_like.rollout.hf.fused_linears import InferenceLinears
from verl_like.rollout.hf.model_runner import ModelRunner, PagedModelRunner, SequentialModelRunner
from verl_like.rollout.hf.request import Request
from verl_like.rollout.hf.sampler import sample
from verl_like.rollout.hf.scheduler import ScheduledBatch, Scheduler, SchedulerConfig
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.transports.buckets import WeightStream, validate_weights


class HFEngine:
    """The `RolloutEngine` over Transformers' model classes. It steps as a task on its caller's event loop."""

    def __init__(self, spec: RolloutSpec, platform: Platform) -> None:
        self._spec = spec
        self._platform = platform
        self._wrapper = wrapper = HFModelWrapper(spec.source, "lm", platform, spec.max_model_len)
        self._model = wrapper.model
        wrapper.init_empty_weights(platform.compute_dtype(spec.dtype), trainable=False, device=platform.device)
        for parameter in wrapper.parameters():
            parameter.zero_()
        if wrapper.vision:
            wrapper.vision.enable_feature_cache()

        self._runner, scheduler_config = _build_runner(wrapper, spec)
        self._scheduler = Scheduler(scheduler_config)
        self._step_task: asyncio.Task[None] | None = None

        self._vocab_size = self._model.get_input_embeddings().num_embeddings
        self._linears = InferenceLinears(self._model, platform)
        self._parameter_shapes = {name: parameter.shape for name, parameter in self._model.named_parameters()}
        self._weight_shapes = weight_shapes(self._model)  # By the names that weight sync uses.
        if spec.adapter:
            self._base_weights = WeightFiles(spec.source, "lm", self._model)
        self._version: int | None = None
        self._free_memory()

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        version = check_request(prompt_ids, self._vocab_size, self._version, self._spec)
        result = asyncio.get_running_loop().create_future()
        self._scheduler.add(Request(prompt=tuple(prompt_ids), params=params, result=result, weight_version=version))
        if self._step_task is None or self._step_task.done():
            self._step_task = asyncio.create_task(self._run_until_idle())
        return await result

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
        if adapter := self._spec.adapter:  # Merged into the base model, LoRA costs nothing for each token.
            factors = {
                name: tensor.to(self._platform.device, copy=True)
                for name, tensor in validate_weights(weights, adapter.shapes)
            }
            weights = adapter.merge_into(self._base_weights.read(self._weight_shapes), factors)
        for name, parameter in self._model.named_parameters():
            parameter.data = parameter.new_empty(self._parameter_shapes[name])
        views = weight_views(self._model)
        for name, tensor in validate_weights(weights, self._weight_shapes):
            views[name].copy_(tensor.detach())
        self._version = version

    async def wake(self) -> None:
        """Do nothing: the first requests prepack the weights, and show how large the KV cache must be."""

    async def sleep(self) -> None:
        await self.abort()
        self._free_memory()

    def close(self) -> None:
        self._free_memory()

    def _free_memory(self) -> None:
        """Free the weights, the KV cache and the cached image features."""
        self._linears.restore()
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        self._version = None
        self._runner.release_cache()
        if self._wrapper.vision:
            self._wrapper.vision.clear_feature_cache()
        self._platform.release_memory()


def _build_runner(wrapper: HFModelWrapper, spec: RolloutSpec) -> tuple[ModelRunner, SchedulerConfig]:
    """Return the runner for a model, and the limits within which to schedule for it."""
    if not wrapper.uses_packing:
        return SequentialModelRunner(wrapper), SchedulerConfig(
            max_num_seqs=1, max_prefill_tokens=sys.maxsize, max_blocks=sys.maxsize, enable_prefix_caching=False
        )
    runner, platform = PagedModelRunner(wrapper), wrapper.platform
    weight_bytes = sum(parameter.nbytes for parameter in wrapper.model.parameters())
    max_cache_bytes = platform.memory() * spec.gpu_memory_utilization - weight_bytes
    return runner, SchedulerConfig(
        max_num_seqs=spec.max_num_seqs,
        max_prefill_tokens=platform.saturating_tokens,
        max_blocks=int(max_cache_bytes // runner.kv_cache.block_bytes),
        enable_prefix_caching=True,
        speculation=spec.speculation,
        decode_overhead_rows=platform.decode_overhead_tokens,
    )


def _sample_batch(logits: Tensor, batch: ScheduledBatch) -> tuple[list[int], list[float]]:
    """Sample a token from each row of `[num_rows, vocab_size]` logits, by its request's settings and random numbers."""
    params: list[SamplingParams] = []
    uniforms: list[float] = []
    for request, draft in zip(batch.requests, batch.drafts, strict=True):
        num_rows = 1 + len(draft)
        params += [request.params] * num_rows
        uniforms += request.draw_uniforms(num_rows)
    token_ids, log_probs = sample(logits, params, uniforms)
    if any(map(math.isnan, log_probs)):
        raise UserError("The model's logits are not finite. Its weights have diverged; try a lower actor.optim.lr.")
    return token_ids, log_probs
