"""The HTTP routes of OpenAI's chat completions and responses and of Anthropic's messages, over any backend."""

from collections.abc import Callable
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from verl_like.chat.wire import anthropic, chat_completions, response_output, responses
from verl_like.chat.wire.error_bodies import format_anthropic_error, format_openai_error
from verl_like.chat.wire.fields import Json
from verl_like.chat.wire.response_store import ResponseStore
from verl_like.chat.wire.types import ChatReply, ChatRequest
from verl_like.errors import RequestError
from verl_like.rpc.http_server import BodyT, build_endpoint, read_body, run_while_connected


class ChatBackend(Protocol):
    """What answers the requests. Its methods may raise RequestError."""

    name: str  # Of the model.
    responses: ResponseStore

    async def complete(self, request: ChatRequest) -> ChatReply:
        """Sample `request.n` turns. It is cancelled if the client disconnects."""

    def count_tokens(self, request: ChatRequest) -> int:
        """Count the tokens of the request's prompt."""


def read_api_key(request: Request) -> str:
    """Return the key that a client sent, as Anthropic's or as OpenAI's client does, or "" if it sent none."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return request.headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")


def build_chat_routes(
    prefix: str,
    get_backend: Callable[[Request], ChatBackend],
    max_body_bytes: int,
    limit_name: str = "this server's limit",
) -> list[Route]:
    """Build the routes under `prefix`, which may have path parameters. The last takes every other path under it.

    `get_backend` authenticates a request, before its body is read. `limit_name` says what sets `max_body_bytes`.
    """
    handlers = _Handlers(get_backend, max_body_bytes, limit_name)
    openai_routes = [
        ("POST", "chat/completions", handlers.create_chat_completion),
        ("POST", "responses", handlers.create_response),
        ("GET", "models", handlers.list_models),
        ("GET", "models/{name:path}", handlers.retrieve_model),
    ]
    anthropic_routes = [
        ("POST", "messages", handlers.create_message),
        ("POST", "messages/count_tokens", handlers.count_tokens),
        # Anthropic's client adds /v1 to its base URL, which may be the one that OpenAI's client takes.
        ("POST", "v1/messages", handlers.create_message),
        ("POST", "v1/messages/count_tokens", handlers.count_tokens),
        ("GET", "v1/models", handlers.list_models),
        ("GET", "v1/models/{name:path}", handlers.retrieve_model),
    ]
    routes = [
        Route(f"{prefix}/{path}", build_endpoint(handler, format_error), methods=[method])
        for table, format_error in ((openai_routes, format_openai_error), (anthropic_routes, format_anthropic_error))
        for method, path, handler in table
    ]
    unknown = build_endpoint(handlers.refuse_unknown_route, format_openai_error)
    return [*routes, Route(f"{prefix}/{{other:path}}", unknown, methods=["GET", "POST", "DELETE"])]


def build_stream_response(events: str) -> Response:
    """Build the response that carries formatted server-sent events."""
    return Response(events, media_type="text/event-stream")


class _Handlers:
    """One method for each route."""

    def __init__(self, get_backend: Callable[[Request], ChatBackend], max_body_bytes: int, limit_name: str) -> None:
        self._get_backend = get_backend
        self._max_body_bytes = max_body_bytes
        self._limit_name = limit_name

    async def _accept(self, request: Request, schema: type[BodyT]) -> tuple[ChatBackend, BodyT]:
        backend = self._get_backend(request)
        return backend, await read_body(request, schema, self._max_body_bytes, self._limit_name)

    async def create_chat_completion(self, request: Request) -> Any:
        backend, body = await self._accept(request, chat_completions.ChatCompletionBody)
        reply = await run_while_connected(request, backend.complete(chat_completions.decode_request(body)))
        completion = chat_completions.encode_reply(reply)
        return build_stream_response(chat_completions.format_stream(completion, body)) if body.stream else completion

    async def create_response(self, request: Request) -> Any:
        backend, body = await self._accept(request, responses.ResponseBody)
        items = responses.list_items(body, backend.responses)
        reply = await run_while_connected(request, backend.complete(responses.decode_request(body, items)))
        response = response_output.encode_reply(reply, body)
        if body.store:
            backend.responses.add(reply.id, items + response["output"])
        return build_stream_response(response_output.format_stream(response)) if body.stream else response

    async def create_message(self, request: Request) -> Any:
        backend, body = await self._accept(request, anthropic.MessagesBody)
        reply = await run_while_connected(request, backend.complete(anthropic.decode_request(body)))
        message = anthropic.encode_reply(reply)
        return build_stream_response(anthropic.format_stream(message)) if body.stream else message

    async def count_tokens(self, request: Request) -> Json:
        backend, body = await self._accept(request, anthropic.MessagesBody)
        return {"input_tokens": backend.count_tokens(anthropic.decode_request(body))}

    async def list_models(self, request: Request) -> Json:
        name = self._get_backend(request).name
        return {"object": "list", "data": [describe_model(name)], "has_more": False, "first_id": name, "last_id": name}

    async def retrieve_model(self, request: Request) -> Json:
        return describe_model(self._get_backend(request).name)

    async def refuse_unknown_route(self, request: Request) -> None:
        self._get_backend(request)
        raise RequestError(
            f"There is no route {request.method} {request.path_params['other']:.100}. For a conversation, POST to "
            "chat/completions, responses or messages.",
            404,
        )


def describe_model(name: str) -> Json:
    """Describe a model, with OpenAI's fields and with Anthropic's, since both clients ask at one path."""
    openai_fields = {"object": "model", "created": 0, "owned_by": "user"}
    anthropic_fields = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, "display_name": name, **openai_fields, **anthropic_fields}
