"""A harness for verifiers that chats and calls the task's tools, as its `null` harness does, but inside the process.

That one installs its own dependencies from the package index, and starts an interpreter for every turn.
"""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from verl_like.agents.environments.libraries.adapter import is_limit_refusal

__all__ = ["ChatHarness"]


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Samples turns and runs their tool calls, until a turn makes none or the episode reaches a limit."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        """Continue the conversation in `data`. `endpoint` is verifiers' own server, which records the trace."""
        messages = self._build_messages(data)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(
                aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout())
            )
            schemas, dispatch, connections = await connect_mcp({"mcpServers": servers}, stack)
            request = {"model": ctx.model, "messages": messages} | ({"tools": schemas} if schemas else {})
            while True:
                async with session.post(f"{endpoint}/chat/completions", json=request) as reply:
                    if not reply.ok:
                        error = await reply.text()
                        if is_limit_refusal(error):  # What there is so far is scored.
                            trace.stop("limit_reached")
                        return vf.ProgramResult(exit_code=1, stdout="", stderr=error)
                    message = (await reply.json())["choices"][0]["message"]
                messages.append(message)
                if not message.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                for call in message["tool_calls"]:
                    name, arguments = call["function"]["name"], _parse_arguments(call["function"]["arguments"])
                    result = {"role": "tool", "tool_call_id": call["id"], "name": name}
                    verdict = await _ask_gate(session, tool_interception_url, call["id"], name, arguments)
                    if verdict["action"] == "stop":
                        return vf.ProgramResult(exit_code=1, stdout="", stderr=verdict["reason"])
                    if verdict["action"] == "deny":
                        result = verdict["message"]
                    elif name not in dispatch:
                        result["content"] = f"Error: there is no tool {name:.60}; there are {', '.join(dispatch)}"
                    elif arguments is None:
                        result["content"] = "Error: the arguments are not a JSON object"
                    else:
                        result["content"] = await call_mcp(connections, dispatch, name, arguments)
                    messages.append(bound_tool_message(result))

    def _build_messages(self, data: vf.TaskData) -> list[dict[str, Any]]:
        system_prompt, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if isinstance(prompt, str):
            return [*messages, {"role": "user", "content": prompt}]
        return [*messages, *map(message_to_wire, prompt or ())]


def _parse_arguments(text: str) -> dict[str, Any] | None:
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


async def _ask_gate(
    session: aiohttp.ClientSession, url: str | None, call_id: str, name: str, arguments: dict[str, Any] | None
) -> dict[str, Any]:
    """Ask the task's `intercept` and `stop` hooks whether a call may run. There is no `url` if it has none."""
    if not url:
        return {"action": "allow"}
    call = {"tool_call_id": call_id, "name": name, "arguments": arguments}
    async with session.post(url, json=call, raise_for_status=True) as reply:
        return await reply.json()
