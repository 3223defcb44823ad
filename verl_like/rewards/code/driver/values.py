"""Python values as nested lists, for the calls between the tests and the answer.

Decoding builds only the types that are listed here and the task's own classes. An instance of a subclass arrives as its
plain base, so no method that the answer wrote, `__eq__` least of all, ever runs beside the tests.
"""

from __future__ import annotations

import builtins

from verl_like.rewards.code.driver.wire import dumps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from verl_like.rewards.code.driver.connection import Connection

_TYPES = (bool, int, float, complex, str, bytes, bytearray, tuple, list, set, frozenset, dict)
_NAMED_TYPES = {each.__name__: each for each in _TYPES}
_TIME_FIELDS = ("hour", "minute", "second", "microsecond")

# Each immutable type, with how to take a value apart into the arguments of its constructor.
_IMMUTABLE: dict[str, Callable[[Any], Iterable[Any]]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.slice": lambda value: (value.start, value.stop, value.step),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond, value.tzinfo),
    "datetime.time": lambda value: (*(getattr(value, field) for field in _TIME_FIELDS), value.tzinfo),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "datetime.timezone": lambda value: (value.utcoffset(None),),
}
# Each mutable type, with the arguments that build an empty one.
_MUTABLE: dict[str, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys(("builtins.list", "builtins.set", "builtins.dict", "builtins.bytearray"), lambda _: ()),
    **dict.fromkeys(("collections.Counter", "collections.OrderedDict"), lambda _: ()),
    "collections.deque": lambda value: ((), value.maxlen),
    "collections.defaultdict": lambda value: (value.default_factory,),
}
_INSTANCE = "instance"
_SEQUENCES = ("builtins.list", "builtins.bytearray", "collections.deque")


class Codec:
    """Encodes and decodes the two messages of one call: its arguments, and its result.

    Mutable objects go in a table that both messages share. So aliases and cycles survive, and the reply carries what
    the callee changed in its arguments.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._objects: list[Any] = []
        self._kinds: list[str] = []  # Of each.
        self._places: dict[int, int] = {}  # In `_objects`, by id.
        self._contents: dict[int, list[Any]] = {}  # What the other side last knew of each.
        self._new: list[list[Any]] = []  # How to create those that the other side lacks.

    def dump(self, value: Any) -> list[Any]:
        """Build a message."""
        root, changes = self._encode(value), []
        for place, each in enumerate(self._objects):  # The table grows as it is read.
            content = [self._encode(item) for item in _list_contents(each, self._kinds[place])]
            if place not in self._contents or dumps(content) != dumps(self._contents[place]):  # As text, 1 is not 1.0.
                changes.append((place, content))
        return [root, self._new, changes]

    def load(self, message: list[Any]) -> Any:
        """Read a message, and apply its changes to the objects of the table."""
        root, new, changes = message
        for kind, *arguments in new:
            self._add(self._create_empty(kind, *map(self._decode, arguments)), kind)
        for place, content in reversed(changes):  # A key must be filled before it is hashed.
            _refill(self._objects[place], self._kinds[place], [self._decode(item) for item in content])
        self._contents.update(changes)
        return self._decode(root)

    def _add(self, value: Any, kind: str) -> None:
        self._places[id(value)] = len(self._objects)
        self._objects.append(value)
        self._kinds.append(kind)

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, (int, str, float)):
            return value
        if id(value) in self._places:
            return ["object", self._places[id(value)]]
        is_shared = type(value).__name__ in self._connection.shared_classes
        if is_shared and hasattr(type(value), "__members__"):
            return ["enum", type(value).__name__, value.name]
        if is_shared and isinstance(value, tuple):
            return ["namedtuple", type(value).__name__, *map(self._encode, value)]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, (tuple, frozenset)):
            return ["tuple" if isinstance(value, tuple) else "frozenset", *map(self._encode, value)]
        if isinstance(value, type):
            return self._encode_class(value)
        for kind in (f"{base.__module__}.{base.__name__}" for base in type(value).__mro__):
            if kind in _IMMUTABLE:
                return [kind, *map(self._encode, _IMMUTABLE[kind](value))]
            if kind in _MUTABLE:
                return self._encode_new(value, kind, _MUTABLE[kind](value))
            if kind == "numpy.generic":
                return self._encode(value.item())
            if kind == "numpy.ndarray":
                return ["array", *map(self._encode, (value.dtype.str, value.shape, *value.ravel().tolist()))]
        if is_shared and hasattr(value, "__dict__"):
            return self._encode_new(value, _INSTANCE, [type(value).__name__])
        return self._connection.export(value)

    def _encode_new(self, value: Any, kind: str, arguments: Iterable[Any]) -> list[Any]:
        recipe = [kind, *map(self._encode, arguments)]
        self._new.append(recipe)
        self._add(value, kind)
        return ["object", self._places[id(value)]]

    def _encode_class(self, value: type) -> list[Any]:
        name = value.__name__
        if value in _TYPES or name in self._connection.shared_classes:
            return ["class", name]
        if not issubclass(value, Exception):
            return self._connection.export(value)
        if value.__module__ == "builtins":
            return ["exception", name]
        base = next(each for each in value.__bases__ if issubclass(each, Exception))
        return ["exception", name, self._encode_class(base)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, *parts = data
        parts = [self._decode(part) for part in parts]
        if kind == "object":
            return self._objects[parts[0]]
        if kind in ("tuple", "frozenset"):
            return tuple(parts) if kind == "tuple" else frozenset(parts)
        if kind == "bytes":
            return bytes.fromhex(parts[0])
        if kind in _IMMUTABLE:
            return _import_type(kind)(*parts)
        if kind == "array":
            return __import__("numpy").array(parts[2:], parts[0]).reshape(parts[1])
        if kind == "enum":
            return self._connection.shared_classes[parts[0]].__members__[parts[1]]
        if kind == "namedtuple":
            return tuple.__new__(self._connection.shared_classes[parts[0]], parts[1:])
        if kind == "class":
            return _NAMED_TYPES.get(parts[0]) or self._connection.shared_classes[parts[0]]
        if kind == "exception":
            return self._decode_exception_class(*parts)
        return self._connection.resolve(kind, *parts)

    def _decode_exception_class(self, name: str, base: Any = None) -> type:
        found = base or getattr(builtins, name)
        if not (isinstance(found, type) and issubclass(found, Exception)):
            raise ValueError("not an exception")
        return self._connection.exception_classes.setdefault(name, type(name, (found,), {})) if base else found

    def _create_empty(self, kind: str, *arguments: Any) -> Any:
        if kind == _INSTANCE:
            return object.__new__(self._connection.shared_classes[arguments[0]])
        if kind not in _MUTABLE:
            raise ValueError("not a container")
        return _import_type(kind)(*arguments)


def _import_type(kind: str) -> Any:
    module, name = kind.split(".")
    return getattr(__import__(module), name)


def _list_contents(value: Any, kind: str) -> Iterable[Any]:
    """A container's items. Those of a dict or an instance are its keys and values, in turn."""
    if kind in _SEQUENCES or kind == "builtins.set":
        return value
    return [part for pair in (vars(value) if kind == _INSTANCE else value).items() for part in pair]


def _refill(target: Any, kind: str, items: list[Any]) -> None:
    if kind == _INSTANCE:
        if any(callable(getattr(type(target), name, None)) for name in items[::2]):
            raise ValueError("an attribute hides a method")
        target = vars(target)
    target.clear()
    if kind in _SEQUENCES:
        target.extend(items)
    elif kind == "builtins.set":
        target.update(items)
    else:
        for index in range(0, len(items), 2):
            target[items[index]] = items[index + 1]
