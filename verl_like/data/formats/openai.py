"""OpenAI's records: logs of a Chat Completions request with its response, and preference pairs for fine-tuning."""

from contextlib import suppress
from typing import Any

from verl_like.data.formats.conversations import parse_conversation
from verl_like.data.formats.values import Record, find_column, parse_json

_OTHER_FORMATS = ("prompt", "instruction", "conversations", "text")  # Whose rows may hold a request as mere text.
_LIFTED_FIELDS = ("tools", "functions", "chat_template_kwargs")


def unwrap(record: Record, messages_key: str, needs_reply: bool) -> Record:
    """Lift a logged request's messages and tools into columns, and end the messages with the logged reply."""
    if request := _find_request(record):
        lifted = {name: request[name] for name in _LIFTED_FIELDS if request.get(name) is not None}
        record = {**record, **lifted, messages_key: request["messages"]}
    if record.get(messages_key) is None:
        return record
    if record.get("preferred_output") is not None:
        return record | {"chosen": record["preferred_output"], "rejected": record.get("non_preferred_output")}
    response = _find_object(record.get("response"), "choices") or _find_object(record, "choices")
    if response and _is_completion(response["choices"]):
        reply = _read_reply(response["choices"], needs_reply)
        return record | {messages_key: [*parse_conversation(record[messages_key], messages_key), reply]}
    if bare_reply := _read_bare_reply(record, messages_key):
        return record | {messages_key: [*parse_conversation(record[messages_key], messages_key), bare_reply]}
    if request and needs_reply and find_column(record, "response", "error"):
        raise ValueError("its response has no choices with a message, as when the request failed or was streamed.")
    return record


def _find_request(record: Record) -> Record | None:
    if find_column(record, *_OTHER_FORMATS):
        return None
    columns = ("input",) if "preferred_output" in record else ("request", "body")
    return next(filter(None, (_find_object(record.get(name), "messages") for name in columns)), None)


def _read_bare_reply(record: Record, messages_key: str) -> Record | None:
    """Read a `response` that was logged as only its message or its text, after messages that still await it."""
    response = record.get("response")
    if isinstance(response, str) and response.strip() and not _find_object(response, "error"):
        response = {"role": "assistant", "content": response}
    if not isinstance(response, dict) or response.get("role") != "assistant":
        return None
    return None if parse_conversation(record[messages_key], messages_key)[-1]["role"] == "assistant" else response


def _find_object(value: Any, field: str) -> Record | None:
    """Find the object that has `field`. It may be a JSON string, and be the `body` of an HTTP message."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            value = parse_json(value, field)
    if not isinstance(value, dict):
        return None
    return value if value.get(field) else _find_object(value.get("body"), field)


def _is_completion(choices: Any) -> bool:
    """Tell a response's choices from those of a multiple-choice question."""
    return isinstance(choices, list) and all(
        isinstance(choice, dict) and isinstance(choice.get("message"), dict) for choice in choices
    )


def _read_reply(choices: list[Record], is_trained: bool) -> Record:
    if is_trained and len(choices) > 1:
        raise ValueError(f"its response has {len(choices)} choices. Keep the one to train on.")
    if is_trained and (reason := choices[0].get("finish_reason")) in ("length", "content_filter"):
        raise ValueError(f"its finish_reason is {reason}, so it would teach the model to stop short. Remove the row.")
    fields = {name: value for name, value in choices[0]["message"].items() if value != []}
    return {"role": "assistant", **fields}
