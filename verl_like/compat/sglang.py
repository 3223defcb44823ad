"""SGLang's internals. The class here is built in SGLang's environment only."""

from typing import Any

from verl_like.compat.guard import Library

SGLANG = Library("sglang")

_IDLE_TIMEOUT_SECONDS = 30.0


def raise_if_refused(success: bool, message: str) -> None:
    """Raise for a refusal, which SGLang only returns, while it goes on with the weights that it had."""
    if not success:
        raise RuntimeError(f"it refused: {message}")


class AsyncEngineControl:
    """Async abort, weight sync and memory control of an SGLang `Engine`, through its tokenizer manager.

    The Engine's public methods for these are blocking, and would run an event loop inside the caller's.
    """

    def __init__(self, engine: Any) -> None:
        manager = SGLANG.get(engine, "tokenizer_manager")
        self._abort_request = SGLANG.get(manager, "abort_request")
        self._flush_cache = SGLANG.get(manager, "flush_cache")
        self._begin_update = SGLANG.get(manager, "begin_weight_update")
        self._update_weights = SGLANG.get(manager, "update_weights_from_tensor")
        self._end_update = SGLANG.get(manager, "end_weight_update")
        self._release_memory = SGLANG.get(manager, "release_memory_occupation")
        self._resume_memory = SGLANG.get(manager, "resume_memory_occupation")
        self._messages = SGLANG.import_module("sglang.srt.managers.io_struct")

    def abort(self, request_id: str) -> None:
        """Abort every request whose id starts with this one."""
        self._abort_request(request_id)

    def abort_all(self) -> None:
        """Abort every request that has reached the engine."""
        self._abort_request(abort_all=True)

    async def flush_cache(self) -> None:
        """Empty the prefix cache. This waits for the scheduler, which stays busy for a moment after an abort."""
        if not (await self._flush_cache()).success:
            flushed = await self._flush_cache(timeout_s=_IDLE_TIMEOUT_SECONDS)
            raise_if_refused(flushed.success, flushed.message)

    async def update_weights(self, payloads: list[Any], loader: str) -> None:
        """Run one weight update session, in which each rank passes its serialized payload to the custom `loader`."""
        update = self._build("UpdateWeightsFromTensorReqInput", serialized_named_tensors=payloads, load_format=loader)
        raise_if_refused(*await self._begin_update(self._build("BeginWeightUpdateReqInput")))
        try:
            raise_if_refused(*await self._update_weights(update))
        finally:
            ended = await self._end_update(self._build("EndWeightUpdateReqInput"))
        raise_if_refused(*ended)

    async def release_memory(self) -> None:
        """Give up all the engine's device memory."""
        await self._release_memory(self._build("ReleaseMemoryOccupationReqInput"))

    async def resume_memory(self, tags: list[str]) -> None:
        """Take back these parts of the engine's device memory."""
        await self._resume_memory(self._build("ResumeMemoryOccupationReqInput", tags=tags))

    def _build(self, message_class: str, **fields: Any) -> Any:
        return SGLANG.get(self._messages, message_class)(**fields)
