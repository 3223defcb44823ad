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

from verl_like.children import read, write
from verl_like.errors import UserError, cause_of
from verl_like.platforms import get_platform
from verl_like.rollout.process import protocol

_ADAPTERS = {
    "hf": "verl_like.rollout.hf.adapter.HFAdapter",
    "vllm": "verl_like.rollout.vllm.VLLMAdapter",
    "sglang": "verl_like.rollout.sglang.SGLangAdapter",
}


class Server:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._adapter: protocol.Adapter
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(number, method, arguments)))
        task.add_done_callback(self._tasks.discard)
        if method in ("generate", "score"):
            self._requests[_name(number)] = task

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            write(self._writer, number, None, await self._run(_name(number), method, arguments))
        except Exception as error:
            traceback.print_exc()
            if number and self._adapter.has_died():
                return  # `_watch` ends this process, which tells the worker to replace it.
            write(self._writer, number, error if isinstance(error, UserError) else cause_of(error), None)
        finally:
            self._requests.pop(_name(number), None)

    async def _run(self, request: str, method: str, arguments: tuple[Any, ...]) -> Any:
        if method == "start":
            module, _, name = _ADAPTERS[arguments[0].engine].rpartition(".")
            self._adapter = getattr(importlib.import_module(module), name)(*arguments)
            self._tasks.add(asyncio.create_task(self._watch()))
            return None
        if method in ("generate", "score"):
            return await getattr(self._adapter, method)(request, *arguments)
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
    channel.set_inheritable(False)
    reader, writer = await asyncio.open_unix_connection(sock=channel)
    server = Server(writer)
    while message := await read(reader):
        server.accept(*message)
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
