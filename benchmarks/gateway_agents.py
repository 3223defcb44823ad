"""The tool and the agents of gateway.py. Each agent calls the tool for as long as the model asks for it."""

import json
import ssl
from typing import Any

import anthropic
import openai

Json = dict[str, Any]

_NAME = {"name": "look_up", "description": "Read a record of the archive."}
_PARAMETERS = {"type": "object", "properties": {"record": {"type": "integer"}}, "required": ["record"]}
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or each episode's client would load the system's.


async def look_up(record: int) -> str:
    """Read a record of the archive."""
    return " ".join(f"Page {page} of record {record} says that it has moved to another shelf." for page in range(5))


async def _run_chat_completions(client: openai.AsyncOpenAI, messages: list[Any], stream: bool) -> None:
    request = {"model": "policy", "tools": [{"type": "function", "function": _NAME | {"parameters": _PARAMETERS}}]}
    while True:
        if stream:
            async with client.chat.completions.stream(messages=messages, **request) as events:
                reply = await events.get_final_completion()
        else:
            reply = await client.chat.completions.create(messages=messages, **request)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return
        for call in message.tool_calls:
            result = await look_up(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def _run_responses(client: openai.AsyncOpenAI, items: list[Any], stream: bool) -> None:
    request = {"model": "policy", "tools": [{"type": "function", **_NAME, "parameters": _PARAMETERS}]}
    while True:
        if stream:
            async with client.responses.stream(input=items, **request) as events:
                reply = await events.get_final_response()
        else:
            reply = await client.responses.create(input=items, **request)
        items += reply.output
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return
        for call in calls:
            result = await look_up(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


async def _run_messages(client: anthropic.AsyncAnthropic, messages: list[Any], stream: bool) -> None:
    request = {"model": "policy", "max_tokens": 1024, "tools": [_NAME | {"input_schema": _PARAMETERS}]}
    while True:
        if stream:
            async with client.messages.stream(messages=messages, **request) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(messages=messages, **request)
        if not (calls := [block for block in reply.content if block.type == "tool_use"]):
            return
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": await look_up(**call.input)} for call in calls
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


APIS = {
    "chat/completions": (openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient, _run_chat_completions),
    "responses": (openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient, _run_responses),
    "messages": (anthropic.AsyncAnthropic, anthropic.DefaultAsyncHttpxClient, _run_messages),
}


async def program(base_url: str, api_key: str, messages: list[Json], extra_info: Json) -> float:
    """Run one episode, by the API that `extra_info` names. No request is retried."""
    client_class, http_client_class, run = APIS[extra_info["api"]]
    http_client = http_client_class(verify=_NO_CERTIFICATES)
    async with client_class(base_url=base_url, api_key=api_key, http_client=http_client, max_retries=0) as client:
        await run(client, messages, extra_info["stream"])
    return 1.0
