"""The main process of an engine: server.py SOCKET_FD SCRATCH_DIRECTORY.

It serves one worker's requests through an `EngineAdapter`, and exits when that worker, which holds its stdin, is gone.
"""

import asyncio
import gc
import os
import pkgutil
import shutil
import socket
import sys
import threading
import traceback
from typing import Any

from verl_like.errors import UserError, describe_error
from verl_like.platforms import get_platform
from verl_like.rollout.process.protocol import ENGINE_VARIABLE, EngineAdapter, LaunchConfig, kill_process_group
from verl_like.rollout.traits import ENGINE_TRAITS
from verl_like.rpc.multiplexer import RpcServer

_INFERENCE_METHODS = ("generate", "score", "score_top1")


class EngineServer:
    """Passes the worker's calls to the engine's adapter, and aborts all requests before the weights change."""

    def __init__(self) -> None:
        self._adapter: EngineAdapter
        self._requests: dict[str, asyncio.Task[Any]] = {}

    async def handle(self, rpc_id: int, method: str, *arguments: Any) -> Any:
        """Run one call from the worker."""
        try:
            if method == "start":
                return self._start(*arguments)
            if method in _INFERENCE_METHODS:
                return await self._run_request(rpc_id, method, arguments)
            # If it were cancelled halfway, the engine would be in no known state.
            return await asyncio.shield(self._change_state(method, arguments))
        except Exception:
            traceback.print_exc()
            if method != "start" and self._adapter.has_died():
                await asyncio.Event().wait()  # The watchdog ends this process, which tells the worker to replace it.
            raise

    def _start(self, launch: LaunchConfig) -> None:
        adapter_class = pkgutil.resolve_name(ENGINE_TRAITS[launch.engine].adapter_class)
        self._adapter = adapter_class(launch)
        self._watchdog = asyncio.create_task(self._exit_when_engine_dies())

    async def _run_request(self, rpc_id: int, method: str, arguments: tuple[Any, ...]) -> Any:
        request_id = f"request-{rpc_id}."  # SGLang aborts by prefix, so no id may be a prefix of another.
        task = asyncio.current_task()
        assert task
        self._requests[request_id] = task
        try:
            return await getattr(self._adapter, method)(request_id, *arguments)
        finally:
            del self._requests[request_id]

    async def _change_state(self, method: str, arguments: tuple[Any, ...]) -> None:
        if method != "wake":
            await self._abort_all()
        if method != "abort":
            await getattr(self._adapter, method)(*arguments)

    async def _abort_all(self) -> None:
        while self._requests:  # Repeated, since an engine cannot abort a request that has not reached it yet.
            await self._adapter.abort(list(self._requests))
            if self._requests:
                await asyncio.wait(self._requests.values(), timeout=0.2)

    async def _exit_when_engine_dies(self) -> None:
        """Poll the engine's processes: a call that it sends just as one of them dies never gets a reply."""
        while not self._adapter.has_died():
            await asyncio.sleep(1)
        await asyncio.sleep(1)  # Time for the engine to log the cause.
        kill_process_group(os.getpid())


def _encode_error(error: Exception) -> UserError | str:
    """The worker's environment may lack the engine's exception classes, so those travel as text."""
    return error if isinstance(error, UserError) else describe_error(error)


async def _serve(connection: socket.socket) -> None:
    await RpcServer(connection, _encode_error).serve(EngineServer().handle)
    await asyncio.Event().wait()  # Until `_exit_with_worker` kills this process.


def _exit_with_worker(scratch: str) -> None:
    """Kill the engine when stdin closes. This runs on a thread, since a starting engine blocks the main one."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    kill_process_group(os.getpid())


if __name__ == "__main__":
    threading.Thread(target=_exit_with_worker, args=[sys.argv[2]], daemon=True).start()
if __name__ in ("__main__", "__mp_main__"):  # Each process that the engine spawns imports this module first.
    gc.set_threshold(50_000)  # An engine's imports make millions of objects, and no garbage.
    _platform, _engine = os.environ[ENGINE_VARIABLE].split()
    get_platform(_platform).prepare_engine_process(_engine)
if __name__ == "__main__":
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
