"""RPC to a child process over a private socket. Many requests may be in flight, and each reply has its request's id.

A request is (id, method, arguments), and a reply is (id, error, result). Each is a pickle after its length in bytes.
"""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_CANCEL = "cancel"  # The method by which a caller cancels the request of the same id.
_HEADER_BYTES = 8


class PendingRequests(Generic[T]):
    """The futures of the requests that await a reply, by id. `on_cancel` gets the id of each that is cancelled."""

    def __init__(self, on_cancel: Callable[[int], None] = lambda _: None) -> None:
        self._ids = count()
        self._on_cancel = on_cancel
        self._replies: dict[int, tuple[asyncio.Future[T], Callable[[asyncio.Future[T]], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._replies)

    def add(self) -> tuple[int, asyncio.Future[T]]:
        """Register a new request, and return its id and the future of its reply."""
        request_id = next(self._ids)
        reply, on_done = asyncio.get_running_loop().create_future(), partial(self._report_if_cancelled, request_id)
        self._replies[request_id] = reply, on_done
        reply.add_done_callback(on_done)
        return request_id, reply

    def _report_if_cancelled(self, request_id: int, _: asyncio.Future[T]) -> None:
        if self._replies.pop(request_id, None) is not None:  # A request that got its reply is already gone.
            self._on_cancel(request_id)

    def resolve(self, request_id: int, error: BaseException | None, result: Any = None) -> None:
        """Complete a request with `error`, or else with `result`. A reply to an unknown id is dropped."""
        if request_id not in self._replies:
            return
        reply, on_done = self._replies.pop(request_id)
        if reply.done():
            return
        reply.remove_done_callback(on_done)  # It would do nothing, at the cost of an event for each sample.
        if error is None:
            reply.set_result(result)
        else:
            reply.set_exception(error)
            reply.exception()  # Mark it as retrieved, or asyncio would print an error that nobody awaits.

    def fail_all(self, build_error: Callable[[], BaseException]) -> None:
        """Fail every pending request."""
        for request_id in list(self._replies):
            self.resolve(request_id, build_error())


class RpcClient:
    """The parent's end of the socket.

    `decode_error` turns a reply's error into an exception. `build_lost_error` makes the one for a child that is gone.
    """

    def __init__(
        self,
        connection: socket.socket,
        *,
        decode_error: Callable[[Any], BaseException],
        build_lost_error: Callable[[], BaseException],
    ) -> None:
        self._socket = connection
        self._decode_error = decode_error
        self._build_lost_error = build_lost_error
        self._pending = PendingRequests[Any](lambda request_id: self._send(request_id, _CANCEL, ()))
        self._writer: asyncio.StreamWriter | None = None
        self.is_open = False

    async def connect(self, on_loss: Callable[[], object] = lambda: None) -> None:
        """Start to read replies. `on_loss` is called if the child goes away before `close`."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.is_open = True
        self._reader_task = asyncio.create_task(self._read_replies(reader, on_loss))

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Send a request at once, and return the future of its reply. Cancelling the future cancels the request."""
        request_id, reply = self._pending.add()
        if not self.is_open:
            self._pending.resolve(request_id, self._build_lost_error())
        try:
            self._send(request_id, method, arguments)
        except Exception as error:  # An argument does not pickle.
            self._pending.resolve(request_id, error)
        return reply

    def _send(self, request_id: int, method: str, arguments: tuple[Any, ...]) -> None:
        if self.is_open and self._writer:
            self._writer.write(_encode_message((request_id, method, arguments)))

    async def _read_replies(self, reader: asyncio.StreamReader, on_loss: Callable[[], object]) -> None:
        try:
            while reply := await _read_message(reader):
                request_id, error, result = reply
                self._pending.resolve(request_id, None if error is None else self._decode_error(error), result)
            if self.is_open:
                on_loss()
        finally:
            self.close()

    def close(self) -> None:
        """Close the socket, and fail the pending requests."""
        self.is_open = False
        with suppress(RuntimeError):  # The event loop is closed.
            (self._writer or self._socket).close()
            self._pending.fail_all(self._build_lost_error)


class RpcServer:
    """The child's end of the socket. `encode_error` turns an exception into the picklable error of a reply."""

    def __init__(self, connection: socket.socket, encode_error: Callable[[Exception], Any]) -> None:
        self._socket = connection
        self._encode_error = encode_error
        connection.set_inheritable(False)
        descriptor = connection.fileno()
        # A fork that kept the socket open would hide this process's death from the parent.
        os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_RDWR), descriptor))

    def serve_sequentially(self, handle: Callable[..., Any]) -> None:
        """Call `handle(method, *arguments)` for one request at a time, on this thread, until the parent is gone."""
        with self._socket.makefile("rb") as requests, suppress(ConnectionError):
            while size := int.from_bytes(requests.read(_HEADER_BYTES)):
                request_id, method, arguments = pickle.loads(requests.read(size))
                if method == _CANCEL:
                    continue
                try:
                    with exit_if_forked():
                        reply = _encode_message((request_id, None, handle(method, *arguments)))
                except Exception as error:
                    reply = _encode_message((request_id, self._encode_error(error), None))
                self._socket.sendall(reply)

    async def serve(self, handle: Callable[..., Awaitable[Any]]) -> None:
        """Run `handle(request_id, method, *arguments)` as a task for each request, until the parent is gone."""
        reader, writer = await asyncio.open_connection(sock=self._socket)
        tasks: dict[int, asyncio.Task[None]] = {}

        async def respond(request_id: int, method: str, arguments: tuple[Any, ...]) -> None:
            try:
                with exit_if_forked():
                    result = await handle(request_id, method, *arguments)
                    writer.write(_encode_message((request_id, None, result)))
            except Exception as error:
                writer.write(_encode_message((request_id, self._encode_error(error), None)))

        def forget_task(request_id: int, _: asyncio.Task[None]) -> None:
            del tasks[request_id]

        while request := await _read_message(reader):
            request_id, method, arguments = request
            if method != _CANCEL:
                tasks[request_id] = asyncio.create_task(respond(request_id, method, arguments))
                tasks[request_id].add_done_callback(partial(forget_task, request_id))
            elif request_id in tasks:
                tasks[request_id].cancel()


@contextmanager
def exit_if_forked() -> Iterator[None]:
    """Wrap users' code, so that a process that it forks exits on leaving the block.

    The fork would otherwise go on as a second copy of this process.
    """
    original_pid = os.getpid()
    exit_status = 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        if code is not None:
            exit_status = code if isinstance(code, int) else 1
        raise
    finally:
        if os.getpid() != original_pid:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(exit_status & 0xFF)


def _encode_message(message: tuple[Any, ...]) -> bytes:
    payload = pickle.dumps(message, protocol=5)
    return len(payload).to_bytes(_HEADER_BYTES) + payload


async def _read_message(reader: asyncio.StreamReader) -> tuple[Any, ...] | None:
    """Read the next message, or None once the other side is gone."""
    try:
        size = int.from_bytes(await reader.readexactly(_HEADER_BYTES))
        return pickle.loads(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
