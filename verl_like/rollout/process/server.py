"""The engine's main process: server.py SOCKET_FD SCRATCH_DIRECTORY. It ends with the worker, which holds its input."""

import asyncio
import gc
import importlib
import os
import shutil
import socket
import sys
import threading
import traceback
from typing import Any

from verl_like.errors import UserError, cause_of
from verl_like.platforms import get_platform
from verl_like.rollout.process import protocol
from verl_like.rpc.multiplexer import Server

_ADAPTERS = {
    "hf": "verl_like.rollout.hf.adapter.HFAdapter",
    "vllm": "verl_like.rollout.vllm.VLLMAdapter",
    "sglang": "verl_like.rollout.sglang.SGLangAdapter",
}


class Engine:
    def __init__(self) -> None:
        self._adapter: protocol.Adapter
        self._requests: dict[str, asyncio.Task[Any]] = {}

    async def __call__(self, number: int, method: str, *arguments: Any) -> Any:
        try:
            return await self._run(_name(number), method, arguments)
        except Exception:
            traceback.print_exc()
            if method != "start" and self._adapter.has_died():
                await asyncio.Event().wait()  # `_watch` ends this process, which tells the worker to replace it.
            raise

    async def _run(self, request: str, method: str, arguments: tuple[Any, ...]) -> Any:
        if method == "start":
            module, _, name = _ADAPTERS[arguments[0].engine].rpartition(".")
            self._adapter = getattr(importlib.import_module(module), name)(*arguments)
            self._watching = asyncio.create_task(self._watch())
            return None
        if method not in ("generate", "score", "likeliest"):
            return await asyncio.shield(self._change_state(method, arguments))  # Half done, it would be in none.
        task = asyncio.current_task()
        assert task
        self._requests[request] = task
        try:
            return await getattr(self._adapter, method)(request, *arguments)
        finally:
            del self._requests[request]

    async def _change_state(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if method != "wake":
            await self._abort()
        return None if method == "abort" else await getattr(self._adapter, method)(*arguments)

    async def _watch(self) -> None:
        """A call that an engine sends just as one of its processes dies is never answered."""
        while not self._adapter.has_died():
            await asyncio.sleep(1)
        await asyncio.sleep(1)  # For it to log the cause.
        protocol.end_processes(os.getpid())

    async def _abort(self) -> None:
        while self._requests:  # Again, since an engine passes over a request that has not reached it yet.
            await self._adapter.abort(list(self._requests))
            if self._requests:
                await asyncio.wait(self._requests.values(), timeout=0.2)


def _name(number: int) -> str:
    return f"request-{number}."  # SGLang aborts by prefix, so no name may begin another.


async def _serve(channel: socket.socket) -> None:
    await Server(channel, lambda error: error if isinstance(error, UserError) else cause_of(error)).serve(Engine())
    await asyncio.Event().wait()  # Until `_end_with_the_worker` has.


def _end_with_the_worker(scratch: str) -> None:
    """On a thread, since an engine blocks the main one while it starts."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    protocol.end_processes(os.getpid())


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_worker, args=[sys.argv[2]], daemon=True).start()
if __name__ in ("__main__", "__mp_main__"):  # Each process that the engine spawns imports this module first.
    gc.set_threshold(50_000)  # An engine's imports make millions of objects, and no garbage.
    _platform, _engine = os.environ[protocol.ENGINE_VARIABLE].split()
    get_platform(_platform).prepare_engine_process(_engine)
if __name__ == "__main__":
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
