"""Dataset records in verl's schema, validated and normalized to `Row`."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import (
    IMAGE_TAG,
    Messages,
    ToolSchemas,
    as_messages,
    drop_nulls,
    join_content,
    normalize_message,
)
from verl_like.config.sections.data import DataConfig
from verl_like.data.files import read_records
from verl_like.data.images import picture
from verl_like.data.location import RowLocation
from verl_like.data.row_table import MAX_NESTING, RowTable
from verl_like.errors import DataError, did_you_mean

UNKNOWN_SOURCE = "unknown"
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

Records = Iterable[tuple[RowLocation, dict[str, Any]]]


class Supervision(NamedTuple):
    """The targets of a supervised row: one response, a chosen and a rejected one, or a demonstration."""

    # Stored runs hold checksums of these fields, in this order.
    responses: tuple[str | Messages, ...]
    labels: tuple[bool, ...] = (True,)  # For each response, whether it is desirable.
    margin: float = 0.0  # Of a preference pair.
    is_transcript: bool = False  # The row was one conversation, which was split before the first assistant turn.
    is_chat: bool = False  # The row is plain text that still goes through the chat template.


class Row(NamedTuple):
    """One validated row of a dataset."""

    # Stored runs hold checksums of the fields from `prompt` on, in this order.
    location: RowLocation
    prompt: str | Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    style: str | None = None  # verl's reward_model.style: which rewards score the row.
    agent: str | None = None  # verl's agent_name.
    tools: ToolSchemas = ()
    supervision: Supervision | None = None
    template_options: Mapping[str, Any] = {}  # The row's own arguments for the chat template.

    @property
    def question(self) -> str:
        """The text of the prompt's last message."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def messages(self) -> Messages:
        """The prompt as a new list of messages."""
        return list(as_messages(self.prompt))

    @property
    def images(self) -> list[ImageRef]:
        """The images of the prompt and of the supervised responses, in order."""
        texts = (self.prompt, *self.supervision.responses) if self.supervision else (self.prompt,)
        return [
            image
            for text in texts
            if not isinstance(text, str)
            for message in text
            for image in message.get("images", ())
        ]

    @property
    def response_text(self) -> str:
        """The text of the supervised responses, concatenated."""
        return "".join(map(join_content, self.supervision.responses)) if self.supervision else ""


def read_rows(
    sources: Iterable[str | Records],
    config: DataConfig | None = None,
    inspect: Callable[[Row], Collection[str]] = lambda _: (),
    parse: Callable[[RowLocation, dict[str, Any], DataConfig], Row] | None = None,
) -> RowTable[Row]:
    """Read and validate every row of the sources, each of which is a file's name or an iterable of records.

    `parse` turns a record into a Row. `inspect` may refuse a row by raising, and returns which of `data_source` and
    `ground_truth` the row must have. Every error becomes a DataError that names the row.
    """
    rows = RowTable[Row](lambda file, index, line, *fields: Row(RowLocation(file, index, line), *fields))
    config = config or DataConfig()
    parse = parse or parse_prompt_row
    for source in sources:
        for location, record in read_records(source) if isinstance(source, str) else source:
            try:
                row = parse(location, record, config)
                fields = row[1:] if row.template_options else row[1:-1]  # Stored checksums lack the last.
                image_keys = str([image.key for image in images]) if (images := row.images) else ""
                rows.append((*location, *fields), row.question + image_keys + row.response_text, _canonicalize(fields))
                _require_columns(row, record, inspect(row))
            except RecursionError:
                raise DataError(f"{location}: it is nested more than {MAX_NESTING} deep. Flatten it.") from None
            except (DataError, ValueError) as error:
                raise DataError(f"{location}: {error}") from None
    return rows


def _canonicalize(value: Any) -> Any:
    """Convert a value to JSON types for the checksum, so that it is the same from any file format.

    Arrow fills objects with nulls, and may turn integers into floats.
    """
    if type(value) is str or value is None:
        return value
    if isinstance(value, dict):
        return {str(key): _canonicalize(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple):
        return [_canonicalize(entry) for entry in value]
    if isinstance(value, ImageRef):
        return value.key
    if hasattr(value, "tolist"):
        return _canonicalize(value.tolist())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    # The repr of an environment's own object may hold its memory address.
    return value if isinstance(value, str | int | float) else _ADDRESS.sub("", repr(value))


def parse_prompt_row(
    location: RowLocation, record: dict[str, Any], config: DataConfig, text: str | Messages | None = None
) -> Row:
    """Parse a record that holds a prompt. `text`, if given, replaces the prompt's column. Raises ValueError."""
    if text is None and config.prompt_key not in record:
        raise ValueError(
            f"{_describe_missing_column(config.prompt_key, record)} data.prompt_key names the prompt's column."
        )
    if record.get("videos"):
        raise ValueError("it has videos, and only text and images are supported.")
    reward = _get_dict(record, "reward_model")
    prompt = parse_prompt(record[config.prompt_key] if text is None else text, config.prompt_key)
    images = record.get(config.image_key)
    if images or (isinstance(prompt, list) and any("images" in message for message in prompt)):
        prompt = _attach_images(prompt, images or [], config.image_key, Path(location.file).expanduser().parent)
    return Row(
        location,
        prompt,
        data_source=_get_name(record, "data_source") or UNKNOWN_SOURCE,
        ground_truth=reward.get("ground_truth"),
        extra_info=_get_dict(record, "extra_info"),
        style=_get_name(reward, "style"),
        agent=_get_name(record, "agent_name"),
        tools=_parse_tools(record["tools"]) if record.get("tools") else (),
        template_options=_read_template_options(record),
    )


def _read_template_options(record: dict[str, Any]) -> dict[str, Any]:
    """Read TRL's `chat_template_kwargs` and verl's `enable_thinking`."""
    options = {name: value for name, value in _get_dict(record, "chat_template_kwargs").items() if value is not None}
    thinking = record.get("enable_thinking")
    if thinking is not None and thinking == thinking and thinking != "":
        if (flag := _BOOLEANS.get(str(thinking).strip().lower())) is None:
            raise ValueError(f"enable_thinking must be true or false, not {thinking!r:.60}.")
        options["enable_thinking"] = flag
    return options


def _get_name(record: dict[str, Any], column: str) -> str | None:
    if (value := record.get(column)) is not None and not isinstance(value, str):
        raise ValueError(f"{column} must be text, not {value!r:.60}.")
    return value or None


def _require_columns(row: Row, record: dict[str, Any], needed: Collection[str]) -> None:
    if "data_source" in needed and record.get("data_source") is None:
        raise ValueError(f"{_describe_missing_column('data_source', record)} It chooses the reward function.")
    if "ground_truth" in needed and row.ground_truth is None:
        raise ValueError('reward_model.ground_truth is missing. Write reward_model as {"ground_truth": ...}.')


def _attach_images(prompt: str | Messages, images: Any, column: str, directory: Path) -> Messages:
    """Load a row's images, and attach one to its message for each image tag, in order.

    If the prompt has no tags, all the images go before the text of the first user message.
    """
    messages = [dict(message) for message in as_messages(prompt)]
    inline = [image for message in messages for image in message.pop("images", ())]
    sources = inline or (images if isinstance(images, list) else [images])
    if not (num_tags := sum(message["content"].count(IMAGE_TAG) for message in messages)):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = IMAGE_TAG * len(sources) + first["content"]
    elif num_tags != len(sources):
        raise ValueError(f"its prompt has {IMAGE_TAG} {num_tags} times, and {column} holds {len(sources)}.")
    loaded = []
    for index, image in enumerate(sources):
        try:
            loaded.append(picture(image, directory))
        except ValueError as error:
            raise ValueError(f"{column}[{index}]: {error}") from None
    for message in messages:
        if count := message["content"].count(IMAGE_TAG):
            message["images"], loaded = loaded[:count], loaded[count:]
    return messages


def _parse_tools(value: Any) -> ToolSchemas:
    tools = _parse_json(value, "tools") if isinstance(value, str) else drop_nulls(value)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"tools must be a list of schemas, not {value!r:.60}.")
    return tools


def _describe_missing_column(name: str, record: dict[str, Any]) -> str:
    if name in record:
        return f"{name} is null."
    return f"the column {name} is missing; there are {', '.join(record) or 'none'}.{did_you_mean(name, record)}"


def _get_dict(record: dict[str, Any], column: str) -> dict[str, Any]:
    """Read a column that holds an object, or an object as a JSON string. A missing one is empty."""
    value = record.get(column)
    if isinstance(value, str):
        value = _parse_json(value, column) if value.strip() else None
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{column} must be an object, or one as a JSON string, not {value!r:.60}.")
    return value


def _parse_json(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{column} is a string but not valid JSON ({error}): {text!r:.60}") from None


def parse_prompt(value: Any, column: str, may_be_empty: bool = False) -> str | Messages:
    """Validate a column's value as plain text or as a list of messages, which may be a JSON string."""
    if isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value):
        value = _parse_json(value, column)
    if not isinstance(value, str | list):
        raise ValueError(f"{column} must be text or a list of messages, not {value!r:.60}.")
    prompt = (
        value
        if isinstance(value, str)
        else [normalize_message(entry, f"{column}[{index}]") for index, entry in enumerate(value)]
    )
    if not may_be_empty and not join_content(prompt).strip():
        raise ValueError(f"{column} is empty.")
    return prompt
