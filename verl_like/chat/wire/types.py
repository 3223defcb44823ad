"""A request for an assistant's turn and its reply, whichever API carried them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from verl_like.chat.constraints import Constraint
from verl_like.chat.messages import Message, Messages, ToolSchemas


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """What a client asks of the model. A sampling option that it left out is None.

    `messages` are in normal form, and the three APIs give equal ones for one conversation. A tool call's arguments are
    an object, a tool's reply has the `name` and `tool_call_id` of its call, and an image is a `data:` URL.
    """

    messages: Messages
    tools: ToolSchemas = ()
    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    constraint: Constraint | None = None  # It has not been compiled yet.
    seed: int | None = None
    logprobs: bool = False
    parallel_tool_calls: bool = True
    requires_tool_call: bool = False  # The client asks for a call of any tool, which no engine can force.
    # For `apply_chat_template`. Anthropic's prefill is `continue_final_message`.
    template_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One sampled turn.

    `message` is in the normal form of `ChatRequest.messages`, with any `reasoning_content` and `tool_calls`.
    """

    message: Message
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None  # The one that ended the turn. The message's text ends before it.
    num_bad_calls: int = 0  # The calls that stay in the text, since one of them is malformed or names no tool.
    token_ids: list[int]
    logprobs: list[dict[str, Any]] | None = None  # In OpenAI's format, if they were asked for.


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """The model's answer to a `ChatRequest`. Every API gives the client `id` unchanged."""

    id: str
    model: str
    choices: list[Choice]
    prompt_tokens: int
