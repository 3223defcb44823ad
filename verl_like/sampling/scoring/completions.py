"""An episode's response in the form in which TRL's GRPOTrainer passes it to a reward function."""

from contextlib import suppress
from operator import itemgetter
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.template import ChatTemplate
from verl_like.data.rows import Row
from verl_like.rewards.group_function import Completion, with_image_parts
from verl_like.sampling.scoring.readable import drop_control_tokens


def build_completion(conversation: Conversation, tools: ToolSchemas) -> Completion:
    """Build the completion of an episode's last branch, with no special token in its text.

    `tools` are those that the policy could call.
    """
    template, branch = conversation.template, conversation.last_branch
    token_ids = template.to_model_token_ids(branch.trajectory.token_ids)
    if isinstance(conversation.row.prompt, str):
        return Completion(content=template.decode_plain(branch.trajectory.token_ids), token_ids=token_ids)
    turns = conversation.policy_turns
    messages = _select_messages(branch.messages, conversation.row.messages, len(turns))
    content = [with_image_parts(message) if "images" in message else message for message in messages]
    places = [index for index, message in enumerate(content) if message["role"] == "assistant"]
    for place, turn in zip(reversed(places), reversed(turns), strict=False):
        content[place] = _parse_turn(conversation, turn, tools)
    return Completion(content=content or [_say("")], token_ids=token_ids)


def build_empty_completion(row: Row) -> Completion:
    """Build the completion of a response that says nothing."""
    return Completion(content="" if isinstance(row.prompt, str) else [_say("")], token_ids=[])


def _select_messages(messages: Messages, prompt: Messages, num_turns: int) -> Messages:
    """Return the messages after the prompt, or if a graph has rewritten that, from the branch's first sampled turn."""
    if list(map(itemgetter("content"), messages[: len(prompt)])) == list(map(itemgetter("content"), prompt)):
        return messages[len(prompt) :]
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[places[-num_turns:][0] :] if places and num_turns else []


def _parse_turn(conversation: Conversation, token_ids: list[int], tools: ToolSchemas) -> Message:
    """Build an assistant's message. Its calls and reasoning are split off only where TRL would do so."""
    template = conversation.template
    if getattr(template.tokenizer, "response_template", None):
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # The turn is malformed.
            prefix = template.to_model_token_ids(conversation.last_branch.prompt_ids)
            parsed = template.tokenizer.parse_response(token_ids, prefix=prefix)
            content = (parsed.get("content") or "").removesuffix(template.tokenizer.eos_token or "")
            return _say("") | parsed | {"content": content}
    if tools:
        is_cut_short = token_ids[-1] not in template.stop_ids
        turn = conversation.parser.parse(token_ids if is_cut_short else token_ids[:-1], is_cut_short)
        has_parts = turn.calls or turn.reasoning or "</think>" in turn.content
        if has_parts and not any(call.error for call in turn.calls):
            schemas = {schema["function"]["name"]: schema for schema in tools if "function" in schema}
            calls = [
                {"name": call.name, "arguments": call.coerce_arguments(schemas.get(call.name, {"function": {}}))}
                for call in turn.calls
            ]
            return _build_tool_turn(template, turn.content, turn.reasoning, calls)
    return _say(template.decode_plain(token_ids))


def _build_tool_turn(template: ChatTemplate, content: str, reasoning: str, calls: list[dict[str, Any]]) -> Message:
    if "</think>" in content:
        reasoning, _, content = content.partition("</think>")
    message = _say(drop_control_tokens(content, template).strip())
    if reasoning := reasoning.strip().removeprefix("<think>").strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def _say(content: str) -> Message:
    return {"role": "assistant", "content": content}
