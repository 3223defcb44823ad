"""The tools of an MCP server, through the official SDK."""

import asyncio
import base64
import json
from collections.abc import Collection
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError

from verl_like.agents.replies import Reply
from verl_like.agents.tools.entries import MCPServer
from verl_like.agents.tools.tool import Options, Tool, schema_of
from verl_like.data.images import picture
from verl_like.errors import ConfigError, cause_of

_START_SECONDS = 60


def tools_of(server: MCPServer, wanted: Collection[str] | None) -> list[Tool]:
    connection = _Connection(server)

    async def listing() -> list[Any]:
        try:
            client, tools, cursor = await asyncio.wait_for(connection.client(), _START_SECONDS), [], None
            while True:
                page = await asyncio.wait_for(client.list_tools(cursor=cursor), _START_SECONDS)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools
        finally:
            await connection.close()

    try:
        listed = asyncio.run(listing())
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise ConfigError(f"The MCP server {server.command or server.url} lists no tools: {cause_of(error)}") from None
    return [_ServedTool(connection, tool) for tool in listed if wanted is None or tool.name in wanted]


class _Connection:
    """Made on first use, and again once it is lost. A task holds it, since the one that opens it must close it."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._holder: asyncio.Task[None] | None = None
        self._forgotten: asyncio.Task[None] | None = None

    async def client(self) -> Any:
        if self._holder is None or self._holder.done():
            self._opened = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._opened))
        return await asyncio.shield(self._opened)

    async def _hold(self, opened: asyncio.Future[Any]) -> None:
        server = self._server
        try:
            async with httpx2.AsyncClient(headers=server.headers, timeout=None) as http:
                target: Any = (
                    streamable_http_client(server.url, http_client=http)
                    if server.url
                    else mcp.StdioServerParameters(command=str(server.command), args=server.args, env=server.env)
                )
                async with mcp.Client(target) as client:
                    opened.set_result(client)
                    await asyncio.Event().wait()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)

    async def call(self, name: str, arguments: dict[str, Any], is_retry: bool = False) -> Any:
        client, holder = await self.client(), self._holder
        try:
            return await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            is_forgotten = isinstance(error, SessionNotFoundError)  # The server restarted, or the session expired.
            is_ours = self._holder is holder  # Or another call has found that out, and closed it under this one.
            if is_ours and (is_forgotten or error.code == mcp.types.CONNECTION_CLOSED):
                self._forgotten = holder if is_forgotten else None
                await self.close()
            if is_retry or not (is_forgotten or self._forgotten is holder):
                raise
        return await self.call(name, arguments, is_retry=True)  # It did not run, so this is its first time.

    async def close(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            holder.cancel()
            await asyncio.wait([holder])


def _text_of(part: Any) -> str:
    """A resource that is not text is known by its URI."""
    if part.type == "resource":
        return getattr(part.resource, "text", None) or str(part.resource.uri)
    return str(part.uri) if part.type == "resource_link" else getattr(part, "text", "")


class _ServedTool(Tool):
    def __init__(self, connection: _Connection, listed: Any) -> None:
        self._connection = connection
        self.schema = schema_of(listed.name, listed.description or "", listed.input_schema)

    async def run(self, state: Any, arguments: dict[str, Any], options: Options) -> Reply:
        result = await self._connection.call(self.name, arguments)
        text = "\n".join(filter(None, map(_text_of, result.content)))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        return Reply(text, [picture(base64.b64decode(part.data)) for part in result.content if part.type == "image"])

    async def shut_down(self) -> None:
        await self._connection.close()
