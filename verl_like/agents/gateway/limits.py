"""An episode's limits on turns and tokens, as its agent meets them."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from verl_like.agents.tree import ContextTooLong
from verl_like.chat.wire.types import ChatRequest
from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, TURN_LIMIT_EXCEEDED, RequestError
from verl_like.rpc import clock

# Some agents retry any error, at once or with a backoff of minutes.
_MAX_RETRIES = 16  # With no shorter request among them.
_MAX_SECONDS_OF_RETRIES = 10  # After the last turn. An agent that is scoring its episode sends no request.
# What OpenAI's client and the Agents SDK raise for a reply that a length limit has cut.
_COMPLAINS_OF_CUT = re.compile(r"response\.incomplete|LengthFinishReasonError|finish_reason\W+length")


class EpisodeLimits:
    """Refuses the requests that pass a limit, and calls `give_up` if the agent only goes on repeating them."""

    def __init__(self, max_turns: int | None, give_up: Callable[[], None]) -> None:
        self.refusal: str | None = None  # The latest, unless a request that came after it has been served.
        self.was_cut = False  # A length limit ended the latest reply.
        self._max_turns, self._give_up = max_turns, give_up
        self._num_turns = 0  # With those in flight.
        self._num_refusals = self._num_retries = 0
        self._refused_size, self._first_refused_at = math.inf, 0.0

    @contextmanager
    def admit(self, request: ChatRequest) -> Iterator[None]:
        """Reserve a request's turns for the block that samples them. Raises RequestError if it passes a limit."""
        if self._max_turns and self._num_turns + request.n > self._max_turns:
            message = f"The episode has reached rollout.multi_turn.max_assistant_turns={self._max_turns}."
            raise self._refuse(request, message, TURN_LIMIT_EXCEEDED)
        num_refusals_before = self._num_refusals
        self._num_turns += request.n
        try:
            yield
        except BaseException as error:
            self._num_turns -= request.n
            if isinstance(error, ContextTooLong):
                raise self._refuse(request, str(error), CONTEXT_LENGTH_EXCEEDED) from None
            raise
        if self._num_refusals == num_refusals_before:
            self.refusal, self._refused_size = None, math.inf

    def explain(self, error: str) -> bool:
        """Tell whether a limit explains an agent's error, which is then no fault of its own."""
        return bool(self.refusal or (self.was_cut and _COMPLAINS_OF_CUT.search(error)))

    def _refuse(self, request: ChatRequest, message: str, code: str) -> RequestError:
        size = sum(len(each["content"]) + 1 for each in request.messages)
        if size < self._refused_size:  # The agent may be compacting its history, a message at a time.
            self._num_retries, self._first_refused_at = 0, clock.now()
        else:
            self._num_retries += 1
        self.refusal, self._refused_size = message, size
        self._num_refusals += 1
        is_futile = code == TURN_LIMIT_EXCEEDED and clock.now() - self._first_refused_at > _MAX_SECONDS_OF_RETRIES
        if is_futile or self._num_retries >= _MAX_RETRIES:
            self._give_up()
        return RequestError(message, code=code)
