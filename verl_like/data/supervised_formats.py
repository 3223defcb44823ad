"""Parsing supervised rows in the dataset formats of TRL and verl."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from verl_like.chat.messages import Messages, as_messages
from verl_like.config.sections.data import DataConfig, get_answer_columns
from verl_like.data.formats.conversations import (
    decode_messages,
    get_speaker,
    is_json_answer,
    parse_conversation,
    parse_prompt,
)
from verl_like.data.formats.sharegpt import SPEAKERS
from verl_like.data.formats.standard import JSON_SOURCE, is_object_answer, locate_answer_column, read_answer
from verl_like.data.formats.values import (
    Record,
    describe_missing_column,
    find_column,
    get_dict,
    parse_flag,
    parse_text,
    to_json_text,
)
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row, Supervision, list_images, parse_prompt_row
from verl_like.prefix import common_prefix_length

Text = str | Messages

_EXPECTED_COLUMNS = {
    "completions": (
        "{messages}; {prompt} and completion; conversations; instruction and output; text; or {prompt} and "
        "reward_model.ground_truth. data.prompt_key and data.answer_key name other columns"
    ),
    "pairs": "chosen and rejected, with or without {prompt}",
    "labels": "{prompt}, completion and label; or chosen and rejected",
}
_DEMONSTRATION_COLUMNS = ("demonstration", "solution", "completion")
_QUESTION_COLUMNS = ("question", "problem", "query", "input")
_CONTEXT_COLUMNS = ("context", "history", "post", "messages", "conversations", "conversation")


def choose_parser(config: DataConfig) -> Callable[[RowLocation, Record, DataConfig], Row]:
    """Return the function that parses a record of the kind that data.kind names."""
    return parse_prompt_row if config.kind == "prompts" else parse_supervised_row


def parse_supervised_row(location: RowLocation, record: Record, config: DataConfig) -> Row:
    """Parse a record of the kind that data.kind names, detecting its format from its columns. Raises ValueError."""
    columns = {name for name, value in record.items() if value is not None}
    if config.kind == "demonstrations":
        return parse_prompt_row(location, record, config)._replace(
            supervision=Supervision((_read_demonstration(record, config),))
        )
    prompt = _read_column(record, config.prompt_key, config.prompt_dict_keys) if config.prompt_key in columns else None
    if config.kind != "completions" and {"chosen", "rejected"} <= columns:
        return _parse_pair(location, record, config, prompt)
    if config.kind != "pairs" and (config.kind == "completions" or "label" in columns):
        label = parse_flag(record["label"], "label") if config.kind == "labels" else True
        if config.response_key or config.answer_key:
            # verl puts plain text through the chat template, and TRL does not.
            prompt = _read_column(record, config.prompt_key, config.prompt_dict_keys)
            response = _read_named_response(record, config)
            return _parse_single(location, record, config, prompt=prompt, response=response, label=label, is_chat=True)
        if prompt is not None and "completion" in columns:
            response = _read_response(record, "completion", may_be_empty=True)
            return _parse_single(location, record, config, prompt=prompt, response=response, label=label)
        if config.messages_key in columns:
            return _parse_transcript(location, record, config, label)
        if "text" in columns and config.kind == "completions":
            text = parse_text(record["text"], "text")
            return _parse_single(location, record, config, prompt="", response=text, label=label)
        if prompt is not None and (answer := _read_ground_truth(record)):
            return _parse_single(location, record, config, prompt=prompt, response=answer, label=label, is_chat=True)
    expected = _EXPECTED_COLUMNS[config.kind].format(messages=config.messages_key, prompt=config.prompt_key)
    raise ValueError(f"it has the columns {', '.join(sorted(columns)) or 'none'}, and needs {expected}.")


def _read_named_response(record: Record, config: DataConfig) -> Text:
    """Read the response from data.response_key, or else from data.answer_key."""
    if config.response_key:
        return _read_response(record, config.response_key, config.response_dict_keys)
    if columns := get_answer_columns(config):
        if (answer := read_answer(record, config)) is None:
            raise ValueError(describe_missing_column(columns[0], record))
        return to_json_text(answer, "the answer")
    name = locate_answer_column(record, config.answer_key)
    column, *nested_keys = [name] if name in record else name.split(".")
    return _read_response(record, column, nested_keys)


def _read_ground_truth(record: Record) -> str | None:
    """Read the ground truth of a row for RL as its response. None if it has none."""
    if (truth := get_dict(record, "reward_model").get("ground_truth")) is None:
        return None
    if record.get("ability") == "code":
        raise ValueError("its ground truth is the tests of a program, and no response. Name one in data.response_key.")
    name = "reward_model.ground_truth"
    is_json = record.get("data_source") == JSON_SOURCE or is_object_answer(truth)
    if is_json and not isinstance(truth, str):
        return to_json_text(truth, name)
    if isinstance(truth, dict | list):
        raise ValueError(f"{name} lists several answers. Name the one to train on in data.response_key.")
    return (to_json_text(truth, name) if isinstance(truth, bool) else parse_text(truth, name)).strip()


def _parse_single(
    location: RowLocation,
    record: Record,
    config: DataConfig,
    *,
    prompt: Text,
    response: Text,
    label: bool,
    is_chat: bool = False,
) -> Row:
    """Build the row of a prompt with one response."""
    if isinstance(prompt, str) and isinstance(response, str) and not list_images(record, config):
        if not (prompt + response).strip():
            raise ValueError("its text is empty.")
        row = parse_prompt_row(location, record, config, prompt)
        return row._replace(supervision=Supervision((response,), (label,), is_chat=is_chat))
    prompt_messages, response_messages = as_messages(prompt, "user"), as_messages(response, "assistant")
    if end := _find_repeated_prompt(prompt_messages, response_messages):
        prompt_messages, response_messages = response_messages[:end], response_messages[end:]
    # They are parsed together, since a tool's reply in the response may hold an image.
    whole = parse_prompt_row(location, record, config, [*prompt_messages, *response_messages])
    return _split_off_response(whole, len(prompt_messages), label)


def _find_repeated_prompt(prompt: Messages, response: Messages) -> int:
    """Find where the prompt ends in a response that is the whole conversation. Returns 0 for any other response."""
    start = int(bool(response) and response[0]["role"] == "system" and prompt[0]["role"] != "system")
    return start + len(prompt) if response[start : start + len(prompt)] == prompt else 0


def _parse_transcript(location: RowLocation, record: Record, config: DataConfig, label: bool) -> Row:
    """Build the row of a whole conversation. Its response starts at the first assistant turn after a prompt."""
    messages = parse_conversation(record[config.messages_key], config.messages_key)
    first_turn = next(
        (index for index, message in enumerate(messages) if index and message["role"] == "assistant"), len(messages)
    )
    return _split_off_response(
        parse_prompt_row(location, record, config, messages), first_turn, label, is_transcript=True
    )


def _split_off_response(row: Row, num_prompt_messages: int, label: bool, is_transcript: bool = False) -> Row:
    """Move the later messages of a row's prompt into its supervised response."""
    prompt, response = row.messages[:num_prompt_messages], row.messages[num_prompt_messages:]
    _require_assistant_turn(prompt, response)
    return row._replace(prompt=prompt, supervision=Supervision((response,), (label,), is_transcript=is_transcript))


def _parse_pair(location: RowLocation, record: Record, config: DataConfig, prompt: Text | None) -> Row:
    """Build the row of a preference pair. Without a prompt column, the prompt is what the two responses share."""
    chosen, rejected = (_read_reply(record, name, may_be_empty=True) for name in ("chosen", "rejected"))
    margin = _parse_margin(record.get("margin"))
    responses: list[Any]
    if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list):
        if prompt is None:
            _refuse_unread_question(record, chosen)
            # It is the common prefix, but a last space belongs to the word after it.
            prompt = chosen[: common_prefix_length(chosen, rejected)].removesuffix(" ")
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
            if not prompt and (column := find_column(record, *_CONTEXT_COLUMNS)):
                raise ValueError(
                    f"it has no prompt, and its {column} would be left out. Set data.prompt_key to a column that ends "
                    f"before the reply, or data.ignore_columns=[{column}]."
                )
        if not (prompt + chosen + rejected).strip():
            raise ValueError("chosen and rejected are empty.")
        if not list_images(record, config):
            row = parse_prompt_row(location, record, config, prompt)
            return row._replace(supervision=Supervision((chosen, rejected), (True, False), margin))
    responses = [as_messages(response, "assistant") for response in (chosen, rejected)]
    shared = common_prefix_length(responses[0][:-1], responses[1][:-1])
    repeats_prompt = shared > 0 and responses[0][0]["role"] in ("system", "user")
    if prompt is None or repeats_prompt:
        prompt = responses[0][:shared]
        responses = [response[shared:] for response in responses]
    elif all(text and text[0]["role"] == "user" for text in responses) and as_messages(prompt)[-1]["role"] == "user":
        raise ValueError("chosen and rejected start with different messages of the user. Give them the same prompt.")
    for response in responses:
        _require_assistant_turn(as_messages(prompt, "user"), response)
        if any("images" in message for message in response):
            raise ValueError("a pair's images must lie in its prompt.")
    row = parse_prompt_row(location, record, config, as_messages(prompt, "user"))
    return row._replace(supervision=Supervision(tuple(responses), (True, False), margin))


def _refuse_unread_question(record: Record, chosen: str) -> None:
    """Refuse a pair whose prompt is plainly in a column that no key names, and not at the start of its responses."""
    for column in _QUESTION_COLUMNS:
        if isinstance(question := record.get(column), str) and question.strip() not in chosen:
            raise ValueError(f"it has no prompt, and its {column} would be left out. Set data.prompt_key={column}.")


def _require_assistant_turn(prompt: Messages, response: Messages) -> None:
    if not prompt or not any(message["role"] == "assistant" for message in response):
        raise ValueError("it has no assistant's message after a prompt, so there is nothing to train on.")


def _read_column(record: Record, name: str, nested_keys: list[str] | None = None, may_be_empty: bool = False) -> Text:
    """Read a column as text or messages. One message counts as a list of one."""
    value = _follow_keys(record, name, nested_keys)
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    return parse_prompt(value if isinstance(value, list | dict) else parse_text(value, name), name, may_be_empty)


def _read_response(record: Record, name: str, nested_keys: list[str] | None = None, may_be_empty: bool = False) -> Text:
    """Read a response. A JSON string is messages only if the assistant's is first: others may be the answer itself."""
    value = _follow_keys(record, name, nested_keys)
    messages = decode_messages(value, name) if isinstance(value, str) else None
    if messages and SPEAKERS.get(get_speaker(messages[0])) != "assistant":
        return str(value)
    return _read_reply(record, name, nested_keys, may_be_empty)


def _read_reply(record: Record, name: str, nested_keys: list[str] | None = None, may_be_empty: bool = False) -> Text:
    """Read a column that the assistant writes. An object that is no message is its JSON text."""
    if is_json_answer(value := _follow_keys(record, name, nested_keys)):
        return to_json_text(value, name)
    return _read_column(record, name, nested_keys, may_be_empty)


def _follow_keys(record: Record, name: str, nested_keys: list[str] | None) -> Any:
    """Return a column's value, following `nested_keys` into objects and JSON strings."""
    value: Any = record
    for key in (name, *(nested_keys or ())):
        if isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        if not isinstance(value, dict) or value.get(key) is None:
            available = f"; there are {', '.join(value)}" if isinstance(value, dict) else ""
            raise ValueError(f"{'.'.join([name, *(nested_keys or ())])} is missing or null{available}.")
        value = value[key]
    return value


def _read_demonstration(record: Record, config: DataConfig) -> str:
    """Read the demonstration from data.response_key, or else from the first usual column that the record has."""
    extra = record.get("extra_info")
    found: list[tuple[str, Any]] = [(name, None) for name in _DEMONSTRATION_COLUMNS if record.get(name) is not None]
    found += [
        ("extra_info", [name])
        for name in (*_DEMONSTRATION_COLUMNS, "answer")
        if isinstance(extra, dict) and extra.get(name)
    ]
    if config.response_key:
        found = [(config.response_key, config.response_dict_keys)]
    if not found:
        raise ValueError(f"it has no column {' or '.join(_DEMONSTRATION_COLUMNS)}. data.response_key names another.")
    text = _read_reply(record, *found[0])
    return text if isinstance(text, str) else "\n".join(message["content"] for message in text)


def _parse_margin(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not math.isinf(margin := float(value or 0)):
            return 0.0 if math.isnan(margin) else margin
    raise ValueError(f"margin must be a number, not {value!r:.60}.")
