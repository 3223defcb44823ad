"""One episode's side of the gateway: it answers the agent's requests from the policy, and records them."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

from verl_like.agents.conversation import Conversation
from verl_like.agents.gateway.limits import EpisodeLimits
from verl_like.agents.tree import ContextTooLong, EpisodeTree, Turn, TurnRequest, UnreadableMessages
from verl_like.chat.tool_calls import get_turn_parser
from verl_like.chat.wire.choices import build_choice, configure_template
from verl_like.chat.wire.fields import build_refusal
from verl_like.chat.wire.response_store import ResponseStore
from verl_like.chat.wire.types import ChatReply, ChatRequest, Choice
from verl_like.errors import RequestError

ENDED = "The episode has ended, or there is none at this address."

_MAX_CHOICES = 64
_NO_CONSTRAINTS = (
    "An episode's tokens are trained on as the policy's own, so none may be forced. Ask for the format in the prompt "
    "and reward it, or give the model a tool."
)
_LAYOUT_OPTIONS = ("continue_final_message", "add_generation_prompt")


class GatewayEpisode:
    """The chat backend behind one `base_url`. `notify` logs a message once a run."""

    name = "policy"

    def __init__(self, conversation: Conversation, api_key: str, notify: Callable[[str], None]) -> None:
        self.api_key = api_key
        self.responses = ResponseStore()
        self.replies: dict[str, list[Turn]] = {}  # The choices of each by its id, in the order of sending.
        self.error: Exception | None = None  # An engine's. It belongs to the run, whatever the agent makes of it.
        self.must_end = asyncio.Event()
        self.limits = EpisodeLimits(conversation.limits.max_assistant_turns, self.must_end.set)
        self._conversation = conversation
        self._notify = notify
        self._tree = EpisodeTree(conversation, escapes_user_replies=True)
        self._requests: set[asyncio.Task[Turn]] = set()
        self._call_numbers = count()
        self._has_ended = False

    async def complete(self, request: ChatRequest) -> ChatReply:
        """Sample and record the turns that a request asks for."""
        self._check(request)
        turn_request = self._build_turn_request(request)
        with self.limits.admit(request):
            turns = await self._sample(turn_request, request.n)
        self.limits.was_cut = any(turn.generation.finish_reason == "length" for turn in turns)
        reply_id = f"{self._conversation.seed:016x}-{len(self.replies)}"
        self.replies[reply_id] = turns
        return ChatReply(
            id=reply_id,
            model=request.model or self.name,
            choices=[self._build_choice(request, turn_request, turn) for turn in turns],
            prompt_tokens=turns[0].context_length,
        )

    def count_tokens(self, request: ChatRequest) -> int:
        """Count the tokens of a request's prompt."""
        try:
            return self._tree.count_tokens(self._build_turn_request(request))
        except (UnreadableMessages, ContextTooLong) as error:
            raise RequestError(f"Cannot read the messages: {error}") from None

    async def end(self) -> None:
        """Refuse any further request, and drop those in flight: the agent has not seen their tokens."""
        self._has_ended = True
        for request in self._requests:
            request.cancel()
        if self._requests:
            await asyncio.wait(set(self._requests))

    def _check(self, request: ChatRequest) -> None:
        """Refuse a request that cannot be served, and say once which of its options give way to the run's."""
        if self._has_ended:
            raise RequestError(ENDED, 410)
        if request.n > _MAX_CHOICES:
            raise RequestError(f"n may be at most {_MAX_CHOICES}.")
        if request.constraint:
            raise build_refusal("Constrained decoding, such as response_format,", _NO_CONSTRAINTS)
        options = ("temperature", "top_p", "top_k", "min_p", "seed")
        if any(getattr(request, name) not in (None, getattr(self._conversation.params, name)) for name in options):
            self._notify(
                "An agent sets its own temperature, top_p, top_k, min_p or seed. They give way to the run's, such as "
                "rollout.temperature, since the update must know how each token was sampled."
            )
        if request.requires_tool_call:
            self._notify("An agent's tool_choice requires a call. None is forced: the policy has to learn to make one.")

    def _build_turn_request(self, request: ChatRequest) -> TurnRequest:
        """Split off the prefill, which the tree appends to the generation prompt."""
        options = request.template_options
        has_prefill = options.get("continue_final_message") and request.messages[-1]["role"] == "assistant"
        others = {name: value for name, value in options.items() if name not in _LAYOUT_OPTIONS}
        template = configure_template(self._conversation.template, replace(request, template_options=others))
        if request.tools:
            get_turn_parser(template, self._conversation.limits.format).check()
        return TurnRequest(
            messages=request.messages[:-1] if has_prefill else request.messages,
            template=template.with_whole_turns(),
            tools=request.tools,
            prefill=request.messages[-1]["content"] if has_prefill else "",
            max_tokens=request.max_tokens,
            stop=request.stop,
        )

    async def _sample(self, request: TurnRequest, n: int) -> list[Turn]:
        """Sample `n` turns in tasks that `end` can cancel, and turn their errors into the agent's."""
        tasks = [asyncio.create_task(self._tree.sample(request)) for _ in range(n)]
        self._requests.update(tasks)
        try:
            return await asyncio.gather(*tasks)
        except asyncio.CancelledError:
            if self._has_ended:
                raise RequestError(ENDED, 410) from None
            raise
        except ContextTooLong:
            raise
        except UnreadableMessages as error:
            raise RequestError(f"Cannot read the messages: {error}") from None
        except Exception as error:
            self.error = error
            self.must_end.set()
            raise RequestError(ENDED, 410) from None
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(self._requests.discard)

    def _build_choice(self, request: ChatRequest, turn_request: TurnRequest, turn: Turn) -> Choice:
        conversation, generation = self._conversation, turn.generation
        choice = build_choice(
            turn_request.template,
            get_turn_parser(turn_request.template, conversation.limits.format),
            request,
            generation.token_ids,
            generation.log_probs,
            generation.finish_reason,
            conversation.params.stop_ids,
            partial(next, self._call_numbers),
        )
        if turn.prefill and (content := choice.message["content"]):
            whole = turn.messages[-1]["content"]
            # SentencePiece drops the space with which a text begins, and a continuation needs it.
            if turn.prefill + content not in whole and f"{turn.prefill} {content}" in whole:
                choice = replace(choice, message=choice.message | {"content": f" {content}"})
        turn.told = choice.message
        if request.tools:
            num_calls = len(choice.message.get("tool_calls", ())) + choice.num_bad_calls
            conversation.add_counts({"tools/calls": num_calls, "tools/bad_calls": choice.num_bad_calls})
        return choice
