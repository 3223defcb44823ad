"""The server's HTTP layer: its routes, authentication, limits on requests, and error responses."""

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

from verl_like.config.files.limits import MAX_DEPTH, check_size
from verl_like.config.sections.inference import ServeConfig
from verl_like.errors import EngineLost, UserError, WorkerError, WorkerLost
from verl_like.fleet.base import WeightVersion
from verl_like.rollout.requests import SamplingParams
from verl_like.serving import openai
from verl_like.serving.model import ServedModel
from verl_like.serving.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerateRequest,
    OpenAIRequest,
    RequestError,
    UpdateWeightsRequest,
)
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)
Handler = Callable[[Request], Awaitable[Any]]

_MAX_BODY_KEYS = 2**16  # In all the objects of a body.
_MAX_BODY_VALUES = 2**22  # In all its objects and lists.


def build_app(model: ServedModel, settings: ServeConfig, *, token: str, weights_token: str) -> Starlette:
    """Build the ASGI application.

    `weights_token` guards the routes that change the weights, and `token`, unless it is empty, all others but /health.
    """
    max_body_bytes = int(settings.max_request_megabytes * 2**20)
    model_entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "user"}

    async def read(request: Request, schema: type[BodyT]) -> BodyT:
        return _parse_body(await _read_body(request, max_body_bytes), schema)

    async def health(_: Request) -> Response:
        return JSONResponse({"healthy": model.is_healthy}, 200 if model.is_healthy else 503)

    async def list_models(_: Request) -> Any:
        return {"object": "list", "data": [model_entry]}

    async def retrieve_model(request: Request) -> Any:
        model.check_name(request.path_params["name"])
        return model_entry

    async def create_completion(request: Request) -> Any:
        body = await read(request, CompletionRequest)
        reply = await _run_while_connected(request, openai.create_completion(model, body))
        return _encode_openai_reply(body, reply)

    async def create_chat_completion(request: Request) -> Any:
        body = await read(request, ChatCompletionRequest)
        reply = await _run_while_connected(request, openai.create_chat_completion(model, body))
        return _encode_openai_reply(body, reply)

    async def generate(request: Request) -> Any:
        body = await read(request, GenerateRequest)
        params = SamplingParams(
            max_tokens=body.max_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            stop_ids=frozenset(body.stop_ids),
            seed=body.seed,
            hints=tuple(map(tuple, body.hints)),
        )
        with model.admit(1):
            generating = model.generate_partial(WeightVersion(body.owner, body.version), body.prompt_ids, params)
            return vars(await _run_while_connected(request, generating))

    async def get_status(_: Request) -> Any:
        return model.get_status()

    async def upload_weights(request: Request) -> Any:
        _check_length(request, model.uploads.max_bytes, "the model in float32")
        await model.uploads.add_part(request.path_params["update"], request.path_params["part"], request.stream())
        return {}

    async def update_weights(request: Request) -> Any:
        body = await read(request, UpdateWeightsRequest)
        weight_version = WeightVersion(body.owner, body.version)
        loading = model.update_weights(request.path_params["update"], weight_version, body.probe_ids)
        # Shielded, since a cancelled load could leave the engines paused, with only part of the new weights.
        return {"probe": await asyncio.shield(loading), **model.get_status()}

    async def reject_unknown_route(_: Request) -> Any:
        raise RequestError(
            "There is no such route. Of OpenAI's, /v1/chat/completions, /v1/completions and /v1/models are served.", 404
        )

    routes: list[tuple[str, str, Handler, str]] = [
        ("GET", "/v1/models", list_models, token),
        ("GET", "/v1/models/{name:path}", retrieve_model, token),
        ("POST", "/v1/completions", create_completion, token),
        ("POST", "/v1/chat/completions", create_chat_completion, token),
        ("POST", "/v1/generate", generate, token),
        ("GET", "/v1/weights", get_status, token),
        ("PUT", "/v1/weights/{update}/{part:int}", upload_weights, weights_token),
        ("POST", "/v1/weights/{update}", update_weights, weights_token),
        ("POST", "/v1/{other:path}", reject_unknown_route, token),
    ]
    guarded = [
        Route(path, _build_endpoint(handler, required_token), methods=[method])
        for method, path, handler, required_token in routes
    ]
    return Starlette(routes=[Route("/health", health), *guarded])


def _build_endpoint(handler: Handler, token: str) -> Handler:
    """Wrap a handler so that it authenticates first, and returns its result or its error as JSON."""

    async def endpoint(request: Request) -> Response:
        try:
            _authenticate(request, token)
            reply = await handler(request)
            return reply if isinstance(reply, Response) else Response(json.dumps(reply), media_type="application/json")
        except RequestError as error:
            return _build_error_response(error, error.status)
        except (UserError, ClientDisconnect) as error:
            return _build_error_response(error, 400)
        except (WorkerError, OSError) as error:
            logger.warning("%s %s failed: %s", request.method, handler.__name__, error)
            return _build_error_response(error, 503 if isinstance(error, EngineLost | WorkerLost) else 500)

    return endpoint


async def _run_while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it, down to the engine, if the client disconnects. The body must have been read."""
    task = asyncio.create_task(work)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


def _authenticate(request: Request, token: str) -> None:
    """Require the bearer token or, if there is none, a client that is not a browser and calls a loopback address."""
    if token:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
            raise RequestError("Send the server's token as Authorization: Bearer TOKEN.", 401)
        return
    # A web page can reach loopback too, under a name of its own (DNS rebinding) or from another origin.
    is_local = request.url.hostname == "localhost"
    with suppress(ValueError):
        is_local = is_local or ipaddress.ip_address(request.url.hostname or "").is_loopback
    if not is_local or "Origin" in request.headers:
        raise RequestError("A server with no token answers only programs that call it by a loopback address.", 403)


def _check_length(request: Request, max_bytes: int, limit_name: str, received_bytes: int = 0) -> None:
    """Reject a request whose declared or received length is over a limit."""
    if max(received_bytes, int(request.headers.get("Content-Length", 0))) > max_bytes:
        raise RequestError(f"A request may have {max_bytes} bytes ({limit_name}).", 413)


async def _read_body(request: Request, max_bytes: int) -> bytearray:
    limit_name = "serve.max_request_megabytes"
    _check_length(request, max_bytes, limit_name)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_length(request, max_bytes, limit_name, len(body))
    return body


def _parse_body(body: bytearray, schema: type[BodyT]) -> BodyT:
    """Parse and validate a JSON body, within limits on its size. A field that is null counts as absent."""
    num_keys = 0

    def count_keys(entries: dict[str, Any]) -> dict[str, Any]:
        nonlocal num_keys
        num_keys += len(entries) + 1  # An empty object takes memory too.
        if num_keys > _MAX_BODY_KEYS:
            raise RequestError(f"The objects of a body may have {_MAX_BODY_KEYS:,} keys in all.")
        return entries

    try:
        fields = json.loads(body, object_hook=count_keys)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise RequestError(f"The body must be a JSON object, nested at most {MAX_DEPTH} deep.")
    try:
        check_size(fields, _MAX_BODY_VALUES)
        return schema.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else "The body"
        raise RequestError(f"{field!s:.100}: {first['msg']}.") from None
    except ValueError as error:
        raise RequestError(f"The body is refused: {error}.") from None


def _encode_openai_reply(request: OpenAIRequest, reply: dict[str, Any]) -> Any:
    """Return the reply as JSON values or, if the client asked for a stream, as a response of server-sent events."""
    reply = to_jsonable(reply)
    if not request.stream:
        return reply
    return Response("".join(openai.format_stream_events(reply, request)), media_type="text/event-stream")


def _build_error_response(error: Exception, status: int) -> Response:
    """Return an error in OpenAI's format."""
    body = {"error": {"message": str(error), "type": "invalid_request_error" if status < 500 else "server_error"}}
    headers = {"Retry-After": "1"} if status in (429, 503) else {}
    return Response(json.dumps(body), status, headers, media_type="application/json")
