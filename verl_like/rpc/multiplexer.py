"""Requests to a child process over a private socket. Many may be out at once, and each reply carries its request's id.

A request is (id, method, arguments), and a reply is (id, fault, result).
"""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_CANCEL = "cancel"  # The method by which a caller that has given up says so.


class Pending(Generic[T]):
    """The requests that await a reply, by id. A reply to any other id is dropped."""

    def __init__(self, on_cancel: Callable[[int], None] = lambda _: None) -> None:
        self._ids, self._on_cancel = count(), on_cancel
        self._replies: dict[int, asyncio.Future[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._replies)

    def add(self) -> tuple[int, asyncio.Future[T]]:
        number, reply = next(self._ids), asyncio.get_running_loop().create_future()
        self._replies[number] = reply
        reply.add_done_callback(lambda _: self._replies.pop(number, None) and self._on_cancel(number))
        return number, reply

    def settle(self, number: int, error: BaseException | None, result: Any = None) -> None:
        if (reply := self._replies.pop(number, None)) and not reply.done():
            reply.set_result(result) if error is None else reply.set_exception(error)
            reply.exception()  # Or asyncio would print one that nobody awaits.

    def fail_all(self, error: Callable[[], BaseException]) -> None:
        for number in list(self._replies):
            self.settle(number, error())


class Client:
    """The parent's end. `failed` makes the error for a reply's fault, and `lost` that for a child that is gone."""

    def __init__(
        self, connection: socket.socket, failed: Callable[[Any], BaseException], lost: Callable[[], BaseException]
    ) -> None:
        self._socket, self._failed, self._lost = connection, failed, lost
        self._pending = Pending[Any](lambda number: self._send(number, _CANCEL, ()))
        self._writer: asyncio.StreamWriter | None = None
        self.is_open = False

    async def connect(self, on_loss: Callable[[], object] = lambda: None) -> None:
        """`on_loss` is called if the child goes before `close`."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.is_open, self._listener = True, asyncio.create_task(self._listen(reader, on_loss))

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Sent at once, before the reply is awaited."""
        number, reply = self._pending.add()
        if not self.is_open:
            self._pending.settle(number, self._lost())
        try:
            self._send(number, method, arguments)
        except Exception as error:  # An argument does not pickle.
            self._pending.settle(number, error)
        return reply

    def _send(self, *request: Any) -> None:
        if self.is_open and self._writer:
            self._writer.write(_framed(request))

    async def _listen(self, reader: asyncio.StreamReader, on_loss: Callable[[], object]) -> None:
        try:
            while reply := await _read(reader):
                number, fault, result = reply
                self._pending.settle(number, None if fault is None else self._failed(fault), result)
            if self.is_open:
                on_loss()
        finally:
            self.close()

    def close(self) -> None:
        self.is_open = False
        with suppress(RuntimeError):  # Its event loop is closed.
            (self._writer or self._socket).close()
            self._pending.fail_all(self._lost)


class Server:
    """The child's end. `fault_of` turns an exception into what the parent is told."""

    def __init__(self, connection: socket.socket, fault_of: Callable[[Exception], Any]) -> None:
        self._socket, self._fault_of = connection, fault_of
        connection.set_inheritable(False)
        descriptor = connection.fileno()
        # A fork that kept it open would hide this process's death from the parent.
        os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_RDWR), descriptor))

    def serve_in_turn(self, handle: Callable[..., Any]) -> None:
        """On this thread, one request at a time, until the parent is gone. `handle` takes a method and arguments."""
        with self._socket.makefile("rb") as requests, suppress(ConnectionError):
            while size := int.from_bytes(requests.read(8)):
                number, method, arguments = pickle.loads(requests.read(size))
                if method == _CANCEL:
                    continue
                try:
                    with ending_forks():
                        reply = _framed((number, None, handle(method, *arguments)))
                except Exception as error:
                    reply = _framed((number, self._fault_of(error), None))
                self._socket.sendall(reply)

    async def serve(self, handle: Callable[..., Awaitable[Any]]) -> None:
        """Each request as a task, until the parent is gone. `handle` takes its id, a method and arguments."""
        reader, writer = await asyncio.open_connection(sock=self._socket)
        tasks: dict[int, asyncio.Task[None]] = {}

        async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
            try:
                with ending_forks():
                    writer.write(_framed((number, None, await handle(number, method, *arguments))))
            except Exception as error:
                writer.write(_framed((number, self._fault_of(error), None)))

        while request := await _read(reader):
            number, method, _ = request
            if method != _CANCEL:
                tasks[number] = asyncio.create_task(answer(*request))
                tasks[number].add_done_callback(lambda _, done=number: tasks.pop(done))  # type: ignore[misc]
            elif number in tasks:
                tasks[number].cancel()


@contextmanager
def ending_forks() -> Iterator[None]:
    """Around users' code. A process that it forks ends as it comes back, and never goes on as a second copy of ours."""
    owner, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        raise
    finally:
        if os.getpid() != owner:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(status & 0xFF)


def _framed(message: tuple[Any, ...]) -> bytes:
    payload = pickle.dumps(message, protocol=5)
    return len(payload).to_bytes(8) + payload


async def _read(reader: asyncio.StreamReader) -> tuple[Any, ...] | None:
    """None once the other side is gone."""
    try:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
