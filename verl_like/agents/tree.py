"""The tree of an episode whose agent sends its whole history with each request, as programs and graphs do."""

import json
from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verl_like.agents.conversation import Branch, Conversation
from verl_like.agents.replies import prepare_message
from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.replies import get_reply_encoder
from verl_like.chat.template import MAX_CHARACTERS_PER_TOKEN, ChatTemplate
from verl_like.chat.tool_calls.probe import QUESTION, TURN_MARK
from verl_like.chat.turns import render_turn
from verl_like.chat.wire.choices import render_chat_prompt
from verl_like.rollout.requests import Generation

_SYSTEM_ROLES = ("system", "developer")


class ContextTooLong(Exception):
    """A request leaves the policy no room for a turn. The message names the limit."""


class UnreadableMessages(ValueError):
    """The chat template cannot render a request, or the model cannot read it."""


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    """What an agent asks for: the turn that follows `messages`, which begins with `prefill`."""

    messages: Messages
    template: ChatTemplate
    tools: ToolSchemas = ()
    prefill: str = ""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(kw_only=True, eq=False)
class Turn:
    """One of the policy's turns. Positions count from the start of its branch's prompt."""

    branch: Branch
    generation: Generation
    start: int  # Of the assistant's message, so before any prefill.
    end: int
    messages: Messages  # Of the branch, through this turn.
    prefill: str
    is_closed: bool  # A stop token ended it, and not a stop string or a limit.
    told: Message | None = None  # The message that the agent got for it.

    @property
    def context_length(self) -> int:
        """The number of tokens from which the turn was sampled."""
        return self.end - len(self.generation.token_ids)

    def has_key(self, key: Hashable) -> bool:
        """Tell whether the message with this key is the turn's: its prefill, and what the agent was told."""
        return self.told is not None and _identify(self.told | {"content": self.prefill + self.told["content"]}) == key


@dataclass
class _Node:
    """A history in the trie of all that the agent has sent, and the turns that were sampled after it."""

    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)

    def get_child(self, key: Hashable) -> "_Node":
        return self.children.get(key) or self.children.setdefault(key, _Node())


@dataclass(frozen=True, kw_only=True)
class _Context:
    """A request in tokens: the first `num_kept` of an earlier turn's branch, if there is one, and then new ones."""

    previous: Turn | None = None
    num_kept: int = 0
    new_ids: list[int]
    messages: Messages
    num_prefill_tokens: int = 0  # At the end of all these.


class EpisodeTree:
    """Maps an agent's requests onto the branches of a conversation.

    The policy reads what the agent sent. Whatever part of that it has read or sampled before keeps its token ids, and
    only the rest is tokenized. A request that goes on from the end of a branch extends it. Any other starts a branch in
    which all earlier tokens are masked. So each sampled token is trained once, in the context that produced it.

    With `escapes_user_replies`, a user's message after an assistant's is escaped as a tool's is: many agents put their
    tools' output there.
    """

    def __init__(self, conversation: Conversation, *, escapes_user_replies: bool = False) -> None:
        self._conversation = conversation
        self._escapes_user_replies = escapes_user_replies
        self._root = _Node()
        self._turns: list[Turn] = []
        self._busy: set[Branch] = set()

    async def sample(self, request: TurnRequest) -> Turn:
        """Sample the turn after a request. The caller then sets its `told`.

        Raises ContextTooLong or UnreadableMessages.
        """
        path = self._trace(request)
        context = self._build_context(request, path)
        branch, observation_ids = self._claim_branch(context)
        start = branch.length + len(observation_ids) - context.num_prefill_tokens
        self._busy.add(branch)
        try:
            generation = await self._conversation.sample_turn(
                branch,
                observation_ids,
                context.messages,
                given_ids=[*branch.token_ids, *observation_ids][start:] if request.prefill else (),
                max_tokens=request.max_tokens,
                stop=request.stop,
            )
        finally:
            self._busy.remove(branch)
        if generation is None:
            raise ContextTooLong(self._describe_limit(len(branch.prompt_ids), branch.length + len(observation_ids)))
        turn = Turn(
            branch=branch,
            generation=generation,
            start=start,
            end=branch.length,
            messages=branch.messages,
            prefill=request.prefill,
            is_closed=not self._conversation.params.stop_ids.isdisjoint(generation.token_ids[-1:]),
        )
        path[-1].turns.append(turn)
        self._turns.append(turn)
        return turn

    def count_tokens(self, request: TurnRequest) -> int:
        """Count the tokens from which the turn after a request would be sampled."""
        context = self._build_context(request, self._trace(request))
        return context.num_kept + len(context.new_ids)

    def _trace(self, request: TurnRequest) -> list[_Node]:
        """Return the node before each of the request's messages, and the one after the last."""
        settings = json.dumps([list(request.tools), dict(request.template.options)], default=str)
        path = [self._root.get_child(settings)]
        for message in request.messages:
            path.append(path[-1].get_child(_identify(message)))
        return path

    def _build_context(self, request: TurnRequest, path: Sequence[_Node]) -> _Context:
        try:
            return self._encode_request(request, path)
        except ValueError as error:
            raise UnreadableMessages(error) from None

    def _encode_request(self, request: TurnRequest, path: Sequence[_Node]) -> _Context:
        """Go on from the latest turn that the request still has, or else render all of it."""
        messages = request.messages
        if request.prefill and (context := self._continue_prefill(request, path[-1].turns)):
            return context
        encoder = get_reply_encoder(request.template)
        for index in reversed(range(len(messages))):
            if messages[index]["role"] in _SYSTEM_ROLES and not encoder.renders_later(messages[index]["role"]):
                break  # The template moves it to the start, or drops it, which only rendering the whole can tell.
            if messages[index]["role"] != "assistant" or not path[index].turns:
                continue
            try:
                context = self._continue_after(request, index, path[index].turns)
            except ValueError:  # The template may still render the history as a whole.
                break
            if context:
                return self._add_prefill(context, request)
        roles = [message["role"] for message in messages]
        num_prompt_messages = roles.index("assistant") if "assistant" in roles else len(roles)
        prepared = encoder.join_user_messages(self._prepare_all(messages, num_prompt_messages=num_prompt_messages))
        rendered = render_chat_prompt(request.template, prepared, request.tools)
        [token_ids] = request.template.encode_prompts([rendered])
        return self._add_prefill(_Context(new_ids=token_ids, messages=prepared), request)

    def _continue_after(self, request: TurnRequest, index: int, turns: Sequence[Turn]) -> _Context | None:
        """Build the context on the turn that the message at `index` repeats, whole or in part, if there is one."""
        message, later = request.messages[index], request.messages[index + 1 :]
        encoder, key = get_reply_encoder(request.template), _identify(message)
        if repeated := [turn for turn in turns if turn.is_closed and turn.has_key(key)]:
            # A retry may have given the same text again, with other reasoning or other ids.
            turn = max(
                reversed(repeated), key=lambda each: (_agrees(each.told or {}, message), self._is_free_tip(each))
            )
            replies = self._prepare_all(later)
            new_ids = encoder.encode(turn.messages, replies, turn.generation.token_ids[-1], request.tools)
            return _Context(previous=turn, num_kept=turn.end, new_ids=new_ids, messages=[*turn.messages, *replies])

        if message.get("tool_calls") or (later and later[0]["role"] == "tool"):
            return None
        if not (match := self._match_text(message["content"], turns)):
            return None
        turn, num_kept, rest = match
        history = [*turn.messages[:-1], {"role": "assistant", "content": message["content"]}]
        replies = self._prepare_all(later, rest)
        new_ids = encoder.encode_after_open_turn(history, rest, replies, request.tools)
        return _Context(previous=turn, num_kept=num_kept, new_ids=new_ids, messages=[*history, *replies])

    def _continue_prefill(self, request: TurnRequest, turns: Sequence[Turn]) -> _Context | None:
        """Build the context on the turn whose text the prefill is, as when an agent asks for more after a limit."""
        if not (match := self._match_text(request.prefill, turns)):
            return None
        turn, num_kept, rest = match
        self._check_size([], rest)
        new_ids = get_reply_encoder(request.template).encode_continuation(rest)
        return _Context(
            previous=turn,
            num_kept=num_kept,
            new_ids=new_ids,
            messages=turn.messages[:-1],
            num_prefill_tokens=num_kept + len(new_ids) - turn.start,
        )

    def _add_prefill(self, context: _Context, request: TurnRequest) -> _Context:
        if not request.prefill:
            return context
        self._check_size([], request.prefill)
        prefill_ids = get_reply_encoder(request.template).encode_continuation(_render_prefill(request))
        return replace(context, new_ids=context.new_ids + prefill_ids, num_prefill_tokens=len(prefill_ids))

    def _match_text(self, text: str, turns: Sequence[Turn]) -> tuple[Turn, int, str] | None:
        """Find the turn that an agent has cut short or added to, to make `text`.

        Returns it with the position up to which its tokens spell the start of the text, and the rest of the text.
        """
        matches = []
        for turn in reversed(turns):
            token_ids = turn.branch.token_ids[turn.start : turn.end - turn.is_closed]
            if shared := _split_at_shared_tokens(self._conversation.template, token_ids, text):
                matches.append((turn, turn.start + shared[0], shared[1]))
        return min(matches, key=lambda match: (len(match[2]), not self._is_free_tip(match[0])), default=None)

    def _prepare_all(self, messages: Messages, other_text: str = "", num_prompt_messages: int = 0) -> Messages:
        self._check_size(messages, other_text)
        return [
            prepare_message(
                self._conversation,
                self._write_calls_as_text(message),
                escapes_user=self._escapes_user_replies and index >= num_prompt_messages,
            )
            for index, message in enumerate(messages)
        ]

    def _write_calls_as_text(self, message: Message) -> Message:
        """Keep a message's calls under a template that writes none: as they were sampled, or in Hermes' format."""
        if not message.get("tool_calls") or self._conversation.template.dialect.renders_calls:
            return message
        key = _identify(message)
        if turn := next((turn for turn in self._turns if turn.has_key(key)), None):
            return turn.messages[-1]
        calls = ({name: call["function"].get(name) for name in ("name", "arguments")} for call in message["tool_calls"])
        blocks = "".join(f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls)
        return {"role": "assistant", "content": message["content"] + blocks}

    def _check_size(self, messages: Messages, other_text: str) -> None:
        size = len(other_text) + sum(len(message["content"]) for message in messages)
        if size > MAX_CHARACTERS_PER_TOKEN * (longest := self._conversation.longest_sequence):
            raise ContextTooLong(f"{size} characters cannot fit in {longest} tokens. Raise data.max_prompt_length.")

    def _is_free_tip(self, turn: Turn) -> bool:
        return turn.branch.length == turn.end and turn.branch not in self._busy

    def _claim_branch(self, context: _Context) -> tuple[Branch, list[int]]:
        """Return the branch on which to sample, and the tokens that it still lacks."""
        if not (previous := context.previous):
            size = len(context.new_ids) - context.num_prefill_tokens
            return self._conversation.fork(context.new_ids[:size], context.messages), context.new_ids[size:]
        if context.num_kept == previous.end and self._is_free_tip(previous):
            return previous.branch, context.new_ids
        kept_ids = previous.branch.token_ids[: context.num_kept]
        return self._conversation.fork(kept_ids, context.messages), context.new_ids

    def _describe_limit(self, prompt_length: int, length: int) -> str:
        longest, max_response = self._conversation.longest_sequence, self._conversation.params.max_tokens
        if prompt_length + max_response > longest:
            limit, remedy = longest, "data.max_prompt_length, and rollout.max_model_len if it is set"
        else:
            limit, remedy = prompt_length + max_response, "data.max_response_length"
        return f"{length + 1} tokens > {limit} maximum, with one for the reply. Raise {remedy}."


def _identify(message: Message) -> Hashable:
    """Return what tells a message from another. Clients drop reasoning, replace ids, and trim the policy's text."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name"), *map(str, message.get("images", ()))
    calls = [(call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls", ())]
    return "assistant", message["content"].strip(), json.dumps(calls, sort_keys=True, default=str) if calls else None


def _agrees(told: Mapping[str, Any], echoed: Mapping[str, Any]) -> bool:
    """Whether two messages with the same text and calls also have the same reasoning and ids."""
    told_ids, echoed_ids = ([call.get("id") for call in each.get("tool_calls", ())] for each in (told, echoed))
    return told_ids == echoed_ids and echoed.get("reasoning_content") in (None, told.get("reasoning_content"))


def _render_prefill(request: TurnRequest) -> str:
    """Write a prefill as the model would after the generation prompt: in Harmony's final channel, say."""
    message = {"role": "assistant", "content": request.prefill + TURN_MARK}
    try:
        return render_turn(request.template, [QUESTION], message, request.tools).text.partition(TURN_MARK)[0]
    except ValueError:  # No whole turn could begin like this, or the model has no template.
        return request.prefill


def _split_at_shared_tokens(template: ChatTemplate, token_ids: list[int], text: str) -> tuple[int, str] | None:
    """Count the sampled tokens that spell the start of `text`, and return that number with the rest of the text.

    Returns None unless one of the two begins with the other, apart from whitespace at their ends.
    """
    sampled, text = template.decode(token_ids).strip(), text.lstrip()
    if not (sampled and text and (text.startswith(sampled) or sampled.startswith(text.rstrip()))):
        return None

    def spell(count: int) -> str:
        return template.decode(token_ids[:count]).lstrip()

    count = bisect_right(range(len(token_ids) + 1), len(text), key=lambda count: len(spell(count))) - 1
    while not text.startswith(spelled := spell(count)):  # It ends in other whitespace, or inside a character.
        count -= 1
    return count, text[len(spelled) :]
