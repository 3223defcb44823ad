"""Dataset records in verl's schema, validated and normalized to `Row`."""

import copy
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Messages, ToolSchemas, as_messages, join_content
from verl_like.config.sections.data import DataConfig, get_answer_columns, is_supervised
from verl_like.data.columns import ColumnStore, StoredColumns, read_columns
from verl_like.data.files import read_records
from verl_like.data.formats.conversations import parse_prompt
from verl_like.data.formats.standard import (
    locate_answer_column,
    read_answer,
    read_field,
    reads_answer_from_reply,
    select_columns,
    standardize,
    warn_of_padded_answer,
)
from verl_like.data.formats.template_inputs import drop_foreign_arguments, read_template_options, read_tools
from verl_like.data.formats.values import (
    check_encodable,
    describe_missing_column,
    get_dict,
    get_name,
    is_empty,
    is_nan,
    parse_json,
)
from verl_like.data.image_loader import load_images_ahead
from verl_like.data.images import attach_images
from verl_like.data.location import RowLocation
from verl_like.data.prompt_additions import add_instruction, set_system_prompt
from verl_like.data.row_table import MAX_NESTING, RowTable, canonicalize
from verl_like.errors import DataError

logger = logging.getLogger(__name__)

UNKNOWN_SOURCE = "unknown"

Records = Iterable[tuple[RowLocation, dict[str, Any]]]


class Supervision(NamedTuple):
    """The targets of a supervised row: one response, a chosen and a rejected one, or a demonstration."""

    # Stored runs hold checksums of these fields, in this order.
    responses: tuple[str | Messages, ...]
    labels: tuple[bool, ...] = (True,)  # For each response, whether it is desirable.
    margin: float = 0.0  # Of a preference pair.
    is_transcript: bool = False  # The row was one conversation. Only the checksums depend on that.
    is_chat: bool = False  # The row is plain text that still goes through the chat template.


class Row(NamedTuple):
    """One validated row of a dataset."""

    # Stored runs hold checksums of the fields from `prompt` to `template_options`, in this order.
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
    columns: Mapping[str, Any] = {}  # The record as it was written, where anything may read it.

    def to_record(self) -> dict[str, Any]:
        """Return a new dict of every column, which `parse_record` reads back.

        Its `prompt` is the prompt as the chat template gets it, whichever columns that came from. What else was derived
        from other columns, such as the ground truth, is added under verl's names.
        """
        record = read_columns(self.columns)
        reward = {"ground_truth": self.ground_truth, "style": self.style}
        derived = {
            "data_source": None if self.data_source == UNKNOWN_SOURCE else self.data_source,
            "reward_model": {name: value for name, value in reward.items() if value is not None},
            "extra_info": self.extra_info,
            "agent_name": self.agent,
            "chat_template_kwargs": dict(self.template_options),
        }
        added: dict[str, Any] = {name: value for name, value in derived.items() if value and record.get(name) is None}
        if self.tools:
            added["tools"] = list(self.tools)
        return record | copy.deepcopy(added | {"prompt": self.prompt})

    def get_column(self, name: str) -> Any:
        """Return the value of a column, or else of that field of `extra_info`, or None. Dots lead into an object."""
        for record in (read_columns(self.columns), self.extra_info, {"data_source": self.data_source}):
            with suppress(ValueError):  # The dots lead into text.
                if (value := read_field(record, name)) is not None and not is_nan(value):
                    return value
        return None

    @property
    def column_names(self) -> list[str]:
        """The names that `get_column` knows, without those with dots."""
        return list(dict.fromkeys([*self.columns, *self.extra_info, "data_source"]))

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
    keeps_columns: bool | None = None,
) -> RowTable[Row]:
    """Read and validate every row of the sources, each of which is a file's name or an iterable of records.

    `parse` turns a record into a Row. `inspect` may refuse a row by raising, and returns which of `data_source` and
    `ground_truth` the row must have. Every error becomes a DataError that names the row. Without `keeps_columns`, no
    row has `columns`. By default all but supervised rows do.
    """
    config = config or DataConfig()
    if keeps_columns is None:
        keeps_columns = not is_supervised(config)
    store = ColumnStore() if keeps_columns else None

    def build_row(number: int, file: str, index: int, line: int | None, *fields: Any) -> Row:
        row = Row(RowLocation(file, index, line), *fields)
        return row._replace(columns=StoredColumns(store, number)) if store else row

    rows = RowTable[Row](build_row)
    parse = parse or parse_prompt_row
    has_answers = has_padded_answers = False
    records = chain.from_iterable(read_records(source) if isinstance(source, str) else source for source in sources)
    with closing(load_images_ahead(records, config)) as loaded_records:
        for loaded in loaded_records:
            location = loaded.location
            try:
                columns = select_columns(loaded.record, config)
                if store:
                    store.append(columns)
                record = loaded.insert_images(standardize(columns, config), config)
                row = _finish_row(parse(location, record, config), record, config)
                _append(rows, row)
                check_row(row, record, inspect(row._replace(columns=columns) if store else row), config)
                if config.answer_key and not has_answers:
                    has_answers = read_answer(record, config) is not None
                has_padded_answers = has_padded_answers or warn_of_padded_answer(location, columns, config)
            except RecursionError:
                raise DataError(f"{location}: it is nested more than {MAX_NESTING} deep. Flatten it.") from None
            except (DataError, ValueError) as error:
                raise DataError(f"{location}: {error}") from None
    if config.answer_key and len(rows) and not has_answers and not is_supervised(config):
        logger.warning("data.answer_key=%s: no row of %s has that column.", config.answer_key, rows[0].location.file)
    return rows


def parse_record(record: Mapping[str, Any], location: RowLocation, config: DataConfig) -> Row:
    """Read a record that a dataflow made, or got from `Row.to_record`. Raises DataError.

    Its `prompt`, if it has one, is the prompt whatever data.prompt_key is. data.instruction and data.system_prompt are
    not added. It may be blank, since a model may have written it.
    """
    config = replace(config, kind="prompts", instruction=None, system_prompt=None)
    columns = select_columns(dict(record), config)
    if columns.get("prompt") is not None:
        has_answer = reads_answer_from_reply(config) and columns.get("reward_model") is not None
        config = replace(config, prompt_key="prompt", answer_key=None if has_answer else config.answer_key)
    try:
        standard = standardize(copy.deepcopy(columns), config)
        if _holds_its_images(standard.get("prompt")):
            standard.pop(config.image_key, None)
        written = standard.get(config.prompt_key)
        text = parse_prompt(written, config.prompt_key, may_be_empty=True) if written or written == "" else None
        row = _finish_row(parse_prompt_row(location, standard, config, text), standard, config)
    except RecursionError:
        raise DataError(f"{location}: it is nested more than {MAX_NESTING} deep. Flatten it.") from None
    except (DataError, ValueError) as error:
        raise DataError(f"{location}: {error}") from None
    return row._replace(columns=columns)


def _holds_its_images(prompt: Any) -> bool:
    """Tell whether a prompt's messages have been given their images already."""
    messages = prompt if isinstance(prompt, list) else ()
    lists = [message.get("images") for message in messages if isinstance(message, dict)]
    return any(isinstance(image, ImageRef) for images in lists if isinstance(images, list) for image in images)


def _append(rows: RowTable[Row], row: Row) -> None:
    fields = row[1:-1] if row.template_options else row[1:-2]  # Stored checksums lack empty options.
    image_keys = str([image.key for image in images]) if (images := row.images) else ""
    question = row.question + image_keys + row.response_text
    rows.append((*row.location, *fields), question, canonicalize(fields), has_images=bool(images))


def _finish_row(row: Row, record: dict[str, Any], config: DataConfig) -> Row:
    """Apply to a parsed row what holds for every format."""
    if row.supervision:
        check_encodable(row.response_text, "its response")
    if row.tools:
        for text in (row.prompt, *(row.supervision.responses if row.supervision else ())):
            drop_foreign_arguments(as_messages(text), record.get("tools"))
    if not (config.instruction or config.system_prompt):
        return row
    if isinstance(row.prompt, str) and record.get(config.prompt_key) is None:
        key = "data.instruction" if config.instruction else "data.system_prompt"
        raise ValueError(f"it has no prompt to add {key} to. Remove that key.")
    if config.instruction:
        row = row._replace(prompt=add_instruction(row.prompt, config.instruction))
    if not config.system_prompt:
        return row
    if row.supervision and is_supervised(config):  # What answers a conversation is a message.
        responses = tuple(as_messages(response, "assistant") for response in row.supervision.responses)
        row = row._replace(supervision=row.supervision._replace(responses=responses))
    return row._replace(prompt=set_system_prompt(row.prompt, config.system_prompt))


def parse_prompt_row(
    location: RowLocation, record: dict[str, Any], config: DataConfig, text: str | Messages | None = None
) -> Row:
    """Parse a record that holds a prompt. `text`, if given, is the prompt, parsed already. Raises ValueError."""
    if text is None and config.prompt_key not in record:
        raise ValueError(
            f"{describe_missing_column(config.prompt_key, record)} data.prompt_key names the prompt's column."
        )
    reward = get_dict(record, "reward_model")
    prompt = parse_prompt(record[config.prompt_key], config.prompt_key) if text is None else text
    images = list_images(record, config)
    if images or (isinstance(prompt, list) and any("images" in message for message in prompt)):
        try:
            prompt = attach_images(prompt, images, config.image_key, Path(location.file).expanduser().parent)
        except ValueError as error:
            if not isinstance(record.get("image"), str):  # Text there may name something else, such as a container.
                raise
            raise ValueError(f"{error} If image is no picture, set data.ignore_columns=[image].") from None
    return Row(
        location,
        prompt,
        data_source=get_name(record, "data_source") or UNKNOWN_SOURCE,
        ground_truth=reward.get("ground_truth"),
        extra_info=get_dict(record, "extra_info"),
        style=get_name(reward, "style"),
        agent=get_name(record, "agent_name"),
        tools=read_tools(record),
        template_options=read_template_options(record),
    )


def list_images(record: dict[str, Any], config: DataConfig) -> list[Any]:
    """List what a record's column of images holds: one image, a list of them, or that list as a JSON string."""
    images = record.get(config.image_key)
    if isinstance(images, str) and images.startswith(('["', "[{", "[]")):
        images = parse_json(images, config.image_key)
    if is_empty(images):
        return []
    return images if isinstance(images, list) else [images]


def check_row(row: Row, record: Mapping[str, Any], needed: Collection[str], config: DataConfig) -> None:
    """Raise ValueError if a row lacks the `ground_truth` or the `data_source` that its reward needs."""
    if "ground_truth" in needed and row.ground_truth is None:
        if columns := get_answer_columns(config):
            raise ValueError(
                f"{describe_missing_column(columns[0], record)} data.answer_key names the answer's columns."
            )
        if locate_answer_column(record, config.answer_key) in record:
            raise ValueError(f"{config.answer_key} holds no answer. Fill it in, or remove the row.")
        if config.answer_key:
            missing = describe_missing_column(config.answer_key, record)
            raise ValueError(f"{missing} data.answer_key names the answer's column.")
        raise ValueError(
            'reward_model.ground_truth is missing. Write reward_model as {"ground_truth": ...}, or set data.answer_key '
            f"to the answer's column; there are {', '.join(record)}."
        )
    if "data_source" in needed and row.data_source == UNKNOWN_SOURCE and is_empty(record.get("data_source")):
        missing = describe_missing_column("data_source", record)
        raise ValueError(f"{missing} It chooses the reward function. Add it, or set data.data_source.")
