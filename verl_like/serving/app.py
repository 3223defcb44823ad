"""The server's routes, and who may use them."""

import asyncio
import hmac
from functools import wraps
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from verl_like.chat.wire.chat_completions import format_stream
from verl_like.chat.wire.error_bodies import format_openai_error
from verl_like.chat.wire.routes import build_chat_routes, build_stream_response, describe_model, read_api_key
from verl_like.config.sections.inference import ServeConfig
from verl_like.errors import RequestError
from verl_like.fleet.base import WeightVersion
from verl_like.rpc.http_server import (
    BodyT,
    Handler,
    build_endpoint,
    check_length,
    is_loopback,
    read_body,
    run_while_connected,
)
from verl_like.serving import completions
from verl_like.serving.chat import ServedChat
from verl_like.serving.generate import generate_for_trainer
from verl_like.serving.model import ServedModel
from verl_like.serving.protocol import CompletionRequest, GenerateRequest, UpdateWeightsRequest
from verl_like.tracking.metrics import to_jsonable

_LIMIT_NAME = "serve.max_request_megabytes"


def build_app(model: ServedModel, settings: ServeConfig, *, token: str, weights_token: str) -> Starlette:
    """Build the ASGI application.

    `weights_token` guards the routes that change the weights, and `token`, unless it is empty, all others but /health.
    """
    max_body_bytes = int(settings.max_request_megabytes * 2**20)
    chat = ServedChat(model)

    def get_chat(request: Request) -> ServedChat:
        _authenticate(request, token)
        return chat

    async def read(request: Request, schema: type[BodyT]) -> BodyT:
        return await read_body(request, schema, max_body_bytes, _LIMIT_NAME)

    async def health(_: Request) -> Response:
        return JSONResponse({"healthy": model.is_healthy}, 200 if model.is_healthy else 503)

    async def retrieve_model(request: Request) -> Any:
        model.check_name(request.path_params["name"])
        return describe_model(model.name)

    async def create_completion(request: Request) -> Any:
        body = await read(request, CompletionRequest)
        completion = to_jsonable(await run_while_connected(request, completions.create_completion(model, body)))
        return build_stream_response(format_stream(completion, body)) if body.stream else completion

    async def generate(request: Request) -> Any:
        return await generate_for_trainer(model, request, await read(request, GenerateRequest))

    async def get_status(_: Request) -> Any:
        return model.get_status()

    async def upload_weights(request: Request) -> Any:
        check_length(request, model.uploads.max_bytes, "the model in float32")
        await model.uploads.add_part(request.path_params["update"], request.path_params["part"], request.stream())
        return {}

    async def update_weights(request: Request) -> Any:
        body = await read(request, UpdateWeightsRequest)
        weight_version = WeightVersion(body.owner, body.version)
        base = WeightVersion(body.base.owner, body.base.version) if body.base else None
        loading = model.update_weights(
            request.path_params["update"], weight_version, body.probe_ids, base=base, num_parts=body.num_parts
        )
        # Shielded, since a cancelled load could leave the engines paused, with only part of the new weights.
        return {"probe": await asyncio.shield(loading), **model.get_status()}

    routes: list[tuple[str, str, Handler, str]] = [
        ("GET", "/v1/models/{name:path}", retrieve_model, token),
        ("POST", "/v1/completions", create_completion, token),
        ("POST", "/v1/generate", generate, token),
        ("GET", "/v1/weights", get_status, token),
        ("PUT", "/v1/weights/{update}/{part:int}", upload_weights, weights_token),
        ("POST", "/v1/weights/{update}", update_weights, weights_token),
    ]
    guarded = [
        Route(path, build_endpoint(_guard(handler, required_token), format_openai_error), methods=[method])
        for method, path, handler, required_token in routes
    ]
    chat_routes = build_chat_routes("/v1", get_chat, max_body_bytes, _LIMIT_NAME)
    return Starlette(routes=[Route("/health", health), *guarded, *chat_routes])


def _guard(handler: Handler, token: str) -> Handler:
    """Wrap a handler so that it authenticates first."""

    @wraps(handler)
    async def guarded(request: Request) -> Any:
        _authenticate(request, token)
        return await handler(request)

    return guarded


def _authenticate(request: Request, token: str) -> None:
    """Require the token or, if there is none, a client that is not a browser and calls a loopback address."""
    if token:
        if not hmac.compare_digest(read_api_key(request).encode(), token.encode()):
            raise RequestError("Send the server's token as the API key, or as Authorization: Bearer TOKEN.", 401)
        return
    # A web page can reach loopback too, under a name of its own (DNS rebinding) or from another origin.
    if not is_loopback(request.url.hostname or "") or "Origin" in request.headers:
        raise RequestError("A server with no token answers only programs that call it by a loopback address.", 403)
