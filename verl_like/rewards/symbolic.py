"""Symbolic comparison of two formulas by math-verify, with a timeout that works on any thread."""

import asyncio
import threading
from functools import cache

from verl_like.errors import describe_error
from verl_like.rpc.children import ChildProcess, die_with_parent
from verl_like.rpc.multiplexer import RpcServer

_TIMEOUT_SECONDS = 5
_PROCESS_LOCK = threading.Lock()


def verify_equivalent(expected: str, answer: str) -> bool:
    """Tell whether two LaTeX formulas are mathematically equivalent.

    math-verify's timeout is an alarm signal, which only the main thread may set, so other threads ask a child process.
    """
    if threading.current_thread() is threading.main_thread():
        return _verify(expected, answer)
    with _PROCESS_LOCK:
        return _get_verifier_process().verify(expected, answer)


def _verify(expected: str, answer: str) -> bool:
    from math_verify import parse, verify  # SymPy takes half a second to import.

    gold, target = (parse(f"\\boxed{{{text}}}", parsing_timeout=_TIMEOUT_SECONDS) for text in (expected, answer))
    return bool(verify(gold, target, timeout_seconds=_TIMEOUT_SECONDS))


class _VerifierProcess:
    """The client of the child process. It has an event loop of its own, since the caller's may be running."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._child: ChildProcess | None = None
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def verify(self, expected: str, answer: str) -> bool:
        return asyncio.run_coroutine_threadsafe(self._call(expected, answer), self._loop).result()

    async def _call(self, expected: str, answer: str) -> bool:
        if not (self._child and self._child.is_running):
            self._child = ChildProcess(f"{__package__}.symbolic_process")
            await self._child.start("0", "0")
        try:
            return await asyncio.wait_for(self._child.call("verify", expected, answer), 4 * _TIMEOUT_SECONDS)
        except TimeoutError:
            self._child.stop()
            return False


_get_verifier_process = cache(_VerifierProcess)


def serve() -> None:
    """Serve comparisons, in the child process."""
    RpcServer(die_with_parent(), describe_error).serve_sequentially(
        lambda _, expected, answer: _verify(expected, answer)
    )
