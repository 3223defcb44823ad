"""The adapter for vLLM 0.35's AsyncLLM. This module is imported in vLLM's environment only."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, get_args

import vllm
from vllm.config import WeightTransferConfig
from vllm.config.lora import MaxLoRARanks
from vllm.distributed.weight_transfer import base as transfer
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import get_tokenizer
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from verl_like.chat.images import open_image
from verl_like.chat.stop_strings import Detokenizer, StopStringMatcher
from verl_like.compat.vllm import (
    HeadlessWorkers,
    PlannedLoader,
    add_logits_processor,
    finish_weight_reload,
    read_request_tokens,
    report_log_probs_before_truncation,
    start_weight_reload,
)
from verl_like.platforms import get_platform
from verl_like.platforms.cpu.weight_copy import copy_weight
from verl_like.rollout.grammar.matcher import GrammarCompiler
from verl_like.rollout.grammar.vllm import GrammarLogitsProcessor, build_extra_args
from verl_like.rollout.process.protocol import EngineOutput, LaunchConfig, MultiModalInputs
from verl_like.rollout.requests import FinishReason, SamplingParams
from verl_like.rollout.transports.ipc import get_weight_receiver

_WEIGHT_TRANSFER_BACKEND = "verl_like"
SLEEP_LEVEL = 2  # Discards the weights, which are about to be stale.
LORA_SLEEP_LEVEL = 1  # Offloads the base model to the CPU, since weight sync never sends it.
SLEEP_TAGS = ("weights", "kv_cache")
# vLLM then sizes a prefill batch for throughput on this device: 16,384 tokens on an H100, where it would take 2,048.
USAGE_CONTEXT = UsageContext.LLM_CLASS


def build_engine_args(launch: LaunchConfig) -> Any:
    """Translate the launch config into vLLM's `AsyncEngineArgs`."""
    fixed = {
        "model": launch.model,
        "dtype": launch.dtype,
        "tensor_parallel_size": launch.tp_size,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "logprobs_mode": "processed_logprobs",  # The default leaves the temperature out.
        "generation_config": "vllm",  # The model's own may cap the length.
        "worker_extension_cls": f"{__name__}.WorkerExtension",
        "weight_transfer_config": WeightTransferConfig(backend=_WEIGHT_TRANSFER_BACKEND),
    }
    if multi_node := launch.multi_node:
        fixed |= {
            "nnodes": multi_node.num_nodes,
            "node_rank": multi_node.node_rank,
            "master_addr": multi_node.master_address,
            "master_port": multi_node.master_port,
            "distributed_executor_backend": "mp",
        }
    defaults = {
        "trust_remote_code": launch.trust_remote_code,
        "revision": launch.revision,
        "hf_overrides": launch.model_overrides,
        "load_format": "dummy",
        "skip_tokenizer_init": not launch.images,
        "max_model_len": launch.max_model_len,
        "max_num_seqs": launch.max_num_seqs,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
    }
    if launch.lora:
        max_lora_rank = min(rank for rank in get_args(MaxLoRARanks) if rank >= max(launch.lora.rank, 8))
        fixed["enable_lora"] = True
        defaults |= {"load_format": "auto", "max_lora_rank": max_lora_rank}
    if launch.returns_routed_experts:
        fixed |= {"enable_return_routed_experts": True, "enable_prefix_caching": True}  # One needs the other.
    if launch.speculation:
        defaults["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": launch.speculation.max_draft_tokens,
            "prompt_lookup_min": 3,
            "prompt_lookup_max": 8,
        }
    if launch.images:
        defaults |= {"mm_processor_kwargs": launch.images.processor_kwargs, "limit_mm_per_prompt": {"video": 0}}
        fixed["mm_device_do_normalize"] = False  # On the device it would miss the processor's defaults and kwargs.
    return vllm.AsyncEngineArgs(**launch.merge_arguments(fixed, defaults))


class VLLMAdapter:
    """The `EngineAdapter` for vLLM. On a later node of a multi-node replica, it only runs workers."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        engine_args = build_engine_args(launch)
        self._headless_workers = None
        if launch.multi_node and launch.multi_node.node_rank > 0:
            self._headless_workers = HeadlessWorkers(engine_args.create_engine_config(USAGE_CONTEXT, headless=True))
        else:
            self._engine = AsyncLLM.from_engine_args(engine_args, usage_context=USAGE_CONTEXT)
            self._grammars = _build_grammar_compiler(self._engine.model_config)
        self._sleeping_tags: set[str] = set()
        self._are_workers_initialized = False
        self._lora_request: Any = None

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], params: SamplingParams, images: MultiModalInputs | None
    ) -> EngineOutput:
        prompt: dict[str, Any] = {"prompt_token_ids": images.placeholder_prompt_ids if images else prompt_ids}
        if images:
            prompt["multi_modal_data"] = {"image": [_load_image(file) for file in images.files]}
            prompt["multi_modal_uuids"] = {"image": [file.name for file in images.files]}
        stop_matcher = None
        if params.stop:
            stop_matcher = StopStringMatcher(self._detokenizer, params.stop, params.get_resumed_ids(prompt_ids))
        grammar_matcher = self._grammars.start_request(prompt_ids, params)
        output = await self._run_request(
            request_id,
            prompt,
            stop_matcher,
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=max(params.top_k, 0),
            min_p=params.min_p,
            extra_args=build_extra_args(prompt_ids, params),
            seed=params.seed,
            stop_token_ids=list(params.stop_ids),
            logprobs=0,
            flat_logprobs=True,  # Or each token is a dict and an object, for the garbage collector to walk.
            routed_experts_prompt_start=params.routed_experts_start or 0,
        )
        if images and output.prompt_token_ids and list(output.prompt_token_ids) != list(prompt_ids):
            raise RuntimeError("it expands an image into other tokens than the model's processor does")
        [completion] = output.outputs
        if completion.finish_reason not in ("stop", "length", "abort"):
            raise RuntimeError(f"a request ended with {completion.finish_reason!r}")
        token_ids = list(completion.token_ids)
        if grammar_matcher:  # The workers' own matchers cannot fail a request. They only make it stop.
            grammar_matcher.advance(token_ids)
            grammar_matcher.check()
        log_probs = _gather_log_probs(token_ids, completion.logprobs or [])
        has_experts = params.routed_experts_start is not None and completion.routed_experts is not None
        routed_experts = (completion.routed_experts,) if has_experts else ()
        stop_length = stop_matcher.update(token_ids) if stop_matcher else None
        finish_reason: FinishReason = "stop" if stop_length else completion.finish_reason
        return EngineOutput(token_ids, log_probs, finish_reason, routed_experts=routed_experts, stop_length=stop_length)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(_load_tokenizer(self._engine.model_config))

    async def score(self, request_id: str, token_ids: Sequence[int]) -> list[float]:
        output = await self._run_request(request_id, {"prompt_token_ids": token_ids}, max_tokens=1, prompt_logprobs=0)
        return _gather_log_probs(token_ids[1:], output.prompt_logprobs[1:])

    async def score_top1(self, request_id: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        output = await self._run_request(request_id, {"prompt_token_ids": token_ids}, max_tokens=1, prompt_logprobs=1)
        top1 = []
        for candidates in output.prompt_logprobs[1:]:  # The top-1 token, and the prompt's own.
            token_id, best = max(candidates.items(), key=lambda item: item[1].logprob)
            top1.append((token_id, best.logprob))
        return top1

    async def _run_request(
        self,
        request_id: str,
        prompt: dict[str, Any],
        stop_matcher: StopStringMatcher | None = None,
        **sampling_kwargs: Any,
    ) -> Any:
        """Run one request, and return its last output. With `stop_matcher` it streams, to abort at a stop string."""
        output_kind = RequestOutputKind.CUMULATIVE if stop_matcher else RequestOutputKind.FINAL_ONLY
        params = vllm.SamplingParams(ignore_eos=True, detokenize=False, output_kind=output_kind, **sampling_kwargs)
        async for output in self._engine.generate(prompt, params, request_id, lora_request=self._lora_request):
            if stop_matcher and not output.finished and stop_matcher.update(output.outputs[0].token_ids):
                await self._engine.abort(request_id)
        return output

    async def abort(self, request_ids: list[str]) -> None:
        await self._engine.abort(request_ids)

    async def load_lora(self, directory: Path) -> None:
        await self._prepare_for_weight_sync()
        lora_id = 1
        if self._lora_request:
            await self._engine.remove_lora(self._lora_request.lora_int_id)
            lora_id = self._lora_request.lora_int_id + 1
        self._lora_request = LoRARequest(directory.name, lora_id, str(directory))
        if not await self._engine.add_lora(self._lora_request):
            raise RuntimeError("it refused the adapter")
        await self._reset_caches()

    async def load_weights(self) -> None:
        await self._prepare_for_weight_sync()
        info_by_rank = [
            {"address": address, "platform": self._launch.platform} for address in self._launch.weight_sockets
        ]
        await self._engine.start_weight_update()
        await self._engine.update_weights(transfer.WeightTransferUpdateRequest(update_info=info_by_rank))
        await self._engine.finish_weight_update()
        await self._reset_caches()

    async def _prepare_for_weight_sync(self) -> None:
        if not self._are_workers_initialized:
            await self._engine.collective_rpc("patch_sampler")
            await self._engine.init_weight_transfer_engine(transfer.WeightTransferInitRequest(init_info={}))
            self._are_workers_initialized = True
        await self._wake_up("weights")

    async def _reset_caches(self) -> None:
        """Drop the image features and the KV blocks that the old weights computed."""
        if self._launch.images:
            await self._engine.reset_encoder_cache()
        if not await self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("it did not reset its prefix cache, which the old weights had computed")

    async def wake(self) -> None:
        for tag in SLEEP_TAGS:
            await self._wake_up(tag)

    async def _wake_up(self, tag: str) -> None:
        if tag in self._sleeping_tags:
            is_awake = await self._engine.wake_up([tag])
            self._sleeping_tags.remove(tag)
            if not self._sleeping_tags and not is_awake:
                raise RuntimeError("part of it is still asleep")

    async def sleep(self) -> None:
        await self._engine.sleep(LORA_SLEEP_LEVEL if self._launch.lora else SLEEP_LEVEL)
        self._sleeping_tags = set(SLEEP_TAGS)

    def has_died(self) -> bool:
        return self._headless_workers.has_died() if self._headless_workers else self._engine.errored


def _load_tokenizer(model_config: Any) -> Any:
    options = {"trust_remote_code": model_config.trust_remote_code, "revision": model_config.revision}
    return get_tokenizer(model_config.model, tokenizer_mode="hf", **options)


def _build_grammar_compiler(model_config: Any) -> GrammarCompiler:
    return GrammarCompiler(partial(_load_tokenizer, model_config), model_config.get_vocab_size())


@lru_cache(16)
def _load_image(file: Path) -> Any:
    return open_image(file.read_bytes())


def _gather_log_probs(token_ids: Sequence[int], logprobs: Any) -> list[float]:
    """Pick each token's log-prob from vLLM's candidates for its position."""
    return [candidates[token].logprob for token, candidates in zip(token_ids, logprobs, strict=True)]


class WorkerExtension:
    """Methods for `collective_rpc`. vLLM mixes this class into each worker, and so imports this module there."""

    def patch_sampler(self: Any) -> None:
        """Make this worker report the log-probs that the trainer computes, and mask constrained requests."""
        report_log_probs_before_truncation(self)
        compiler = _build_grammar_compiler(self.model_config)
        add_logits_processor(self, GrammarLogitsProcessor(compiler, partial(read_request_tokens, self)))


@dataclass
class _InitInfo(transfer.WeightTransferInitInfo):
    pass


@dataclass
class _UpdateInfo(transfer.WeightTransferUpdateInfo):
    address: str  # The socket of this rank's `IpcWeightSender`.
    platform: str


class _IpcWeightTransferEngine(transfer.WeightTransferEngine):
    """The weight transfer backend in each of vLLM's workers, which loads the buckets from an `IpcWeightReceiver`."""

    init_info_cls = _InitInfo
    update_info_cls = _UpdateInfo

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        """Do nothing: the receiver connects at the first update."""

    def start_weight_update(self) -> None:
        start_weight_reload(self.model)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        self._platform = get_platform(update_info.platform)
        load = self.model.load_weights
        if self._platform.is_cpu:  # There the loaders' Python and torch's copies are most of a weight sync.
            self._planned_loader.start_update()
            load = self._planned_loader.load
        get_weight_receiver(update_info.address, self._platform).load_buckets(load)

    @cached_property
    def _planned_loader(self) -> PlannedLoader:
        return PlannedLoader(self.model, copy_weight)

    def finish_weight_update(self) -> None:
        finish_weight_reload(self.model, self.model_config, self.device)
        self._platform.finish_vllm_update(self.model)

    def shutdown(self) -> None:
        """Do nothing: the receiver ends with the process."""


WeightTransferEngineFactory.register_engine(_WEIGHT_TRANSFER_BACKEND, _IpcWeightTransferEngine)
