"""OpenAI's chat completions API."""

# ruff: noqa: RUF012  # Pydantic copies the mutable defaults of fields.

import json
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from verl_like.chat.constraints import Constraint
from verl_like.chat.dialect import get_reasoning
from verl_like.chat.messages import Message, is_structured_result
from verl_like.chat.wire import history
from verl_like.chat.wire.events import format_chunks
from verl_like.chat.wire.fields import (
    NO_HOSTED_TOOLS,
    Json,
    JsonObjects,
    PositiveInt,
    RequestBody,
    StopStrings,
    Unsupported,
    build_refusal,
    expect,
    get_optional,
    list_stop_strings,
    read_tool_choice,
)
from verl_like.chat.wire.formats import read_format, read_structured_outputs
from verl_like.chat.wire.types import ChatReply, ChatRequest, Choice
from verl_like.errors import RequestError

_TEXT_ONLY = "The model writes text alone: remove it."
_OLD_VLLM_CONSTRAINTS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class CompletionBody(RequestBody):
    """The fields that OpenAI's completions and chat completions share."""

    # Those after `store` are vLLM's. They only say how text and token ids are reported.
    IGNORED: ClassVar[frozenset[str]] = RequestBody.IGNORED | {
        *("store", "return_token_ids", "return_tokens_as_token_ids"),
        *("skip_special_tokens", "spaces_between_special_tokens"),
    }
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {
        **RequestBody.UNSUPPORTED,
        **dict.fromkeys(_OLD_VLLM_CONSTRAINTS, Unsupported("Use structured_outputs, which has replaced it.")),
        "include_stop_str_in_output": Unsupported("Append the stop string in the client.", (False,)),
    }

    n: PositiveInt = 1
    stop: str | StopStrings = []
    stream_options: Json = {}
    response_format: Json = {}
    structured_outputs: Json = {}  # vLLM's.

    @property
    def constraint(self) -> Constraint | None:
        """What the request asks each response to fit."""
        formatted = read_format(self.response_format, "response_format", schema_parent="json_schema")
        structured = read_structured_outputs(self.structured_outputs)
        if formatted and structured:
            raise RequestError("Send only one of response_format and structured_outputs.")
        return formatted or structured


class ChatCompletionBody(CompletionBody):
    """`POST chat/completions`."""

    IGNORED: ClassVar[frozenset[str]] = CompletionBody.IGNORED | {"verbosity", "prediction", "usage"}
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {
        **CompletionBody.UNSUPPORTED,
        "web_search_options": Unsupported(NO_HOSTED_TOOLS),
        "audio": Unsupported(_TEXT_ONLY),
        "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
        "functions": Unsupported("Use tools, which has replaced it.", ([],)),
        "function_call": Unsupported("Use tools and tool_choice, which have replaced it.", ("auto", "none")),
    }

    messages: Annotated[JsonObjects, Field(min_length=1)]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    tools: JsonObjects = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}


def decode_request(body: ChatCompletionBody) -> ChatRequest:
    """Bring a request to normal form."""
    messages = [_read_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
    tools = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)]
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    return ChatRequest(
        messages=history.link_tool_replies(messages),
        n=body.n,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=list_stop_strings(body.stop),
        constraint=body.constraint,
        logprobs=body.logprobs,
        parallel_tool_calls=body.parallel_tool_calls,
        template_options=effort | body.chat_template_kwargs,
        **read_tool_choice(body.tool_choice, tools),
        **body.get_shared_fields(),
    )


def _read_tool(tool: Json, path: str) -> Json:
    if (kind := tool.get("type")) not in ("function", None):
        raise build_refusal(f"{path}, of the type {kind!s:.60},", NO_HOSTED_TOOLS)
    return history.read_tool(expect(tool.get("function"), dict, f"{path}.function"), f"{path}.function")


def _read_message(fields: Json, path: str) -> Message:
    role = expect(fields.get("role"), str, f"{path}.role").strip().lower()
    if fields.get("audio"):
        raise build_refusal(f"{path}.audio", "Send its content as text.")
    if fields.get("images"):
        raise build_refusal(f"{path}.images", "Send an image as an image_url part of the content.")
    if role == "assistant":
        return _read_assistant_message(fields, path)
    content = fields.get("content")
    if role in ("tool", "function"):  # The latter is OpenAI's older name for it.
        if is_structured_result(content):
            content = json.dumps(content, ensure_ascii=False)
        message = history.build_tool_reply(get_optional(fields, "tool_call_id", str, path), content, f"{path}.content")
    else:  # Any role is passed on, since templates have roles of their own.
        message = history.build_message(role, content, f"{path}.content")
    if name := get_optional(fields, "name", str, path):
        message["name"] = name
    return message


def _read_assistant_message(fields: Json, path: str) -> Message:
    content, reasoning = fields.get("content") or fields.get("refusal"), get_reasoning(fields)
    if isinstance(content, list):  # Some libraries keep the reasoning among the parts, in Anthropic's form.
        thoughts = [part for part in content if _is_thinking_part(part)]
        content = [part for part in content if not _is_thinking_part(part)]
        reasoning = reasoning or "".join(map(get_reasoning, thoughts))
    calls = []
    for index, call in enumerate(get_optional(fields, "tool_calls", list, path)):
        call_path = f"{path}.tool_calls[{index}]"
        function = expect(expect(call, dict, call_path).get("function", call), dict, f"{call_path}.function")
        calls.append(history.read_call(get_optional(call, "id", str, call_path), function, f"{call_path}.function"))
    if not calls and (function := get_optional(fields, "function_call", dict, path)):
        calls.append(history.read_call("", function, f"{path}.function_call"))
    text = history.build_message("assistant", content, f"{path}.content")["content"]
    return history.build_assistant_message(text, reasoning, calls)


def _is_thinking_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "redacted_thinking", "reasoning")


def encode_reply(reply: ChatReply) -> Json:
    """Build the `chat.completion` object."""
    choices = [_encode_choice(choice, index) for index, choice in enumerate(reply.choices)]
    return build_completion(
        "chat.completion", choices, id=reply.id, model=reply.model, prompt_tokens=reply.prompt_tokens
    )


def build_completion(object_type: str, choices: list[Json], *, id: str, model: str, prompt_tokens: int) -> Json:
    """Build a completion or a chat completion from its choices, each of which has `token_ids`."""
    completion_tokens = sum(len(choice["token_ids"]) for choice in choices)
    return {
        "id": id,
        "object": object_type,
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def _encode_choice(choice: Choice, index: int) -> Json:
    message = dict(choice.message)
    if calls := message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": history.format_arguments(call)}} for call in calls
        ]
    return {
        "index": index,
        "message": message,
        "logprobs": None if choice.logprobs is None else {"content": choice.logprobs},
        "token_ids": choice.token_ids,
        "finish_reason": choice.finish_reason,
    }


def format_stream(completion: Json, body: CompletionBody) -> str:
    """Format a completion or a chat completion as a stream. Each choice comes whole, in one chunk."""
    return format_chunks(_iter_chunks(completion, body))


def _iter_chunks(completion: Json, body: CompletionBody) -> Iterator[Json]:
    header = {name: value for name, value in completion.items() if name not in ("choices", "usage")}
    if isinstance(body, ChatCompletionBody):
        header["object"] += ".chunk"
    for choice in completion["choices"]:
        chunk = dict(choice)
        if message := chunk.pop("message", None):
            calls = [{"index": index, **call} for index, call in enumerate(message.get("tool_calls", ()))]
            chunk["delta"] = message | {"tool_calls": calls} if calls else message
        yield header | {"choices": [chunk]}
    if body.stream_options.get("include_usage"):
        yield header | {"choices": [], "usage": completion["usage"]}
