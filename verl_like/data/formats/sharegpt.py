"""ShareGPT's turns of `from` and `value`, with the function calls that LLaMA-Factory adds to them."""

import json
import re
from typing import Any

from verl_like.data.formats.values import parse_text

SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}
_OWN_ROLES = ("human", "gpt", "function_call")  # Which mark a conversation as ShareGPT's under the key `role` too.
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def is_turn(entry: Any) -> bool:
    """Tell whether an entry of a conversation is in ShareGPT's form."""
    if not isinstance(entry, dict):
        return False
    return entry.get("from") is not None if (role := entry.get("role")) is None else role in _OWN_ROLES


def split_exchange(entry: Any) -> list[Any]:
    """Split an entry of `input` and `output`, as Capybara has them, into two messages. Any other stays whole."""
    if not isinstance(entry, dict) or entry.keys() != {"input", "output"}:
        return [entry]
    return [{"role": "user", "content": entry["input"]}, {"role": "assistant", "content": entry["output"]}]


def convert_turn(turn: Any, name: str) -> Any:
    """Rewrite a turn as a message in OpenAI's format. A ValueError refers to the turn as `name`."""
    if not isinstance(turn, dict):
        return turn
    speaker = str(turn.get("from") or turn.get("role")).strip().lower()
    if speaker not in SPEAKERS:
        raise ValueError(f"{name} is from {speaker!r:.60}, who is none of {', '.join(SPEAKERS)}.")
    content = turn["value"] if turn.get("value") is not None else turn.get("content")
    if isinstance(content, int | float):
        content = parse_text(content, name)
    others = {key: value for key, value in turn.items() if key not in ("from", "value", "role", "content")}
    message = {"role": SPEAKERS[speaker], "content": content, **others}
    return message | _parse_calls(content, name) if speaker == "function_call" else message


def _parse_calls(value: Any, name: str) -> dict[str, Any]:
    """Read a call, or a list of them, of `name` and `arguments`. As text it may follow reasoning, and be in tags."""
    content, groups = "", [value]
    if isinstance(value, str):
        content = thought[0] if (thought := _THOUGHT.match(value)) else ""
        texts = [rest := value[len(content) :]]
        if rest.lstrip().startswith("<tool_call>") and not _TAGGED_CALL.sub("", rest).strip():
            texts = _TAGGED_CALL.findall(rest)
        try:
            groups = list(map(json.loads, texts))
        except ValueError as error:
            raise ValueError(f"{name} is a function_call, but not valid JSON ({error}): {rest!r:.60}") from None
    calls = [call for group in groups for call in (group if isinstance(group, list) else [group])]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise ValueError(f"{name} must hold calls with a name and arguments, not {value!r:.60}.")
    return {"content": content, "tool_calls": [{"type": "function", "function": call} for call in calls]}
