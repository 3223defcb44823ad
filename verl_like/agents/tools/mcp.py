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
from verl_like.agents.tools.tool import Tool, ToolKwargs, build_schema
from verl_like.data.images import picture
from verl_like.errors import ConfigError, describe_error

_START_TIMEOUT_SECONDS = 60


def list_server_tools(server: MCPServer, selected: Collection[str] | None) -> list[Tool]:
    """Ask a server for its tools, and return the selected ones, or all. The tools reconnect when they are called."""
    connection = _Connection(server)

    async def fetch_all_pages() -> list[Any]:
        try:
            client = await asyncio.wait_for(connection.connect(), _START_TIMEOUT_SECONDS)
            tools, cursor = [], None
            while True:
                page = await asyncio.wait_for(client.list_tools(cursor=cursor), _START_TIMEOUT_SECONDS)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools
        finally:
            await connection.close()

    try:
        listed = asyncio.run(fetch_all_pages())
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise ConfigError(
            f"The MCP server {server.command or server.url} lists no tools: {describe_error(error)}"
        ) from None
    return [_MCPTool(connection, tool) for tool in listed if selected is None or tool.name in selected]


class _Connection:
    """A connection to a server, opened on first use and again after it is lost.

    One task owns it, since the SDK requires the task that opens a client to close it.
    """

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._owner: asyncio.Task[None] | None = None
        self._expired_owner: asyncio.Task[None] | None = None  # The last owner whose session the server dropped.

    async def connect(self) -> Any:
        if self._owner is None or self._owner.done():
            self._opened = asyncio.get_running_loop().create_future()
            self._owner = asyncio.create_task(self._hold_open(self._opened))
        return await asyncio.shield(self._opened)

    async def _hold_open(self, opened: asyncio.Future[Any]) -> None:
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
        """Call a tool, and retry once on a new connection if the server no longer knows the session."""
        client = await self.connect()
        owner = self._owner
        try:
            return await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            is_expired = isinstance(error, SessionNotFoundError)  # The server restarted, or the session expired.
            is_current = self._owner is owner  # Otherwise another call has already closed the connection.
            if is_current and (is_expired or error.code == mcp.types.CONNECTION_CLOSED):
                self._expired_owner = owner if is_expired else None
                await self.close()
            if is_retry or not (is_expired or self._expired_owner is owner):
                raise
        return await self.call(name, arguments, is_retry=True)  # The tool did not run, so a retry is safe.

    async def close(self) -> None:
        owner, self._owner = self._owner, None
        if owner:
            owner.cancel()
            await asyncio.wait([owner])


def _extract_text(part: Any) -> str:
    """Return the text of one part of a result. A resource that is not text is shown as its URI."""
    if part.type == "resource":
        return getattr(part.resource, "text", None) or str(part.resource.uri)
    return str(part.uri) if part.type == "resource_link" else getattr(part, "text", "")


class _MCPTool(Tool):
    """One tool of an MCP server."""

    def __init__(self, connection: _Connection, listed: Any) -> None:
        self._connection = connection
        self.schema = build_schema(listed.name, listed.description or "", listed.input_schema)

    async def run(self, state: Any, arguments: dict[str, Any], tool_kwargs: ToolKwargs) -> Reply:
        result = await self._connection.call(self.name, arguments)
        text = "\n".join(filter(None, map(_extract_text, result.content)))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        return Reply(text, [picture(base64.b64decode(part.data)) for part in result.content if part.type == "image"])

    async def shut_down(self) -> None:
        await self._connection.close()
