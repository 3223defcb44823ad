"""Records in verl's schema, checked and brought to one form."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from verl_like.chat.images import Picture
from verl_like.chat.template import IMAGE, Messages, Schemas
from verl_like.config.schema import DataConfig
from verl_like.data.files import read_records
from verl_like.data.images import picture
from verl_like.data.place import Place
from verl_like.data.table import MOST_NESTING, Table
from verl_like.errors import DataError, suggestion

UNKNOWN_SOURCE = "unknown"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_ROLES = ("user", "system", "assistant", "tool")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

Records = Iterable[tuple[Place, dict[str, Any]]]


class Given(NamedTuple):
    """What follows the prompt: an answer, a pair of them, or a demonstration."""

    answers: tuple[str | Messages, ...]
    labels: tuple[bool, ...] = (True,)
    margin: float = 0.0
    is_transcript: bool = False  # One conversation, which was cut before the assistant's first turn.
    is_chat: bool = False  # Plain text that goes through the chat template.


class Row(NamedTuple):
    place: Place
    prompt: str | Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    style: str | None = None  # Which rewards score it.
    agent: str | None = None
    tools: Schemas = ()
    given: Given | None = None

    @property
    def question(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else list(self.prompt)

    @property
    def pictures(self) -> list[Picture]:
        texts = (self.prompt, *self.given.answers) if self.given else (self.prompt,)
        return [each for text in texts if not isinstance(text, str) for part in text for each in part.get("images", ())]

    @property
    def answer_text(self) -> str:
        return "".join(map(text_of, self.given.answers)) if self.given else ""


def text_of(text: str | Messages) -> str:
    return text if isinstance(text, str) else "".join(message["content"] for message in text)


def read_rows(
    sources: Iterable[str | Records],
    config: DataConfig | None = None,
    inspect: Callable[[Row], Collection[str]] = lambda _: (),
    parse: Callable[[Place, dict[str, Any], DataConfig], Row] | None = None,
) -> Table[Row]:
    """From files, or records. `inspect` may raise, and says which of `data_source` and `ground_truth` a row needs."""
    rows, config = (
        Table[Row](lambda file, number, line, *rest: Row(Place(file, number, line), *rest)),
        config or DataConfig(),
    )
    for source in sources:
        for place, record in read_records(source) if isinstance(source, str) else source:
            try:
                row = (parse or row_of)(place, record, config)
                seen = str([each.key for each in pictures]) if (pictures := row.pictures) else ""
                rows.append((*place, *row[1:]), row.question + seen + row.answer_text, _comparable(row[1:]))
                _require(row, record, inspect(row))
            except RecursionError:
                raise DataError(f"{place}: it is nested more than {MOST_NESTING} deep. Flatten it.") from None
            except (DataError, ValueError) as error:
                raise DataError(f"{place}: {error}") from None
    return rows


def _comparable(value: Any) -> Any:
    """As JSON that is the same from any file. Arrow fills objects with nulls, and may make floats of integers."""
    if type(value) is str or value is None:
        return value
    if isinstance(value, dict):
        return {str(key): _comparable(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple) and not isinstance(value, Picture):
        return [_comparable(entry) for entry in value]
    if isinstance(value, Picture):
        return value.key
    if hasattr(value, "tolist"):
        return _comparable(value.tolist())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    # An object of an environment's own may have its address in its text.
    return value if isinstance(value, str | int | float) else _ADDRESS.sub("", repr(value))


def row_of(place: Place, record: dict[str, Any], config: DataConfig, text: str | Messages | None = None) -> Row:
    """`text` stands in for the prompt's column."""
    if text is None and config.prompt_key not in record:
        raise ValueError(f"{_no_column(config.prompt_key, record)} data.prompt_key names the prompt's column.")
    if record.get("videos"):
        raise ValueError("it has videos, and only text and images are supported.")
    reward = _mapping(record, "reward_model")
    prompt = prompt_of(record[config.prompt_key] if text is None else text, config.prompt_key)
    if (images := record.get(config.image_key)) or (isinstance(prompt, list) and any("images" in m for m in prompt)):
        prompt = _with_images(prompt, images or [], config.image_key, Path(place.file).expanduser().parent)
    return Row(
        place,
        prompt,
        _name(record, "data_source") or UNKNOWN_SOURCE,
        reward.get("ground_truth"),
        _mapping(record, "extra_info"),
        _name(reward, "style"),
        _name(record, "agent_name"),
        _tools(record["tools"]) if record.get("tools") else (),
    )


def _name(record: dict[str, Any], column: str) -> str | None:
    if (value := record.get(column)) is not None and not isinstance(value, str):
        raise ValueError(f"{column} must be text, not {value!r:.60}.")
    return value or None


def _require(row: Row, record: dict[str, Any], needed: Collection[str]) -> None:
    if "data_source" in needed and record.get("data_source") is None:
        raise ValueError(f"{_no_column('data_source', record)} It chooses the reward function.")
    if "ground_truth" in needed and row.ground_truth is None:
        raise ValueError('reward_model.ground_truth is missing. Write reward_model as {"ground_truth": ...}.')


def _with_images(prompt: str | Messages, images: Any, column: str, beside: Path) -> Messages:
    """Each mark takes the next image. With no mark, they go before the first user's text."""
    messages: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
    inline = [image for message in messages for image in message.pop("images", ())]
    given = inline or (images if isinstance(images, list) else [images])
    if not (marks := sum(message["content"].count(IMAGE) for message in messages)):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = IMAGE * len(given) + first["content"]
    elif marks != len(given):
        raise ValueError(f"its prompt has {IMAGE} {marks} times, and {column} holds {len(given)}.")
    pictures = []
    for number, image in enumerate(given):
        try:
            pictures.append(picture(image, beside))
        except ValueError as error:
            raise ValueError(f"{column}[{number}]: {error}") from None
    for message in messages:
        if count := message["content"].count(IMAGE):
            message["images"], pictures = pictures[:count], pictures[count:]
    return messages


def _tools(value: Any) -> Schemas:
    tools = _parse(value, "tools") if isinstance(value, str) else without_nulls(value)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"tools must be a list of schemas, not {value!r:.60}.")
    return tools


def _no_column(name: str, record: dict[str, Any]) -> str:
    if name in record:
        return f"{name} is null."
    return f"the column {name} is missing; there are {', '.join(record) or 'none'}.{suggestion(name, record)}"


def _mapping(record: dict[str, Any], column: str) -> dict[str, Any]:
    value = record.get(column)
    if isinstance(value, str):
        value = _parse(value, column) if value.strip() else None
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{column} must be an object, or one as a JSON string, not {value!r:.60}.")
    return value


def _parse(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{column} is a string but not valid JSON ({error}): {text!r:.60}") from None


def prompt_of(value: Any, column: str, may_be_empty: bool = False) -> str | Messages:
    if isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value):
        value = _parse(value, column)
    if not isinstance(value, str | list):
        raise ValueError(f"{column} must be text or a list of messages, not {value!r:.60}.")
    prompt = (
        value if isinstance(value, str) else [message_of(entry, f"{column}[{at}]") for at, entry in enumerate(value)]
    )
    if not may_be_empty and not text_of(prompt).strip():
        raise ValueError(f"{column} is empty.")
    return prompt


def message_of(message: Any, name: str) -> dict[str, Any]:
    if (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in _ROLES
        and type(message.get("content")) is str
    ):
        return message  # Nearly all are so, and a large file has millions.
    message = without_nulls(message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{name} must be an object with a role and content, not {message!r:.60}.")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and (_is_image(part) or "text" in part) for part in content
    ):
        if images := [image for part in filter(_is_image, content) if (image := _image_of(part))]:
            message = {**message, "images": images}
        content = "".join(IMAGE if _is_image(part) else str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {name} must be text, not {content!r:.60}.")
    role = message["role"].strip().lower()  # A template would write "User" as it is, or drop its message.
    return {**message, "role": role if role in _ROLES else message["role"], "content": content}


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


def _image_of(part: dict[str, Any]) -> Any:
    return next((part[name] for name in ("image", "image_url", "bytes", "path", "url") if name in part), None)


def without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(entry) for key, entry in value.items() if entry is not None}
    return [without_nulls(entry) for entry in value] if isinstance(value, list) else value
