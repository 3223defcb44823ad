"""Programs on OpenAI's client for runs of many episodes and for each engine, loaded by path as a user's would be."""

import asyncio
import json
import ssl
import threading
import zlib

import openai

EPISODES, TURNS, STOPS = 256, 3, ["<bot>", "cat", "z"]
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "echo", "parameters": _PARAMETERS}}]
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or each episode's client would load the system's.
_ALL_THREADS, _ALL_TASKS, _STARTED = threading.Barrier(EPISODES), asyncio.Barrier(EPISODES), []
_PATIENCE_SECONDS = 300


def _connect(base_url, api_key):
    http_client = openai.DefaultHttpxClient(verify=_NO_CERTIFICATES)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http_client, max_retries=0)


def _score(seed):
    return zlib.crc32(str(seed).encode()) / 2**32


def _reply_to(message):
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": json.loads(call.function.arguments)["text"]}
        for call in message.tool_calls or ()
    ]
    return [message, *(results or [{"role": "user", "content": "again"}])]


def threads_in_lockstep(base_url, api_key, messages, seed):
    """Before each turn it waits for all the others. So it fails unless they are all open at once."""
    with _connect(base_url, api_key) as client:
        for _ in range(TURNS):
            _ALL_THREADS.wait(_PATIENCE_SECONDS)
            reply = client.chat.completions.create(model="any", messages=messages, tools=_TOOLS)
            messages = messages + _reply_to(reply.choices[0].message)
    return _score(seed)


async def tasks_in_lockstep(base_url, api_key, messages, seed):
    """The same, on the shared event loop. Episodes that all start in one turn of it would time their clients out."""
    _STARTED.append(seed)
    await asyncio.sleep(0)
    assert seed in _STARTED[-8:], "many episodes started at once"
    http_client = openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client, max_retries=0) as client:
        for _ in range(TURNS):
            await asyncio.wait_for(_ALL_TASKS.wait(), _PATIENCE_SECONDS)
            reply = await client.chat.completions.create(model="any", messages=messages, tools=_TOOLS, timeout=None)
            messages = messages + _reply_to(reply.choices[0].message)
    return _score(seed)


def with_stop_strings(base_url, api_key, messages, seed):
    with _connect(base_url, api_key) as client:
        for _ in range(TURNS):
            reply = client.chat.completions.create(model="any", messages=messages, stop=STOPS, max_tokens=12)
            text = reply.choices[0].message.content or ""
            assert not any(stop in text for stop in STOPS), text
            messages = [*messages, {"role": "assistant", "content": text}, {"role": "user", "content": "again"}]
    return _score(seed)
