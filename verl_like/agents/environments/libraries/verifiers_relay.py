"""One address for the model client of verifiers, behind which each episode reaches its own endpoint of the gateway."""

import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import verifiers.v1 as vf
from aiohttp import web

from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, TURN_LIMIT_EXCEEDED

_MAX_BODY_BYTES = 2**30
_FORWARDED_HEADERS = ("Content-Type", "anthropic-version")


class GatewayRelay:
    """A server on loopback that forwards a request by its model's name, which is secret to one episode.

    verifiers builds an HTTP client for each address that it is given, and keeps it until it exits. So an address for
    each episode would leak a client for each.
    """

    def __init__(self) -> None:
        self._endpoints: dict[str, tuple[str, str]] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serve until the block ends."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/v1/{path:.+}", self._forward)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._client = vf.EvalClientConfig(base_url=base_url, api_key_var="")
        try:
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session:
                yield
        finally:
            await runner.cleanup()

    @contextmanager
    def route_to(self, base_url: str, api_key: str) -> Iterator[vf.ModelContext]:
        """Give an episode the model context with which its requests reach that endpoint."""
        model = f"policy-{secrets.token_hex(16)}"
        self._endpoints[model] = base_url, api_key
        try:
            yield vf.ModelContext(model=model, client=self._client)
        finally:
            del self._endpoints[model]

    async def _forward(self, request: web.Request) -> web.Response:
        if not (endpoint := self._endpoints.get((await request.json()).get("model"))):
            return web.json_response({"error": {"message": "No open episode has this model."}}, status=404)
        base_url, api_key = endpoint
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        headers["Authorization"] = f"Bearer {api_key}"
        url = f"{base_url}/{request.match_info['path']}"
        async with self._session.post(url, data=await request.read(), headers=headers) as reply:
            body = await reply.read()  # A stream is read whole, as verifiers does with it anyway.
        if not reply.ok:  # verifiers' own harnesses end their run, and have it scored, only at this code.
            body = body.replace(TURN_LIMIT_EXCEEDED.encode(), CONTEXT_LENGTH_EXCEEDED.encode())
        return web.Response(status=reply.status, body=body, content_type=reply.content_type)
