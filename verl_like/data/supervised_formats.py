"""Rows that give their answers, in TRL's layouts and verl's, brought to one form."""

import json
import math
from contextlib import suppress
from typing import Any

from verl_like.chat.template import Messages, shared_length
from verl_like.config.schema import DataConfig
from verl_like.data.place import Place
from verl_like.data.rows import Given, Row, prompt_of, row_of

Record = dict[str, Any]
Text = str | Messages

_LAYOUTS = {
    "completions": "{messages}; {prompt} and completion; or text. data.response_key names another answer's column",
    "pairs": "chosen and rejected, with or without {prompt}",
    "labels": "{prompt}, completion and label; or chosen and rejected",
}
_DEMONSTRATIONS = ("demonstration", "solution", "completion")
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def example_row(place: Place, record: Record, config: DataConfig) -> Row:
    """Raises ValueError, as `row_of` does."""
    has = {name for name, value in record.items() if value is not None and value == value}  # NaN is pandas' null.
    if config.kind == "demonstrations":
        return row_of(place, record, config)._replace(given=Given((_demonstration(record, config),)))
    prompt = _column(record, config.prompt_key, config.prompt_dict_keys) if config.prompt_key in has else None
    if config.kind != "completions" and {"chosen", "rejected"} <= has:
        return _pair(place, record, config, prompt)
    if config.kind != "pairs" and (config.kind == "completions" or "label" in has):
        label = _label(record["label"]) if config.kind == "labels" else True
        if config.response_key:  # verl puts plain text through the chat template, and TRL does not.
            prompt = _column(record, config.prompt_key, config.prompt_dict_keys)
            answer = _column(record, config.response_key, config.response_dict_keys)
            return _single(place, record, config, prompt, answer, label, is_chat=True)
        if prompt is not None and "completion" in has:
            return _single(place, record, config, prompt, _column(record, "completion", may_be_empty=True), label)
        if config.messages_key in has:
            return _transcript(place, record, config, label)
        if "text" in has and config.kind == "completions":
            return _single(place, record, config, "", _column(record, "text"), label)
    wanted = _LAYOUTS[config.kind].format(messages=config.messages_key, prompt=config.prompt_key)
    raise ValueError(f"it has the columns {', '.join(sorted(has)) or 'none'}, and needs {wanted}.")


def _single(
    place: Place, record: Record, config: DataConfig, prompt: Text, answer: Text, label: bool, is_chat: bool = False
) -> Row:
    if isinstance(prompt, str) and isinstance(answer, str) and not record.get(config.image_key):
        row = row_of(place, record, config, prompt + answer)
        return row._replace(prompt=prompt, given=Given((answer,), (label,), is_chat=is_chat))
    asked, said = _as_messages(prompt, "user"), _as_messages(answer, "assistant")
    whole = row_of(place, record, config, [*asked, *said])  # A tool's reply may hold an image.
    return _split(whole, len(asked), label)


def _transcript(place: Place, record: Record, config: DataConfig, label: bool) -> Row:
    if isinstance(messages := _column(record, config.messages_key), str):
        raise ValueError(f"{config.messages_key} must be a list of messages, not {messages!r:.60}.")
    first = next((at for at, each in enumerate(messages) if at and each["role"] == "assistant"), len(messages))
    return _split(row_of(place, record, config, messages), first, label, is_transcript=True)


def _split(whole: Row, at: int, label: bool, is_transcript: bool = False) -> Row:
    prompt, answer = whole.messages[:at], whole.messages[at:]
    _require_a_turn(prompt, answer)
    return whole._replace(prompt=prompt, given=Given((answer,), (label,), is_transcript=is_transcript))


def _pair(place: Place, record: Record, config: DataConfig, prompt: Text | None) -> Row:
    chosen, rejected = (_column(record, name, may_be_empty=True) for name in ("chosen", "rejected"))
    margin = _margin(record.get("margin"))
    answers: list[Any]
    if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list):
        if prompt is None:  # A space belongs to the word after it.
            prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        if not record.get(config.image_key):
            row = row_of(place, record, config, prompt + chosen + rejected)
            return row._replace(prompt=prompt, given=Given((chosen, rejected), (True, False), margin))
    answers = [_as_messages(each, "assistant") for each in (chosen, rejected)]
    shared = shared_length(answers[0][:-1], answers[1][:-1])
    if prompt is None or (shared and answers[0][0]["role"] in ("system", "user")):  # They repeat the prompt.
        prompt, answers = answers[0][:shared], [each[shared:] for each in answers]
    for answer in answers:
        _require_a_turn(_as_messages(prompt, "user"), answer)
        if any("images" in message for message in answer):
            raise ValueError("a pair's images must lie in its prompt.")
    row = row_of(place, record, config, _as_messages(prompt, "user"))
    return row._replace(given=Given(tuple(answers), (True, False), margin))


def _require_a_turn(prompt: Messages, answer: Messages) -> None:
    if not prompt or not any(each["role"] == "assistant" for each in answer):
        raise ValueError("it has no assistant's message after a prompt, so there is nothing to train on.")


def _as_messages(text: Text, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _column(record: Record, name: str, inside: list[str] | None = None, may_be_empty: bool = False) -> Text:
    value: Any = record
    for step in (name, *(inside or ())):
        if isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        if not isinstance(value, dict) or value.get(step) is None:
            there = f"; there are {', '.join(value)}" if isinstance(value, dict) else ""
            raise ValueError(f"{'.'.join([name, *(inside or ())])} is missing or null{there}.")
        value = value[step]
    if isinstance(value, str) and not value.strip() and may_be_empty:
        return value
    if isinstance(value, int | float) and value == value:
        return str(value)
    return prompt_of([value] if isinstance(value, dict) and "role" in value else value, name, may_be_empty)


def _demonstration(record: Record, config: DataConfig) -> str:
    extra = record.get("extra_info")
    found: list[tuple[str, Any]] = [(name, None) for name in _DEMONSTRATIONS if record.get(name) is not None]
    found += [
        ("extra_info", [name]) for name in (*_DEMONSTRATIONS, "answer") if isinstance(extra, dict) and extra.get(name)
    ]
    if config.response_key:
        found = [(config.response_key, config.response_dict_keys)]
    if not found:
        raise ValueError(f"it has no column {' or '.join(_DEMONSTRATIONS)}. data.response_key names another.")
    text = _column(record, *found[0])
    return text if isinstance(text, str) else "\n".join(message["content"] for message in text)


def _margin(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not math.isinf(margin := float(value or 0)):
            return 0.0 if math.isnan(margin) else margin
    raise ValueError(f"margin must be a number, not {value!r:.60}.")


def _label(value: Any) -> bool:
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise ValueError(f"label must be true or false, not {value!r:.60}.")
    return label
