"""`POST /v1/generate`: a trainer's requests, one at a time or a group in one call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import StreamingResponse

from verl_like.chat.constraints import ConstraintError, build_constraint
from verl_like.chat.wire.error_bodies import format_openai_error
from verl_like.chat.wire.fields import list_stop_strings
from verl_like.errors import RequestError
from verl_like.fleet.base import WeightVersion
from verl_like.fleet.remote.server_client import CONSTRAINT_FAILED
from verl_like.rollout.requests import SamplingParams
from verl_like.rpc.http_server import build_endpoint, run_while_connected
from verl_like.serving.model import ServedModel
from verl_like.serving.protocol import GenerateRequest


async def generate_for_trainer(model: ServedModel, request: Request, body: GenerateRequest) -> Any:
    """Return one response, or with `seeds` a stream of them."""
    params = SamplingParams(
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        constraint=build_constraint(body.constraint.kind, body.constraint.text) if body.constraint else None,
        stop_ids=frozenset(body.stop_ids),
        stop=list_stop_strings(body.stop),
        resumed_tokens=min(body.resumed_tokens, len(body.prompt_ids)),
        hints=tuple(map(tuple, body.hints)),
    )
    version = WeightVersion(body.owner, body.version)
    await model.check_constraint(params.constraint)

    async def generate_one(seed: int) -> dict[str, Any]:
        with model.admit(1):
            generating = model.generate_partial(version, body.prompt_ids, replace(params, seed=seed))
            try:
                generation = await run_while_connected(request, generating)
            except ConstraintError as error:
                raise RequestError(str(error), CONSTRAINT_FAILED) from None
            return vars(generation) | {"log_probs": list(generation.log_probs)}

    if not body.seeds:
        return await generate_one(body.seed)
    model.check_request(body.prompt_ids, params)
    return StreamingResponse(_stream_replies(request, generate_one, body.seeds), media_type="application/jsonl")


async def _stream_replies(
    request: Request, generate_one: Callable[[int], Awaitable[dict[str, Any]]], seeds: Sequence[int]
) -> AsyncIterator[bytes]:
    """Yield a line for each seed as it ends, with its index, and the status and body that it would have had alone."""

    async def build_line(index: int, seed: int) -> bytes:
        async def generate(_: Request) -> Any:
            return await generate_one(seed)

        response = await build_endpoint(generate, format_openai_error)(request)
        return b'{"index": %d, "status": %d, "reply": %b}\n' % (index, response.status_code, response.body)

    pending = {asyncio.create_task(build_line(index, seed)) for index, seed in enumerate(seeds)}
    try:
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            yield b"".join(task.result() for task in done)
    finally:
        for task in pending:
            task.cancel()
