"""Calls between the tests' process and the answer's, and proxies for the objects that cannot be copied."""

from __future__ import annotations

from verl_like.rewards.code.driver.values import Codec
from verl_like.rewards.code.driver.wire import dumps, loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

CALLBACK_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda target, arguments, keywords: target(*arguments, **keywords),
    "bool": bool,
    "iter": iter,
    "next": next,
}
"""All that the answer may do with an object of the tests'. An attribute would lead it to their frames and globals."""

ANSWER_OPERATIONS: dict[str, Callable[..., Any]] = {
    **CALLBACK_OPERATIONS,
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda target, key: target[key],
    "setitem": lambda target, key, value: target.__setitem__(key, value),
    "len": len,
    "str": str,
    "isinstance": lambda target, value: isinstance(value, target),
}
"""What the tests may do with an object of the answer's. It has no say in comparisons, arithmetic or `in`."""

# Methods of plain values that give a verdict. An object that made them all true would pass `f(x).startswith("a")`.
_PREDICATES = {"startswith", "endswith", "issubset", "issuperset", "isdisjoint", "is_integer", "all", "any", "equals"}
_PREDICATES.update(name for name in dir(str) if name.startswith("is"))
_MAX_MESSAGE_BYTES = 64 << 20


class ConnectionLost(BaseException):
    """The other process has ended, or has sent something that is no message."""


class Connection:
    """One end of a pair of pipes. While it waits for a reply it serves the other end's requests, such as callbacks."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], operations: dict[str, Callable[..., Any]]) -> None:
        self._reader, self._writer, self._operations = reader, writer, operations
        self.is_lost = False
        self.shared_classes: dict[str, Any] = {}  # The task's own, which both ends define. Instances are copied.
        self.exception_classes: dict[str, type] = {}  # Stand-ins for those of the other end.
        self._exported: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # Of the exported objects and of the proxies, by id.
        self._proxies: dict[int, Proxy] = {}

    def request(self, operation: str, *arguments: Any) -> Any:
        """Have the other end do an operation. Returns its result, or raises its exception."""
        codec = Codec(self)
        self._send(operation, codec.dump(arguments))
        kind, result = self.serve(codec)
        if kind == "return":
            return result
        if isinstance(result, StopIteration) and operation != "next":  # It would end a test's `map` in silence.
            raise RuntimeError("the call raised StopIteration")
        raise result

    def serve(self, pending: Codec | None = None) -> tuple[str, Any]:
        """Serve requests until the reply to the `pending` call arrives. Returns "return" or "raise", and what."""
        try:
            while True:
                kind, message = loads(self._reader.readline(_MAX_MESSAGE_BYTES).decode())
                if pending and kind == "return":
                    return kind, pending.load(message)
                if pending and kind == "raise":
                    return kind, _build_exception(*pending.load(message))
                self._serve_one(kind, message)
        except Exception as error:
            self.is_lost = True
            raise ConnectionLost from error

    def _serve_one(self, operation: str, message: list[Any]) -> None:
        codec = Codec(self)
        arguments = codec.load(message)
        try:
            kind, result = "return", self._operations[operation](*arguments)
        except Exception as error:
            kind, result = "raise", (type(error), error.args)
        self._send(kind, codec.dump(result))

    def _send(self, kind: str, message: list[Any]) -> None:
        try:
            self._writer.write(dumps([kind, message]).encode() + b"\n")
            self._writer.flush()
        except OSError as error:
            self.is_lost = True
            raise ConnectionLost from error

    def export(self, value: Any) -> list[Any]:
        """Encode an object by reference."""
        if type(value) is Proxy:
            return ["yours", self._numbers[id(value)]]
        number = self._numbers.setdefault(id(value), len(self._exported))
        self._exported[number] = value
        return ["mine", number]

    def resolve(self, owner: str, number: int) -> Any:
        """Decode a reference that the other end exported."""
        if owner == "yours":
            return self._exported[number]
        if number not in self._proxies:
            self._proxies[number] = proxy = Proxy(self)
            self._numbers[id(proxy)] = number
        return self._proxies[number]


def _forward(operation: str) -> Callable[..., Any]:
    return lambda proxy, *arguments: proxy.proxy_connection.request(operation, proxy, *arguments)


class Proxy:
    """An object of the other process, such as a function, a generator or a regex match. It equals only itself."""

    def __init__(self, connection: Connection) -> None:
        object.__setattr__(self, "proxy_connection", connection)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.proxy_connection.request("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _PREDICATES:
            raise AttributeError(name)
        return self.proxy_connection.request("getattr", self, name)

    __setattr__, __getitem__, __setitem__ = _forward("setattr"), _forward("getitem"), _forward("setitem")
    __iter__, __next__, __len__ = _forward("iter"), _forward("next"), _forward("len")
    __bool__, __str__, __instancecheck__ = _forward("bool"), _forward("str"), _forward("isinstance")


def _build_exception(kind: Any, arguments: tuple[Any, ...]) -> Exception:
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise ValueError("not an exception")
    error = kind.__new__(kind)  # Its constructor may take other arguments than those that it keeps.
    error.args = arguments
    return error
