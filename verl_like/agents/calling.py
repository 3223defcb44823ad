"""Calling users' code from the event loop, whether or not it is async."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from verl_like.agents.stopwatch import metered
from verl_like.rpc.multiplexer import ending_forks


class Threads(ThreadPoolExecutor):
    """A thread for each call. One that hangs holds up neither other calls nor the program's exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        outcome = Future[Any]()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    with ending_forks():
                        result = function(*arguments, **options)
                    outcome.set_result(result)
                except (SystemExit, StopIteration) as error:  # An event loop cannot carry these.
                    outcome.set_exception(RuntimeError(repr(error)))
                except BaseException as error:
                    outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return outcome


THREADS = Threads()


async def call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        try:
            with ending_forks():
                return await function(*arguments, **options)
        except SystemExit as error:
            raise RuntimeError(repr(error)) from error
    with metered(function) as run:
        result = await asyncio.wrap_future(THREADS.submit(run, *arguments, **options))
    return await result if inspect.isawaitable(result) else result
