"""Reading Arrow files, and turning Arrow's rows back into the values that were written.

Arrow gives all the objects of a column one type: each gets the others' keys as nulls, and an integer becomes a float
if another row has a float there. Where that would reach the model or a tool, it is undone.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc

from verl_like.data.formats.values import Record
from verl_like.data.row_table import MAX_NESTING
from verl_like.errors import DataError

logger = logging.getLogger(__name__)

Restore = Callable[[Any, Record], Any]  # From a value that is not null, and its whole row.

_FILE_MAGIC = b"ARROW1"
CHUNK_BYTES = 2**23  # Of the rows that are held as Python objects at once.
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
# The fields in which a missing key and a null one differ. Elsewhere, as in extra_info, nulls stay, as they do in verl.
_SPARSE_FIELDS = ("tools", "functions", "arguments", "tool_responses", "chat_template_kwargs", "tools_kwargs")


def read_arrow(path: Path) -> Iterator[Record]:
    """Read the rows of an Arrow IPC file or stream. `save_to_disk` writes streams."""
    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif file.read_at(len(_END_OF_STREAM), max(file.size() - len(_END_OF_STREAM), 0)) == _END_OF_STREAM:
            reader = batches = pyarrow.ipc.open_stream(file)
        else:
            raise pyarrow.ArrowInvalid("the stream has no end")
        converter = RowConverter(path, reader.schema)
        for batch in batches:
            batch.validate(full=True)
            yield from converter.convert(batch, may_repeat_large_values=True)


class RowConverter:
    """Converts the record batches of one file to dicts of plain Python values."""

    def __init__(self, path: Path, schema: Any) -> None:
        for column in schema:
            if measure_type_depth(column.type) > MAX_NESTING:
                raise DataError(f"{path}: its column {column.name} is nested more than {MAX_NESTING} deep. Flatten it.")
        self._maps = "lossy" if "map<" in str(schema.types) else None  # Converting maps is far slower.
        self._has_dictionaries = "dictionary<" in str(schema.types)
        self._restore = _build_restorer(pyarrow.struct(list(schema)), is_sparse=False)
        if any(_has_lossy_arguments(column) for column in schema):
            logger.warning(
                "%s stores tool calls' arguments as structs, which cannot tell 2 from 2.0, or null from absent. The "
                "tools' schemas decide where they can. To keep the arguments exact, store them as JSON strings.",
                path,
            )

    def convert(self, batch: Any, may_repeat_large_values: bool) -> Iterator[Record]:
        """Yield a batch's rows, converting few enough at a time to bound the memory."""
        step = max(len(batch) * CHUNK_BYTES // max(batch.nbytes, 1), 1)
        if may_repeat_large_values and self._has_dictionaries:
            step = 1  # The size of a dictionary column says nothing about the size of its rows.
        for start in range(0, len(batch), step):
            for record in batch.slice(start, step).to_pylist(maps_as_pydicts=self._maps):
                yield self._restore(record, record) if self._restore else record


def measure_type_depth(arrow_type: Any) -> int:
    """Count the levels of lists and structs in a type."""
    level, depth = [arrow_type], 0
    while level := [child.type for each in level for child in _list_fields(each)]:
        depth += 1
    return depth


def _list_fields(arrow_type: Any) -> list[Any]:
    return [arrow_type.field(index) for index in range(arrow_type.num_fields)]


def _has_lossy_arguments(field: Any, is_inside: bool = False) -> bool:
    if is_inside and (pyarrow.types.is_floating(field.type) or pyarrow.types.is_null(field.type)):
        return True
    return any(_has_lossy_arguments(each, is_inside or field.name == "arguments") for each in _list_fields(field.type))


def _build_restorer(arrow_type: Any, is_sparse: bool) -> Restore | None:
    """Build the function that restores values of a type, or None if they need nothing."""
    if isinstance(arrow_type, pyarrow.JsonType):  # The Json feature of `datasets`.
        return lambda value, _: json.loads(value)
    if pyarrow.types.is_struct(arrow_type):
        return _build_struct_restorer(arrow_type, is_sparse)
    is_list = hasattr(arrow_type, "value_field") and not pyarrow.types.is_map(arrow_type)
    if is_list and (restore := _build_restorer(arrow_type.value_type, is_sparse)):
        return lambda values, record: [None if value is None else restore(value, record) for value in values]
    return None


def _build_struct_restorer(struct: Any, is_sparse: bool) -> Restore | None:
    restorers = {
        field.name: restorer
        for field in struct
        if (restorer := _build_restorer(field.type, is_sparse or field.name in _SPARSE_FIELDS))
    }
    kept_nulls = _list_written_nulls(struct) & {"default", "const"}
    arguments = next((field.type for field in struct if field.name == "arguments"), pyarrow.null())
    is_call = pyarrow.types.is_struct(arguments)
    null_arguments = _list_written_nulls(arguments)

    def restore(value: Record, record: Record) -> Record:
        restored = {
            name: restorers[name](entry, record) if name in restorers and entry is not None else entry
            for name, entry in value.items()
            if entry is not None or not is_sparse or name in kept_nulls
        }
        if is_call and (stored := value["arguments"]) is not None:
            parameters = _find_parameters(record, value.get("name"))
            meant = _select_meant_nulls(null_arguments, stored, parameters)
            typed = _apply_schema(restored["arguments"], stored, parameters)
            restored["arguments"] = {name: typed.get(name) for name in stored if name in typed or name in meant}
        return restored

    return restore if restorers or is_sparse else None


def _list_written_nulls(struct: Any) -> set[str]:
    """Name the fields that are null in every row. No other row can have brought those."""
    return {field.name for field in _list_fields(struct) if pyarrow.types.is_null(field.type)}


def _select_meant_nulls(written_nulls: set[str], stored: Record, schema: Any) -> set[str]:
    """Select the nulls of the column that are this call's: its tool's, or all if the call fills every other key."""
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        return {name for name in written_nulls if schema["properties"].get(name) is not None}
    return written_nulls if all(entry is not None or name in written_nulls for name, entry in stored.items()) else set()


def _find_parameters(record: Record, name: Any) -> Any:
    """Find the JSON Schema of a tool's arguments among the row's tools, which are validated later."""
    with suppress(AttributeError, TypeError, ValueError):
        tools = record.get("tools") or record.get("functions") or []
        for tool in json.loads(tools) if isinstance(tools, str) else tools:
            tool = json.loads(tool) if isinstance(tool, str) else tool
            if (function := tool.get("function") or tool).get("name") == name:
                return function.get("parameters")
    return None


def _apply_schema(value: Any, stored: Any, schema: Any) -> Any:
    """Give an argument what its schema shows it had: an integer's type, or a required key's null from `stored`."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, float) and value.is_integer() and schema.get("type") in ("integer", ["integer", "null"]):
        return int(value)
    if isinstance(value, list) and isinstance(stored, list):
        return [_apply_schema(*pair, schema.get("items")) for pair in zip(value, stored, strict=True)]
    if isinstance(value, dict) and isinstance(stored, dict) and isinstance(schema.get("properties"), dict):
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        return {
            name: _apply_schema(value.get(name), entry, schema["properties"].get(name))
            for name, entry in stored.items()
            if name in value or name in required
        }
    return value
