"""The routes, and who may use them."""

import asyncio
import hmac
import ipaddress
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from verl_like.config.files.limits import MOST_DEPTH, check_size
from verl_like.config.sections.serving import ServeConfig
from verl_like.errors import EngineLost, UserError, WorkerError, WorkerLost
from verl_like.fleet.base import WeightVersion
from verl_like.rollout.requests import SamplingParams
from verl_like.serving import openai
from verl_like.serving.messages import Chat, Completion, Generate, OpenAIRequest, Refusal, Update
from verl_like.serving.model import ServedModel
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
Handler = Callable[[Request], Awaitable[Any]]

_MOST_KEYS, _MOST_VALUES = 2**16, 2**22  # In all the objects of a body, and in those and its lists.


def application(model: ServedModel, settings: ServeConfig, token: str, weights_token: str) -> Starlette:
    """`token`, if there is one, guards every route but /health, and `weights_token` the weights."""

    async def read(request: Request, kind: type[M]) -> M:
        return _parsed(await _body(request, int(settings.max_request_megabytes * 2**20)), kind)

    async def health(_: Request) -> Response:
        return JSONResponse({"healthy": model.is_healthy}, 200 if model.is_healthy else 503)

    card = {"id": model.name, "object": "model", "created": 0, "owned_by": "user"}

    async def models(_: Request) -> Any:
        return {"object": "list", "data": [card]}

    async def one_model(request: Request) -> Any:
        model.check_name(request.path_params["name"])
        return card

    async def unknown(request: Request) -> Any:
        raise Refusal(
            "There is no such route. Of OpenAI's, /v1/chat/completions, /v1/completions and /v1/models are served.", 404
        )

    async def completions(request: Request) -> Any:
        asked = await read(request, Completion)
        return _perhaps_streamed(asked, await _while_connected(request, openai.complete(model, asked)))

    async def chat(request: Request) -> Any:
        asked = await read(request, Chat)
        return _perhaps_streamed(asked, await _while_connected(request, openai.chat(model, asked)))

    async def generate(request: Request) -> Any:
        asked = await read(request, Generate)
        params = SamplingParams(
            *(asked.max_tokens, asked.temperature, asked.top_p, asked.top_k),
            *(frozenset(asked.stop_ids), asked.seed, tuple(map(tuple, asked.hints))),
        )
        with model.admitting(1):
            piece = model.generate_partial(WeightVersion(asked.owner, asked.version), asked.prompt_ids, params)
            return vars(await _while_connected(request, piece))

    async def about(_: Request) -> Any:
        return model.about()

    async def upload(request: Request) -> Any:
        _check_length(request, model.uploads.most_bytes, "the model in float32")
        await model.uploads.add(request.path_params["update"], request.path_params["part"], request.stream())
        return {}

    async def update(request: Request) -> Any:
        asked = await read(request, Update)
        loading = model.update(
            request.path_params["update"], WeightVersion(asked.owner, asked.version), asked.probe_ids
        )
        return {"probe": await asyncio.shield(loading), **model.about()}

    routes: list[tuple[str, str, Handler]] = [
        ("GET", "/v1/models", models),
        ("GET", "/v1/models/{name:path}", one_model),
        ("POST", "/v1/completions", completions),
        ("POST", "/v1/chat/completions", chat),
        ("POST", "/v1/generate", generate),
        ("GET", "/v1/weights", about),
        ("PUT", "/v1/weights/{update}/{part:int}", upload),
        ("POST", "/v1/weights/{update}", update),
        ("POST", "/v1/{other:path}", unknown),
    ]
    guarded = [
        Route(path, _guarded(handler, weights_token if handler in (upload, update) else token), methods=[method])
        for method, path, handler in routes
    ]
    return Starlette(routes=[Route("/health", health), *guarded])


def _guarded(handler: Handler, token: str) -> Handler:
    async def answer(request: Request) -> Response:
        try:
            _check_sender(request, token)
            reply = await handler(request)
            return reply if isinstance(reply, Response) else Response(json.dumps(reply), media_type="application/json")
        except Refusal as refusal:
            return _error(refusal, refusal.status)
        except (UserError, ClientDisconnect) as error:
            return _error(error, 400)
        except (WorkerError, OSError) as error:
            logger.warning("%s %s failed: %s", request.method, handler.__name__, error)
            return _error(error, 503 if isinstance(error, EngineLost | WorkerLost) else 500)

    return answer


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Once its body is read. If the client hangs up, the work is cancelled, down to the engine."""
    working, hanging_up = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        hanging_up.cancel()


def _check_sender(request: Request, token: str) -> None:
    if token:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
            raise Refusal("Send the server's token as Authorization: Bearer TOKEN.", 401)
        return
    # A web page can reach loopback too, under a name of its own or from another origin.
    is_local = request.url.hostname == "localhost"
    with suppress(ValueError):
        is_local = is_local or ipaddress.ip_address(request.url.hostname or "").is_loopback
    if not is_local or "Origin" in request.headers:
        raise Refusal("A server with no token answers only programs that call it by a loopback address.", 403)


def _check_length(request: Request, most: int, reason: str, length: int = 0) -> None:
    if max(length, int(request.headers.get("Content-Length", 0))) > most:
        raise Refusal(f"A request may have {most} bytes ({reason}).", 413)


async def _body(request: Request, most: int) -> bytearray:
    _check_length(request, most, reason := "serve.max_request_megabytes")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_length(request, most, reason, len(body))
    return body


def _parsed(body: bytearray, kind: type[M]) -> M:
    keys = 0

    def counted(entries: dict[str, Any]) -> dict[str, Any]:
        nonlocal keys
        if (keys := keys + len(entries) + 1) > _MOST_KEYS:
            raise Refusal(f"The objects of a body may have {_MOST_KEYS:,} keys in all.")
        return entries

    try:
        given = json.loads(body, object_hook=counted)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise Refusal(f"The body must be a JSON object, nested at most {MOST_DEPTH} deep.")
    try:
        check_size(given, _MOST_VALUES)
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(f"{first['loc'][0] if first['loc'] else 'The body'!s:.100}: {first['msg']}.") from None
    except ValueError as error:
        raise Refusal(f"The body is refused: {error}.") from None


def _perhaps_streamed(asked: OpenAIRequest, reply: dict[str, Any]) -> Any:
    if not asked.stream:
        return to_jsonable(reply)
    return Response("".join(openai.events(to_jsonable(reply), asked)), media_type="text/event-stream")


def _error(error: Exception, status: int) -> Response:
    body = {"error": {"message": str(error), "type": "invalid_request_error" if status < 500 else "server_error"}}
    return Response(json.dumps(body), status, {"Retry-After": "1"} if status in (429, 503) else {}, "application/json")
