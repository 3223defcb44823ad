"""One episode's turns, in the token ids that were really sampled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import itemgetter
from typing import Any

from verl_like.agents.episode import Episode
from verl_like.chat.images import ImageStore
from verl_like.chat.template import ChatTemplate, Messages
from verl_like.config.sections.episodes import MultiTurnConfig
from verl_like.data.rows import Row
from verl_like.rollout.requests import Generate, SamplingParams
from verl_like.rpc import clock


@dataclass(eq=False)
class Branch:
    """A sequence to train on."""

    prompt_ids: tuple[int, ...]
    messages: Messages
    episode: Episode = field(default_factory=Episode)


@dataclass(frozen=True)
class Setting:
    """What all the episodes of a run share."""

    template: ChatTemplate
    limits: MultiTurnConfig
    store: ImageStore
    longest_sequence: int


class Conversation:
    """`params.max_tokens` bounds all that follows a branch's prompt, replies included."""

    def __init__(
        self, setting: Setting, row: Row, prompt_ids: tuple[int, ...], generate: Generate, params: SamplingParams
    ) -> None:
        self.row, self.setting, self.template, self.limits = row, setting, setting.template, setting.limits
        self._prompt_ids, self._generate, self._params = prompt_ids, generate, params
        self.counts = Counter[str]()  # Added up over a step.
        self.seed = params.seed
        self._decoded: tuple[list[int], str] = [], ""
        self._waits = 0
        self.restart()

    def restart(self) -> None:
        """Forget every turn. The same replies then lead to the same samples."""
        self.branches = [Branch(self._prompt_ids, self.row.messages)]
        self.last = self.branches[0]  # The one that spoke last, which holds the answer.
        self.rewards: dict[str, float] = {}
        self.metrics: dict[str, Any] = {}  # Averaged over a step.
        self.failure: str | None = None
        self.reward_failures: dict[str, str] = {}  # By kind of reward, why it is incomplete.
        self.turns, self._numbers = 0, count()
        self._seconds_used, self._counted_at = 0.0, clock.now()

    @property
    def seconds_left(self) -> float:
        self._count_time()
        return self.limits.episode_timeout - self._seconds_used

    def _count_time(self) -> None:
        before, self._counted_at = self._counted_at, clock.now()
        self._seconds_used += 0 if self._waits else self._counted_at - before

    @property
    def is_over(self) -> bool:
        """Whether the model may take no further turn."""
        return self.turns >= (self.limits.max_assistant_turns or self.turns + 1) or self.seconds_left <= 0

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For a wait whose length depends on the other episodes: a queue, or an engine or process that they share."""
        self._count_time()
        self._waits += 1
        try:
            yield
        finally:
            self._count_time()
            self._waits -= 1

    def charge(self, seconds: float) -> None:
        """Its own part of a wait that was off the clock."""
        self._seconds_used += seconds

    def reward(self, kind: str, amount: float) -> None:
        self.rewards[kind] = self.rewards.get(kind, 0.0) + amount

    async def speak(self, branch: Branch, replies: Messages | None = None) -> list[int] | None:
        """Add the replies and the model's next turn. If they leave it no room, add nothing and return None.

        So a sequence always ends with a sampled token, which is where its reward goes.
        """
        episode = branch.episode
        try:
            between = [] if replies is None else self.template.bridge(replies, self._params.stop_ids)
        except ValueError as error:
            self.failure = f"a reply cannot be shown to the model: {error}"
            return None
        limit = min(self._params.max_tokens, self.setting.longest_sequence - len(branch.prompt_ids))
        if (room := limit - len(episode.token_ids) - len(between)) <= 0:
            episode.truncated = True
            return None
        messages = [*branch.messages, *(replies or ())]
        self.setting.store.add(picture for message in messages for picture in message.get("images", ()))
        later = [*episode.token_ids, *between]
        context = (*branch.prompt_ids, *later) if later else branch.prompt_ids
        self.turns += 1
        with self.off_the_clock():
            turn = await self._generate(context, self._params.seeded(next(self._numbers), max_tokens=room))
        if turn.drafted:
            self.counts.update({"speculation/drafted": turn.drafted, "speculation/accepted": turn.accepted})
        episode.observe(between, turn.version)
        episode.add(turn)
        said = turn.token_ids if episode.truncated else turn.token_ids[:-1]
        branch.messages, self.last = [*messages, {"role": "assistant", "content": self._decode(said)}], branch
        return said

    def fork(self, token_ids: Sequence[int], messages: Messages) -> Branch:
        """A branch that goes on from these tokens, none of which it trains on. It shares a prompt where it can."""
        prompts = (branch.prompt_ids for branch in self.branches if branch.episode.token_ids)
        prompt = next((ids for ids in prompts if tuple(token_ids[: len(ids)]) == ids), tuple(token_ids))
        self.branches.append(branch := Branch(prompt, messages))
        branch.episode.observe(token_ids[len(prompt) :], 0)
        return branch

    @property
    def spoken(self) -> list[Branch]:
        """The branches to train on, the last one first."""
        return [self.last, *(each for each in self.branches if each is not self.last and any(each.episode.mask))]

    @property
    def text(self) -> str:
        """The whole response, with the replies."""
        return self.text_of(self.last)

    @property
    def own_text(self) -> str:
        """The model's turns alone, a line apart, so that no reply can earn or cost it a score."""
        episode, stop_ids = self.last.episode, self._params.stop_ids
        runs = groupby(zip(episode.token_ids, episode.mask, strict=True), itemgetter(1))
        return "\n".join(self._decode([token for token, _ in run if token not in stop_ids]) for own, run in runs if own)

    def text_of(self, branch: Branch) -> str:
        """A stop id ends a turn without being part of it, whether or not the tokenizer calls it special."""
        tokens, stop_ids = zip(branch.episode.token_ids, branch.episode.mask, strict=True), self._params.stop_ids
        return self._decode([token for token, own in tokens if not (own and token in stop_ids)])

    def _decode(self, token_ids: list[int]) -> str:
        """A single turn is at once a message, what is scored and what is logged."""
        if token_ids != self._decoded[0]:
            self._decoded = token_ids, self.template.decode(token_ids)
        return self._decoded[1]
