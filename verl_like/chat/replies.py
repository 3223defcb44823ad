"""What lies between two sampled turns: the replies to the first, and the generation prompt of the second."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain, takewhile

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.probes import try_render
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls.probe import (
    PROBE_CALL,
    QUESTION,
    REPLY_MARK,
    TEXT_TURN,
    TURN_MARK,
    CallProbe,
)
from verl_like.prefix import common_prefix_length

_USER_REPLY = {"role": "user", "content": REPLY_MARK}


class ReplyEncoder:
    """Tokenizes replies as a chat template renders them after a sampled turn. Its methods raise ValueError.

    The conversation is rendered with a marked stand-in for each of the assistant's turns, and only the text after the
    last is kept. So whatever a template does to earlier turns touches no sampled token.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._probe = CallProbe(template)
        self._later_roles: dict[str, bool] = {}
        self._endings: dict[int, str] = {}  # By stop token, what was last rendered from a turn's mark through it.

    @cached_property
    def tool_role(self) -> str:
        """The role in which tools reply: `tool`, or `user` if the template leaves that out or refuses it."""
        try:
            self._render_gap([QUESTION, TEXT_TURN], [self._tool_reply], self._probe.tools)
        except ValueError:
            return "user"
        return "tool"

    def check(self, tools: ToolSchemas = ()) -> None:
        """Raise if the template cannot render a reply and a later turn."""
        self._render_gap([QUESTION, TEXT_TURN], [_USER_REPLY], tools)

    def renders_later(self, role: str) -> bool:
        """Whether the template writes a message of this role where it stands after a turn, and not elsewhere."""
        if role not in self._later_roles:
            later = [{"role": role, "content": REPLY_MARK}]
            text = try_render(self._render_after_turn, [QUESTION, TEXT_TURN], later, self._probe.tools)
            self._later_roles[role] = REPLY_MARK in text
        return self._later_roles[role]

    def encode(self, history: Messages, replies: Messages, stop_id: int, tools: ToolSchemas = ()) -> list[int]:
        """Return the tokens that follow `stop_id`, with which the last turn of `history` ended.

        A tool's reply has the `name` and the `tool_call_id` of its call, which many templates write or check.
        """
        history = self._abridge(history)
        text = self._render_after_turn(history, replies, tools)
        if (ending := self._endings.get(stop_id)) and text.startswith(ending):
            start, end = len(ending) - len(self._control_tokens[stop_id]), len(ending)
        else:
            start, end = self._find_stop_token(history, replies, stop_id, tools)
        # The stop token is tokenized too, since it can change how the text after it is.
        images = [image for message in replies for image in message.get("images", ())]
        [ids] = self._template.encode_prompts([(text[start:], images)])
        [stop_ids] = self._template.encode_prompts([(text[start:end], [])])
        return ids[common_prefix_length(ids, stop_ids) :]

    def encode_after_open_turn(
        self, history: Messages, text: str, replies: Messages, tools: ToolSchemas = ()
    ) -> list[int]:
        """Return the tokens after a turn which has no stop token: more of its `text`, its end, and the replies."""
        images = [image for message in replies for image in message.get("images", ())]
        return self.encode_continuation(text + self._render_after_turn(self._abridge(history), replies, tools), images)

    def encode_continuation(self, text: str, images: Sequence[ImageRef] = ()) -> list[int]:
        """Tokenize text that follows other tokens."""
        text.encode()  # JSON can hold half of a surrogate pair, which the tokenizer would refuse with a TypeError.
        anchor = self._anchor
        [ids, anchor_ids] = self._template.encode_prompts([(anchor + text, images), (anchor, [])])
        return ids[common_prefix_length(ids, anchor_ids) :]

    @cached_property
    def _anchor(self) -> str:
        """Text to put first where the tokenizer starts a text with a space of its own, as SentencePiece's do."""
        [first, second] = self._template.encode_prompts([("a", []), ("b", [])])
        return "" if self._template.decode(first + second) == "ab" else "\n"

    def _abridge(self, history: Messages) -> Messages:
        """Leave out the turns before the last, where that changes nothing. An episode would take quadratic time."""
        turns = [index for index, message in enumerate(history) if message["role"] == "assistant"]
        if len(turns) > 1 and not any("images" in message for message in history) and not self._depends_on_history:
            return [*history[: turns[0]], *history[turns[-1] :]]
        return history

    def _find_stop_token(
        self, history: Messages, replies: Messages, stop_id: int, tools: ToolSchemas
    ) -> tuple[int, int]:
        """Return the span, in the text after a turn, of the token for which the sampled stop token stands.

        The span is empty if there is none. The model has written all that comes before it.
        """
        gap = self._render_gap(history, replies, tools)
        sampled = self._control_tokens.get(stop_id)
        if sampled and sampled in gap:
            self._endings[stop_id] = gap[: gap.index(sampled) + len(sampled)]
            return gap.index(sampled), gap.index(sampled) + len(sampled)

        closed = self._probe.render(
            self.join_user_messages(self._outline(history, replies)), tools, add_generation_prompt=False
        )
        ending = closed.rpartition(TURN_MARK)[2]
        final_stop = self._probe.find_stop(ending)
        is_final_stop = bool(final_stop and final_stop[0] == sampled)
        if stop := self._probe.find_stop(gap):
            # A token that tells who speaks next, such as GLM's <|observation|>, must be there whatever was sampled.
            is_replaced = is_final_stop or (final_stop and not self._has_stop_for_each_role)
            return stop.span() if is_replaced else (stop.start(), stop.start())
        start = common_prefix_length(ending[: self._probe.measure_own_text(ending)], gap)
        if final_stop and (closer := self._message_closer) and gap.startswith(closer, start):
            return start, start + len(closer)  # Harmony's <|return|> is <|end|> once the conversation goes on.
        return start, start

    def _render_gap(self, history: Messages, replies: Messages, tools: ToolSchemas) -> str:
        """Render the text from the last turn's mark to the content of the first reply."""
        marked = [{name: value for name, value in reply.items() if name != "images"} for reply in replies]
        text = self._render_after_turn(history, [reply | {"content": REPLY_MARK} for reply in marked], tools)
        if replies and REPLY_MARK not in text:
            raise ValueError(f"{self._template.name} leaves a later message of the role {replies[0]['role']} out.")
        return text.partition(REPLY_MARK)[0]

    def _render_after_turn(self, history: Messages, replies: Messages, tools: ToolSchemas) -> str:
        """Render the text that follows the last turn's mark."""
        try:
            text = self._probe.render(self.join_user_messages([*self._outline(history, replies), *replies]), tools)
        except ValueError as error:
            raise ValueError(
                f"{self._template.name} cannot render a later turn: {error.__context__ or error}"
            ) from None
        if TURN_MARK not in text:
            raise ValueError(f"{self._template.name} leaves the assistant's turns out.")
        return text.rpartition(TURN_MARK)[2]

    def _outline(self, history: Messages, replies: Messages) -> Messages:
        """Return `history` with stand-ins for the assistant's turns, whose sampled text a template might refuse."""
        outline: Messages = []
        for index, message in enumerate(history):
            if message["role"] == "assistant" and not message.get("tool_calls"):
                if outline and outline[-1] is TEXT_TURN:  # The model has continued the prompt's last message.
                    outline.pop()
                later = chain((history[position] for position in range(index + 1, len(history))), replies)
                answers = takewhile(lambda each: each["role"] == "tool", later)
                message = self._build_stand_in(list(answers))
            outline.append(message)
        return outline

    def join_user_messages(self, messages: Messages) -> Messages:
        """Make one message of each run of the user's, if the template needs that."""
        joined: Messages = []
        for message in messages:
            if joined and message["role"] == joined[-1]["role"] == "user" and self._needs_alternating_roles:
                message = _join(joined.pop(), message)
            joined.append(message)
        return joined

    def _build_stand_in(self, answers: Sequence[Message]) -> Message:
        """Build a turn that makes the calls that these messages answer."""
        if not answers or not self._template.dialect.renders_calls:
            return TEXT_TURN
        calls = [replace(PROBE_CALL, name=each.get("name") or "tool", id=each.get("tool_call_id")) for each in answers]
        return self._probe.build_turn(calls if self._probe.writes_parallel_calls else calls[:1])

    @cached_property
    def _tool_reply(self) -> Message:
        call_id = self._probe.build_id(PROBE_CALL.name, 0)
        return {"role": "tool", "name": PROBE_CALL.name, "tool_call_id": call_id, "content": REPLY_MARK}

    @cached_property
    def _depends_on_history(self) -> bool:
        """Whether earlier turns change what follows a later one, as where a template numbers the tools' replies."""
        replies = [_USER_REPLY, self._tool_reply] if self.tool_role == "tool" else [_USER_REPLY]
        earlier = [message for reply in replies for message in (TEXT_TURN, reply)]
        if self.tool_role == "tool":  # Another call, with an id of its own.
            earlier[-1] = earlier[-1] | {"tool_call_id": self._probe.build_id(PROBE_CALL.name, 1)}
        try:
            return any(
                self._render_after_turn([QUESTION, *earlier, TEXT_TURN], [reply], self._probe.tools)
                != self._render_after_turn([QUESTION, TEXT_TURN], [reply], self._probe.tools)
                for reply in replies
            )
        except ValueError:
            return True

    @cached_property
    def _needs_alternating_roles(self) -> bool:
        """Whether the template refuses two user messages in a row, as when several tools reply as the user."""
        try:
            self._probe.render([QUESTION, TEXT_TURN, _USER_REPLY, _USER_REPLY], self._probe.tools)
        except ValueError:
            return True
        return False

    @cached_property
    def _has_stop_for_each_role(self) -> bool:
        """Whether a turn that a tool answers ends with another token than one that the user answers."""
        replies = [_USER_REPLY, self._tool_reply] if self.tool_role == "tool" else []
        gaps = (self._render_gap([QUESTION, TEXT_TURN], [reply], self._probe.tools) for reply in replies)
        return len({stop and stop[0] for stop in map(self._probe.find_stop, gaps)}) > 1

    @cached_property
    def _message_closer(self) -> str | None:
        """The control token that ends a user's message, if there is one."""
        after_question = self._probe.generation_prompt
        return next((token for token in self._control_tokens.values() if after_question.startswith(token)), None)

    @cached_property
    def _control_tokens(self) -> dict[int, str]:
        return {token_id: text for text, token_id in self._template.stop_tokens.control_ids.items()}


@lru_cache(maxsize=64)
def get_reply_encoder(template: ChatTemplate) -> ReplyEncoder:
    """Return a template's encoder, which is shared so that the template is probed once."""
    return ReplyEncoder(template)


def _join(first: Message, second: Message) -> Message:
    joined = first | {"content": f"{first['content']}\n\n{second['content']}"}
    images = [*first.get("images", ()), *second.get("images", ())]
    return joined | {"images": images} if images else joined
