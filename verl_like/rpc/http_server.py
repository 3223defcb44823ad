"""What the package's HTTP servers share: sockets, limits on request bodies, cancellation and error responses."""

import asyncio
import ipaddress
import json
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from verl_like.config.files.limits import MAX_DEPTH, check_size
from verl_like.errors import EngineLost, RequestError, UserError, WorkerError, WorkerLost

logger = logging.getLogger(__name__)

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)
Handler = Callable[[Request], Awaitable[Any]]
"""Answers a request, with a response or with JSON values."""

_MAX_BODY_KEYS = 2**16  # In all the objects of a body.
_MAX_BODY_VALUES = 2**22  # In all its objects and lists.
_TEMPORARY_STATUSES = (429, 503)


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind a port, which refuses connections until the socket listens. Port 0 takes a free one. Raises OSError."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only with this protocol.
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def get_url(listener: socket.socket) -> str:
    """Return `http://ADDRESS:PORT` of a bound socket."""
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def is_loopback(host: str) -> bool:
    """Tell whether a host is `localhost` or a loopback address. No other name is resolved."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def build_endpoint(handler: Handler, format_error: Callable[[RequestError], Any]) -> Handler:
    """Wrap a handler so that its result, or its error in the form that `format_error` gives it, is sent as JSON."""

    async def endpoint(request: Request) -> Response:
        try:
            reply = await handler(request)
            return reply if isinstance(reply, Response) else Response(json.dumps(reply), media_type="application/json")
        except RequestError as error:
            return refuse(error)
        except (UserError, ClientDisconnect) as error:
            return refuse(RequestError(str(error)))
        except (WorkerError, OSError) as error:
            logger.warning("%s %s failed: %s", request.method, handler.__name__, error)
            return refuse(RequestError(str(error), 503 if isinstance(error, EngineLost | WorkerLost) else 500))

    def refuse(error: RequestError) -> Response:
        headers = {}
        if error.status in _TEMPORARY_STATUSES:
            headers["Retry-After"] = "1"
        elif error.status < 500:  # OpenAI's and Anthropic's clients would retry some of these.
            headers["x-should-retry"] = "false"
        return Response(json.dumps(format_error(error)), error.status, headers, media_type="application/json")

    return endpoint


async def run_while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it if the client disconnects. The body must have been read."""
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


def check_length(request: Request, max_bytes: int, limit_name: str, received_bytes: int = 0) -> None:
    """Refuse a request whose declared or received length is over a limit."""
    if max(received_bytes, int(request.headers.get("Content-Length", 0))) > max_bytes:
        raise RequestError(f"A request may have {max_bytes} bytes ({limit_name}).", 413)


async def read_body(request: Request, schema: type[BodyT], max_bytes: int, limit_name: str) -> BodyT:
    """Read, parse and validate a JSON body, within limits on its size. A field that is null counts as absent."""
    check_length(request, max_bytes, limit_name)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_length(request, max_bytes, limit_name, len(body))
    return parse_body(body, schema)


def parse_body(body: bytes | bytearray, schema: type[BodyT]) -> BodyT:
    """Parse and validate a JSON body that has been read."""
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
        cause = "This server does not know the field. Remove it" if first["type"] == "extra_forbidden" else first["msg"]
        raise RequestError(f"{field!s:.100}: {cause}.") from None
    except ValueError as error:
        raise RequestError(f"The body is refused: {error}.") from None
