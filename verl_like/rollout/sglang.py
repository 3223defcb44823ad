"""SGLang 1.0's Engine. This module is imported in SGLang's environment only."""

import asyncio
import json
import multiprocessing.connection
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sglang.srt import constants
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct
from torch import Tensor

from verl_like.platforms import get_platform
from verl_like.rollout.process.protocol import Answer, Launch, Seen
from verl_like.rollout.requests import SamplingParams
from verl_like.rollout.transports.shared import inlet

_LOADER = f"{__name__}.load_from_outlet"
_IDLE_SECONDS = 30.0
_RESERVED_TOKENS = 8  # SGLang cuts an answer a few tokens short of its context.


def engine_arguments(launch: Launch) -> dict[str, Any]:
    fixed = {
        "model_path": launch.model,
        "dtype": launch.dtype,
        "tp_size": len(launch.outlets),
        "pp_size": 1,
        "custom_weight_loader": [_LOADER],
    }
    if (span := launch.span).nodes > 1:
        fixed |= {"nnodes": span.nodes, "node_rank": span.rank, "dist_init_addr": f"{span.address}:{span.port}"}
    defaults = {
        "trust_remote_code": launch.trust_remote_code,
        "revision": launch.revision,
        "json_model_override_args": json.dumps(launch.model_overrides),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "context_length": launch.longest_sequence + _RESERVED_TOKENS,
        "max_running_requests": launch.max_num_seqs,
        "sampling_defaults": "openai",  # Not the model's generation config, which may add penalties.
        "grammar_backend": "none",
        "sleep_on_idle": True,  # Or its scheduler spins on a core while the trainer works.
        "log_level": "warning",
    }
    if launch.lora:
        fixed |= {"enable_lora": True, "max_lora_rank": launch.lora[0], "lora_target_modules": launch.lora[1]}
        defaults |= {"load_format": "auto", "max_device_loras": 2}
    if launch.speculation:
        defaults |= {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": launch.speculation[0] + 1}
    return launch.arguments(fixed, defaults)


class SGLangAdapter:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._engine = launch, Engine(**engine_arguments(launch))
        # The Engine's own methods would run an event loop inside ours.
        self._manager = self._engine.tokenizer_manager
        self._children = multiprocessing.active_children()
        self._sleeping: set[str] = set()
        self._lora: str | None = None

    async def generate(
        self, request: str, prompt_ids: Sequence[int], params: SamplingParams, seen: Seen | None
    ) -> Answer:
        token_ids: list[int] = []
        log_probs: list[float] = []
        while True:
            settings = {
                "max_new_tokens": params.max_tokens - len(token_ids),
                "temperature": params.temperature,
                "top_p": params.top_p,
                "top_k": params.top_k if params.top_k > 0 else -1,
                "sampling_seed": params.seed if self._launch.per_request_seed else None,
                "stop_token_ids": list(params.stop_ids),
                "ignore_eos": not params.stop_ids,
            }
            about = await self._run(f"{request}{len(token_ids)}", [*prompt_ids, *token_ids], settings, **_images(seen))
            for log_prob, token, *_ in about.get("output_token_logprobs", ()):
                token_ids.append(token)
                log_probs.append(log_prob)
            if token_ids and token_ids[-1] in params.stop_ids:
                return token_ids, log_probs, "stop"
            if len(token_ids) == params.max_tokens:
                return token_ids, log_probs, "length"
            reason = about["finish_reason"]
            if reason["type"] == "abort" and not reason.get("status_code"):
                return token_ids, log_probs, "abort"
            # It cannot ignore the model's end ids and heed ours, so an answer goes on from one that we did not ask for.
            if reason.get("matched") not in token_ids[-1:]:
                raise RuntimeError(f"a request ended early: {reason}")

    async def score(self, request: str, token_ids: Sequence[int]) -> list[float]:
        about = await self._run(request, token_ids, {"max_new_tokens": 1}, logprob_start_len=0)
        return [log_prob for log_prob, *_ in about["input_token_logprobs"][1:]]

    async def likeliest(self, request: str, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        about = await self._run(request, token_ids, {"max_new_tokens": 1}, logprob_start_len=0, top_logprobs_num=1)
        return [(top[0][1], top[0][0]) for top in about["input_top_logprobs"][1:]]

    async def _run(self, request: str, prompt_ids: Sequence[int], settings: dict[str, Any], **more: Any) -> Any:
        given = {"input_ids": list(prompt_ids), "sampling_params": settings, "lora_path": self._lora, **more}
        running = asyncio.create_task(self._engine.async_generate(return_logprob=True, rid=request, **given))
        try:
            output = await asyncio.shield(running)  # Cancelled, it would forget the request, and leave it running.
        except asyncio.CancelledError:
            self._manager.abort_request(request)
            raise
        return output["meta_info"]

    async def abort(self, requests: list[str]) -> None:
        self._manager.abort_request(abort_all=True)

    async def load_adapter(self, directory: Path) -> None:
        await self._flush()
        await self._wake(constants.GPU_MEMORY_TYPE_WEIGHTS)
        if old := self._lora:
            self._lora, unloaded = None, await self._engine.async_unload_lora_adapter(old)
            _require(unloaded.success, unloaded.error_message)
        loaded = await self._engine.async_load_lora_adapter(directory.name, str(directory))
        _require(loaded.success, loaded.error_message)
        self._lora = directory.name

    async def load_weights(self) -> None:
        await self._flush()
        await self._wake(constants.GPU_MEMORY_TYPE_WEIGHTS)
        # A custom loader is given names and tensors only, so each rank's address travels as a name.
        payloads = [
            self._engine.serialize_tensors_per_rank([(f"{self._launch.platform} {outlet}", torch.empty(0))], _LOADER)[0]
            for outlet in self._launch.outlets
        ]
        update = io_struct.UpdateWeightsFromTensorReqInput(serialized_named_tensors=payloads, load_format=_LOADER)
        _require(*await self._manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
        try:
            _require(*await self._manager.update_weights_from_tensor(update))
        finally:
            ended = await self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput())
        _require(*ended)

    async def wake(self) -> None:
        await self._wake(*constants.GPU_MEMORY_ALL_TYPES)

    async def _wake(self, *parts: str) -> None:
        if asleep := [part for part in parts if part in self._sleeping]:
            await self._manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput(tags=asleep))
            self._sleeping -= set(asleep)

    async def sleep(self) -> None:
        await self._flush()
        await self._manager.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput())
        self._sleeping = set(constants.GPU_MEMORY_ALL_TYPES)

    def has_died(self) -> bool:
        return bool(multiprocessing.connection.wait([child.sentinel for child in self._children], timeout=0))

    async def _flush(self) -> None:
        """It waits for the scheduler, which is still busy for a moment after it has answered an abort."""
        if not self._sleeping and not (await self._manager.flush_cache()).success:
            flushed = await self._manager.flush_cache(timeout_s=_IDLE_SECONDS)
            _require(flushed.success, flushed.message)


def _images(seen: Seen | None) -> dict[str, Any]:
    """As pixels. Given files, it would decode the prompt and tokenise it again."""
    pixels = {name: torch.from_numpy(array) for name, array in seen.pixels.items()} if seen else {}
    return {"image_data": [{"format": "processor_output", **pixels}]} if pixels else {}


def _require(success: bool, message: str) -> None:
    """SGLang returns a refusal, and goes on with the weights that it had."""
    if not success:
        raise RuntimeError(f"it refused: {message}")


def load_from_outlet(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """Runs in each of SGLang's ranks."""
    platform, outlet = named_tensors[0][0].split(" ", 1)
    inlet(outlet, get_platform(platform)).drain(model.load_weights)
