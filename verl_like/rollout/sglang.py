"""The adapter for SGLang 1.0's Engine. This module is imported in SGLang's environment only."""

import asyncio
import base64
import json
import multiprocessing.connection
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sglang.srt import constants
from sglang.srt.entrypoints.engine import Engine
from torch import Tensor

from verl_like.chat.stop_strings import Detokenizer, StopStringMatcher
from verl_like.compat.sglang import (
    AsyncEngineControl,
    get_text_config,
    get_vocab_size,
    install_grammar_backend,
    load_tokenizer,
    raise_if_refused,
)
from verl_like.platforms import get_platform
from verl_like.platforms.cpu.weight_copy import WeightCopyMode
from verl_like.rollout.grammar.matcher import GrammarCompiler
from verl_like.rollout.grammar.sglang import GrammarBackend, encode_grammar
from verl_like.rollout.process.protocol import EngineOutput, LaunchConfig, MultiModalInputs
from verl_like.rollout.requests import SamplingParams
from verl_like.rollout.transports.ipc import get_weight_receiver

_WEIGHT_LOADER = f"{__name__}.load_weights_over_ipc"
_RESERVED_TOKENS = 8  # SGLang cuts a response a few tokens short of its context length.


def build_engine_args(launch: LaunchConfig) -> dict[str, Any]:
    """Translate the launch config into the keyword arguments of SGLang's `Engine`."""
    fixed = {
        "model_path": launch.model,
        "dtype": launch.dtype,
        "tp_size": launch.tp_size,
        "pp_size": 1,
        "custom_weight_loader": [_WEIGHT_LOADER],
        "incremental_streaming_output": False,  # Each chunk of a stream must hold the whole response so far.
    }
    if multi_node := launch.multi_node:
        fixed |= {
            "nnodes": multi_node.num_nodes,
            "node_rank": multi_node.node_rank,
            "dist_init_addr": f"{multi_node.master_address}:{multi_node.master_port}",
        }
    defaults = {
        "trust_remote_code": launch.trust_remote_code,
        "revision": launch.revision,
        "json_model_override_args": json.dumps(launch.model_overrides),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "context_length": launch.max_model_len + _RESERVED_TOKENS,
        "max_running_requests": launch.max_num_seqs,
        "sampling_defaults": "openai",  # Not the model's generation config, which may add penalties.
        "grammar_backend": "none",  # `_run_scheduler` installs one.
        "sleep_on_idle": True,  # Or its scheduler spins on a core while the trainer works.
        "log_level": "warning",
    }
    if lora := launch.lora:
        fixed |= {"enable_lora": True, "max_lora_rank": lora.rank, "lora_target_modules": lora.target_modules}
        defaults |= {"load_format": "auto", "max_device_loras": 2}
    if launch.returns_routed_experts:
        fixed["enable_return_routed_experts"] = True
    if launch.speculation:
        defaults["speculative_algorithm"] = "NGRAM"
        defaults["speculative_num_draft_tokens"] = launch.speculation.max_draft_tokens + 1
    return launch.merge_arguments(fixed, defaults)


def _run_scheduler(load_tokenizer: Callable[[], Any], *arguments: Any, **options: Any) -> None:
    """The main function of a scheduler's process: SGLang's own, with the grammar backend that all engines share."""
    install_grammar_backend(lambda vocab_size: GrammarBackend(GrammarCompiler(load_tokenizer, vocab_size)))
    Engine.run_scheduler_process_func(*arguments, **options)


class SGLangAdapter:
    """The `EngineAdapter` for SGLang."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        self._load_tokenizer = partial(load_tokenizer, launch.model, launch.trust_remote_code, launch.revision)

        class EngineWithGrammars(Engine):
            run_scheduler_process_func = staticmethod(partial(_run_scheduler, self._load_tokenizer))

        self._engine = EngineWithGrammars(**build_engine_args(launch))
        # The later nodes of a multi-node replica only run schedulers, and are never called.
        if not launch.multi_node or launch.multi_node.node_rank == 0:
            self._control = AsyncEngineControl(self._engine)
            self._grammars = GrammarCompiler(self._load_tokenizer, get_vocab_size(self._engine))
        self._subprocesses = multiprocessing.active_children()
        self._sleeping_tags: set[str] = set()
        self._lora_name: str | None = None

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], params: SamplingParams, images: MultiModalInputs | None
    ) -> EngineOutput:
        grammar_matcher = self._grammars.start_request(prompt_ids, params)
        output = await self._sample(request_id, prompt_ids, params, images)
        if grammar_matcher:  # The schedulers' own matchers cannot fail a request. They only make it stop.
            grammar_matcher.advance(output.token_ids)
            grammar_matcher.check()
        return output

    async def _sample(
        self, request_id: str, prompt_ids: Sequence[int], params: SamplingParams, images: MultiModalInputs | None
    ) -> EngineOutput:
        token_ids: list[int] = []
        log_probs: list[float] = []
        routed_experts: tuple[np.ndarray, ...] = ()
        experts_start = params.routed_experts_start
        stop_matcher = None
        if params.stop:
            stop_matcher = StopStringMatcher(self._detokenizer, params.stop, params.get_resumed_ids(prompt_ids))

        def find_stop_length(new_ids: list[int]) -> int | None:
            return stop_matcher.update(token_ids + new_ids if token_ids else new_ids) if stop_matcher else None

        # SGLang cannot heed the request's stop ids and ignore the model's EOS ids. So a response that stopped at an
        # EOS id that the request does not list is continued by another request.
        while True:
            sampling_params: dict[str, Any] = {
                "max_new_tokens": params.max_tokens - len(token_ids),
                "temperature": params.temperature,
                "top_p": params.top_p,
                "top_k": params.top_k if params.top_k > 0 else -1,
                "min_p": params.min_p,
                "sampling_seed": params.seed if self._launch.per_request_seed else None,
                "stop_token_ids": list(params.stop_ids),
                "ignore_eos": not params.stop_ids,
            }
            if params.constraint:
                resumed_ids = [*params.get_resumed_ids(prompt_ids), *token_ids]
                sampling_params["regex"] = encode_grammar(params.constraint, params.stop_ids, resumed_ids)
            meta_info = await self._run_request(
                f"{request_id}{len(token_ids)}",
                [*prompt_ids, *token_ids],
                sampling_params,
                should_abort=find_stop_length if stop_matcher else None,
                return_routed_experts=experts_start is not None,
                routed_experts_start_len=experts_start or 0,
                **_build_image_kwargs(images),
            )
            for log_prob, token, *_ in meta_info.get("output_token_logprobs", ()):
                token_ids.append(token)
                log_probs.append(log_prob)
            if experts_start is not None and meta_info.get("routed_experts"):
                routed_experts += (self._decode_routed_experts(meta_info["routed_experts"]),)
                experts_start += len(routed_experts[-1])
            # It stays an abort: if SGLang had retracted the request, its experts are gone and it must be sampled again.
            if stop_length := find_stop_length([]):
                return EngineOutput(
                    token_ids, log_probs, "abort", routed_experts=routed_experts, stop_length=stop_length
                )
            if token_ids and token_ids[-1] in params.stop_ids:
                return EngineOutput(token_ids, log_probs, "stop", routed_experts=routed_experts)
            if len(token_ids) == params.max_tokens:
                return EngineOutput(token_ids, log_probs, "length", routed_experts=routed_experts)
            finish_reason = meta_info["finish_reason"]
            if finish_reason["type"] == "abort" and not finish_reason.get("status_code"):
                return EngineOutput(token_ids, log_probs, "abort", routed_experts=routed_experts)
            if finish_reason.get("matched") not in token_ids[-1:]:
                raise RuntimeError(f"a request ended early: {finish_reason}")

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._load_tokenizer())

    def _decode_routed_experts(self, encoded: str) -> np.ndarray:
        """Turn the base64 of an int32 array into `[num_tokens, num_decoder_layers, top_k]`."""
        config = get_text_config(self._engine)
        experts = np.frombuffer(base64.b64decode(encoded), np.int32)
        return experts.reshape(-1, config.num_hidden_layers, config.num_experts_per_tok).astype(np.int16)

    async def score(self, request_id: str, token_ids: Sequence[int]) -> list[float]:
        meta_info = await self._run_request(request_id, token_ids, {"max_new_tokens": 1}, logprob_start_len=0)
        return [log_prob for log_prob, *_ in meta_info["input_token_logprobs"][1:]]

    async def score_top1(self, request_id: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        meta_info = await self._run_request(
            request_id, token_ids, {"max_new_tokens": 1}, logprob_start_len=0, top_logprobs_num=1
        )
        top1 = (candidates[0] for candidates in meta_info["input_top_logprobs"][1:])
        return [(token, log_prob) for log_prob, token, *_ in top1]

    async def _run_request(
        self,
        request_id: str,
        prompt_ids: Sequence[int],
        sampling_params: dict[str, Any],
        should_abort: Callable[[list[int]], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run one request, and return its `meta_info`. With `should_abort` it streams, and asks that of its tokens."""

        async def run() -> Any:
            output = await self._engine.async_generate(
                input_ids=list(prompt_ids),
                sampling_params=sampling_params,
                lora_path=self._lora_name,
                return_logprob=True,
                rid=request_id,
                stream=should_abort is not None,
                **kwargs,
            )
            if should_abort is None:
                return output["meta_info"]
            async for chunk in output:
                if not chunk["meta_info"]["finish_reason"] and should_abort(chunk["output_ids"]):
                    self._control.abort(request_id)
            return chunk["meta_info"]

        try:
            return await asyncio.shield(run())  # If cancelled, SGLang would forget the request but leave it running.
        except asyncio.CancelledError:
            self._control.abort(request_id)
            raise

    async def abort(self, request_ids: list[str]) -> None:
        self._control.abort_all()

    async def load_lora(self, directory: Path) -> None:
        await self._flush_cache()
        await self._wake_up(constants.GPU_MEMORY_TYPE_WEIGHTS)
        if self._lora_name:
            unloaded = await self._engine.async_unload_lora_adapter(self._lora_name)
            self._lora_name = None
            raise_if_refused(unloaded.success, unloaded.error_message)
        loaded = await self._engine.async_load_lora_adapter(directory.name, str(directory))
        raise_if_refused(loaded.success, loaded.error_message)
        self._lora_name = directory.name

    async def load_weights(self) -> None:
        await self._flush_cache()
        await self._wake_up(constants.GPU_MEMORY_TYPE_WEIGHTS)
        payloads = []
        for address in self._launch.weight_sockets:
            # A custom loader is given names and tensors only, so each rank's address travels as a tensor's name.
            named_tensors = [(f"{self._launch.platform} {address}", torch.empty(0))]
            payloads.append(self._engine.serialize_tensors_per_rank(named_tensors, _WEIGHT_LOADER)[0])
        await self._control.update_weights(payloads, _WEIGHT_LOADER)

    async def wake(self) -> None:
        await self._wake_up(*constants.GPU_MEMORY_ALL_TYPES)

    async def _wake_up(self, *tags: str) -> None:
        if sleeping_tags := [tag for tag in tags if tag in self._sleeping_tags]:
            await self._control.resume_memory(sleeping_tags)
            self._sleeping_tags -= set(sleeping_tags)

    async def sleep(self) -> None:
        await self._flush_cache()
        await self._control.release_memory()
        self._sleeping_tags = set(constants.GPU_MEMORY_ALL_TYPES)

    def has_died(self) -> bool:
        return bool(multiprocessing.connection.wait([process.sentinel for process in self._subprocesses], timeout=0))

    async def _flush_cache(self) -> None:
        if not self._sleeping_tags:
            await self._control.flush_cache()


def _build_image_kwargs(images: MultiModalInputs | None) -> dict[str, Any]:
    if not images or not images.processor_outputs:
        return {}
    tensors = {name: torch.from_numpy(array) for name, array in images.processor_outputs.items()}
    return {"image_data": [{"format": "processor_output", **tensors}]}


def load_weights_over_ipc(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """Load one weight update from this rank's `IpcWeightSender`. SGLang calls this custom loader in each rank."""
    platform_name, address = named_tensors[0][0].split(" ", 1)
    platform = get_platform(platform_name)

    def load(weights: list[tuple[str, Tensor]]) -> None:
        with WeightCopyMode() if platform.is_cpu else nullcontext():
            model.load_weights(weights)

    get_weight_receiver(address, platform).load_buckets(load)
