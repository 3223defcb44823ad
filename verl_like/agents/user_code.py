"""Calling users' code from the event loop, whether or not it is async."""

import asyncio
import inspect
import logging
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from verl_like.agents.timing import meter_cpu_time
from verl_like.config.secrets import sanitize_text
from verl_like.errors import describe_error, describe_user_code_error
from verl_like.rpc.children import die_with_parent
from verl_like.rpc.multiplexer import RpcServer, exit_if_forked


class ThreadPerCallExecutor(ThreadPoolExecutor):
    """An executor that starts a daemon thread for each call. One that hangs blocks neither other calls nor the exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    with exit_if_forked():
                        result = function(*args, **kwargs)
                    future.set_result(result)
                except (SystemExit, StopIteration) as error:  # An event loop cannot carry these.
                    future.set_exception(RuntimeError(repr(error)))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


EXECUTOR = ThreadPerCallExecutor()


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one on a thread of its own. SystemExit becomes a RuntimeError."""
    if inspect.iscoroutinefunction(function):
        try:
            with exit_if_forked():
                return await function(*args, **kwargs)
        except SystemExit as error:
            raise RuntimeError(repr(error)) from error
    with meter_cpu_time(function) as run:
        result = await asyncio.wrap_future(EXECUTOR.submit(run, *args, **kwargs))
    return await result if inspect.isawaitable(result) else result


def kill_descendants(pid: int) -> None:
    """Kill what a process has started, even in another process group, as an agent's shell may be."""
    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


def serve_user_code(handle: Callable[..., Awaitable[Any]]) -> None:
    """Be a worker process: serve the controller's requests, and print the traceback of each error to the log."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(levelname)s %(message)s")
    asyncio.run(RpcServer(die_with_parent(), _log_and_describe).serve(handle))


def _log_and_describe(error: Exception) -> str:
    print(sanitize_text("".join(traceback.format_exception(error))), file=sys.stderr)
    return describe_user_code_error(error) or describe_error(error)
