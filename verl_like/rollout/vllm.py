"""vLLM 0.35's AsyncLLM. This module is imported in vLLM's environment only."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import vllm
from torch import Tensor
from vllm.config import WeightTransferConfig
from vllm.config.lora import MaxLoRARanks
from vllm.distributed.weight_transfer import base as transfer
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from verl_like.chat.images import open_image
from verl_like.platforms import get_platform
from verl_like.rollout.process.protocol import Answer, Launch, Seen
from verl_like.rollout.requests import SamplingParams
from verl_like.rollout.transports.shared import inlet

_TRANSFER = "verl_like"
SLEEP_LEVEL = 2  # It drops the weights, which are about to be stale.
BASE_SLEEP_LEVEL = 1  # It keeps an adapter's base on the host.
SLEEPING_PARTS = ("weights", "kv_cache")
# It then sizes a prefill for throughput on this device: 16,384 tokens on an H100, where it would take 2,048.
USAGE_CONTEXT = UsageContext.LLM_CLASS


def engine_arguments(launch: Launch) -> Any:
    fixed = {
        "model": launch.model,
        "dtype": launch.dtype,
        "tensor_parallel_size": len(launch.outlets),
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "logprobs_mode": "processed_logprobs",  # The default leaves the temperature out.
        "generation_config": "vllm",  # The model's own may cap the length.
        "worker_extension_cls": f"{__name__}.WorkerExtension",
        "weight_transfer_config": WeightTransferConfig(backend=_TRANSFER),
    }
    if (span := launch.span).nodes > 1:
        fixed |= {"nnodes": span.nodes, "node_rank": span.rank, "master_addr": span.address, "master_port": span.port}
        fixed["distributed_executor_backend"] = "mp"
    defaults = {
        "trust_remote_code": launch.trust_remote_code,
        "revision": launch.revision,
        "hf_overrides": launch.model_overrides,
        "load_format": "dummy",
        "skip_tokenizer_init": not launch.images,
        "max_model_len": launch.longest_sequence,
        "max_num_seqs": launch.max_num_seqs,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
    }
    if launch.lora:
        rank = min(each for each in get_args(MaxLoRARanks) if each >= max(launch.lora[0], 8))
        fixed |= {"enable_lora": True}
        defaults |= {"load_format": "auto", "max_lora_rank": rank}
    if launch.speculation:
        lookup = {"prompt_lookup_min": 3, "prompt_lookup_max": 8}
        defaults["speculative_config"] = {"method": "ngram", "num_speculative_tokens": launch.speculation[0], **lookup}
    if launch.images:
        defaults |= {"mm_processor_kwargs": launch.images[1], "limit_mm_per_prompt": {"video": 0}}
        fixed["mm_device_do_normalize"] = False  # There it would miss the processor's defaults, and our options.
    return vllm.AsyncEngineArgs(**launch.arguments(fixed, defaults))


class VLLMAdapter:
    def __init__(self, launch: Launch) -> None:
        self._launch, arguments = launch, engine_arguments(launch)
        if launch.span.rank:
            self._workers = MultiprocExecutor(arguments.create_engine_config(USAGE_CONTEXT, headless=True))
        else:
            self._engine = AsyncLLM.from_engine_args(arguments, usage_context=USAGE_CONTEXT)
        self._sleeping: set[str] = set()
        self._prepared = False
        self._lora: Any = None

    async def generate(
        self, request: str, prompt_ids: Sequence[int], params: SamplingParams, seen: Seen | None
    ) -> Answer:
        prompt: dict[str, Any] = {"prompt_token_ids": seen.short_ids if seen else prompt_ids}
        if seen:
            prompt["multi_modal_data"] = {"image": list(map(_opened, seen.files))}
            prompt["multi_modal_uuids"] = {"image": [file.name for file in seen.files]}
        output = await self._run(
            request,
            prompt,
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=max(params.top_k, 0),
            seed=params.seed,
            stop_token_ids=list(params.stop_ids),
            logprobs=0,
            flat_logprobs=True,  # Or each token is a dict and an object, for the garbage collector to walk.
        )
        if seen and output.prompt_token_ids and list(output.prompt_token_ids) != list(prompt_ids):
            raise RuntimeError("it expands an image into other tokens than the model's processor does")
        [answer] = output.outputs
        if answer.finish_reason not in ("stop", "length", "abort"):
            raise RuntimeError(f"a request ended with {answer.finish_reason!r}")
        token_ids = list(answer.token_ids)
        return token_ids, _of_tokens(token_ids, answer.logprobs or []), answer.finish_reason

    async def score(self, request: str, token_ids: Sequence[int]) -> list[float]:
        output = await self._run(request, {"prompt_token_ids": token_ids}, max_tokens=1, prompt_logprobs=0)
        return _of_tokens(token_ids[1:], output.prompt_logprobs[1:])

    async def likeliest(self, request: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        output = await self._run(request, {"prompt_token_ids": token_ids}, max_tokens=1, prompt_logprobs=1)
        places = ([(token, each.logprob) for token, each in place.items()] for place in output.prompt_logprobs[1:])
        return [max(pairs, key=lambda pair: pair[1]) for pairs in places]

    async def _run(self, request: str, prompt: dict[str, Any], **settings: Any) -> Any:
        params = vllm.SamplingParams(
            ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **settings
        )
        return [output async for output in self._engine.generate(prompt, params, request, lora_request=self._lora)][-1]

    async def abort(self, requests: list[str]) -> None:
        await self._engine.abort(requests)

    async def _prepare(self) -> None:
        if not self._prepared:
            await self._engine.collective_rpc("report_log_probs_before_truncation")
            await self._engine.init_weight_transfer_engine(transfer.WeightTransferInitRequest(init_info={}))
            self._prepared = True
        await self._wake("weights")

    async def load_adapter(self, directory: Path) -> None:
        await self._prepare()
        if old := self._lora:
            await self._engine.remove_lora(old.lora_int_id)
        self._lora = LoRARequest(directory.name, old.lora_int_id + 1 if old else 1, str(directory))
        if not await self._engine.add_lora(self._lora):
            raise RuntimeError("it refused the adapter")
        await self._forget_prompts()

    async def load_weights(self) -> None:
        await self._prepare()
        ranks = [{"outlet": outlet, "platform": self._launch.platform} for outlet in self._launch.outlets]
        await self._engine.start_weight_update()
        await self._engine.update_weights(transfer.WeightTransferUpdateRequest(update_info=ranks))
        await self._engine.finish_weight_update()
        await self._forget_prompts()

    async def _forget_prompts(self) -> None:
        if self._launch.images:
            await self._engine.reset_encoder_cache()
        if not await self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("it kept prompts that the old weights had computed")

    async def wake(self) -> None:
        for part in SLEEPING_PARTS:
            await self._wake(part)

    async def _wake(self, part: str) -> None:
        if part in self._sleeping:
            awake = await self._engine.wake_up([part])
            self._sleeping.remove(part)
            if not self._sleeping and not awake:
                raise RuntimeError("part of it is still asleep")

    async def sleep(self) -> None:
        await self._engine.sleep(BASE_SLEEP_LEVEL if self._launch.lora else SLEEP_LEVEL)
        self._sleeping = set(SLEEPING_PARTS)

    def has_died(self) -> bool:
        return self._workers.is_failed if self._launch.span.rank else self._engine.errored


@lru_cache(16)
def _opened(file: Path) -> Any:
    return open_image(file.read_bytes())


def _of_tokens(token_ids: Sequence[int], steps: Any) -> list[float]:
    return [step[token].logprob for token, step in zip(token_ids, steps, strict=True)]


class WorkerExtension:
    """vLLM mixes this into each of its workers, and so imports this module there."""

    model_runner: Any

    def report_log_probs_before_truncation(self) -> None:
        """vLLM offers them before the temperature or after top-k and top-p. The trainer's lie in between."""
        sampler = self.model_runner.sampler
        draw = sampler._sample_random
        signature = inspect.signature(draw)

        def draw_from_a_copy(logits: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
            given = signature.bind(logits, *arguments, **options).arguments
            truncates = given["top_k"] is not None or given["top_p"] is not None
            return draw(logits.clone() if truncates else logits, *arguments, **options)[0], logits

        sampler._sample_random = draw_from_a_copy


@dataclass
class _Nothing(transfer.WeightTransferInitInfo):
    pass


@dataclass
class _Update(transfer.WeightTransferUpdateInfo):
    outlet: str
    platform: str


class _Receiver(transfer.WeightTransferEngine):
    """Through vLLM's own update session, which redoes whatever packing or quantization followed the first load."""

    init_info_cls, update_info_cls = _Nothing, _Update

    def init_transfer_engine(self, init_info: _Nothing) -> None:
        """The inlet connects at the first update."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _Update) -> None:
        self._platform = get_platform(update_info.platform)
        inlet(update_info.outlet, self._platform).drain(self.model.load_weights)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        self._platform.finish_vllm_update(self.model)

    def shutdown(self) -> None:
        """The inlet ends with the process."""


WeightTransferEngineFactory.register_engine(_TRANSFER, _Receiver)
