"""The trajectory recorder: it generates an episode's turns, and keeps the token ids that were really sampled."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from operator import itemgetter
from typing import Any

from verl_like.agents.timing import TimeBudget
from verl_like.agents.trajectory import Trajectory
from verl_like.chat.images import ImageStore
from verl_like.chat.messages import Messages, ToolSchemas
from verl_like.chat.replies import get_reply_encoder
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import get_turn_parser
from verl_like.config.sections.agents import MultiTurnConfig
from verl_like.data.rows import Row
from verl_like.rewards.score import Score
from verl_like.rollout.requests import Generate, Generation, SamplingParams


@dataclass(eq=False)
class Branch:
    """One sequence to train on: a prompt, the trajectory that follows it, and both as messages."""

    prompt_ids: tuple[int, ...]
    messages: Messages
    trajectory: Trajectory = field(default_factory=Trajectory)

    @property
    def token_ids(self) -> list[int]:
        """The whole sequence, with its prompt."""
        return [*self.prompt_ids, *self.trajectory.token_ids]

    @property
    def length(self) -> int:
        """The number of tokens in the whole sequence."""
        return len(self.prompt_ids) + len(self.trajectory.token_ids)


@dataclass(frozen=True)
class EpisodeContext:
    """What all the episodes of a run share."""

    template: ChatTemplate
    limits: MultiTurnConfig
    store: ImageStore
    longest_sequence: int  # The most tokens that a branch may have, with its prompt.


class Conversation:
    """Generates the turns of one episode, and records its trajectories, rewards, metrics and time.

    An episode has one branch, unless its agent rewrites the history or starts a second one, as a program may.
    `params.max_tokens` bounds each branch's trajectory, including the replies of tools and the environment.
    The first turn continues from the token ids of `prefix`, which read as the policy's own but are not trained on.
    """

    def __init__(
        self,
        episode_context: EpisodeContext,
        row: Row,
        prompt_ids: tuple[int, ...],
        generate: Generate,
        params: SamplingParams,
        prefix: Sequence[int] = (),
    ) -> None:
        self.row = row
        self.template = episode_context.template.with_options(row.template_options)
        self.parser = get_turn_parser(self.template, episode_context.limits.format)
        self.reply_encoder = get_reply_encoder(self.template)
        self.limits = episode_context.limits
        self.seed = params.seed
        self.params = params
        self.longest_sequence = episode_context.longest_sequence
        self.counts = Counter[str]()  # Summed over a step's episodes. A restart keeps them.
        self._episode_context = episode_context
        self._prompt_ids = prompt_ids
        self._generate = generate
        self._prefix = list(prefix)
        self._decode_cache: tuple[list[int], str] = [], ""
        self.restart()

    def restart(self) -> None:
        """Forget every turn, to run the episode again. The same replies then lead to the same samples."""
        self.branches = [Branch(self._prompt_ids, self.row.messages)]
        self.last_branch = self.branches[0]  # The branch of the latest turn, which holds the final response.
        self.last_branch.trajectory.append_observation(self._prefix, version=0)
        self.last_branch.trajectory.given.update(range(len(self._prefix)))
        self.turns = 0  # The assistant's, over all branches.
        self.rewards: dict[str, float] = {}  # By component: "tools", "environment" or "turns".
        self.reward_failures: dict[str, str] = {}  # By component, why its reward is incomplete.
        self.metrics: dict[str, Any] = {}  # Averaged over a step's episodes.
        self.score: Score | None = None  # A program's own. It is absent if the program leaves scoring to the run.
        self.is_cut_short = False  # A limit on turns or tokens has stopped a program before it could give a score.
        self.failure: str | None = None  # Why the episode cannot be scored.
        self.time_budget = TimeBudget(self.limits.episode_timeout)
        self._request_numbers = count()  # Each request's seed derives from its number.

    @property
    def is_over(self) -> bool:
        """Whether the policy has used up its turns or its time."""
        max_turns = self.limits.max_assistant_turns
        return bool(max_turns and self.turns >= max_turns) or self.time_budget.is_spent

    def add_reward(self, component: str, amount: float) -> None:
        """Add to the episode's reward from the tools, the environment, or a program's turns."""
        self.rewards[component] = self.rewards.get(component, 0.0) + amount

    def fail_reward(self, component: str, reason: str) -> None:
        """Record why one component's reward is incomplete."""
        self.reward_failures[component] = reason

    def fail(self, reason: str) -> None:
        """Record why the episode cannot be scored."""
        self.failure = reason

    def add_counts(self, counts: Mapping[str, float]) -> None:
        """Add to metrics that are summed over a step."""
        self.counts.update(counts)

    def record_metrics(self, prefix: str, metrics: Mapping[str, Any]) -> None:
        """Set metrics that are averaged over a step, each under `prefix/name`."""
        self.metrics |= {f"{prefix}/{name}": value for name, value in metrics.items()}

    def count_timeout(self) -> None:
        """Report, at the end of a multi-turn episode, whether it ran out of time."""
        self.add_counts({"episodes/timeouts": int(self.time_budget.is_spent)})

    def count_outcome(self, prefix: str) -> None:
        """Report, at the end of an environment's or a program's episode, whether it failed and how long it was."""
        self.add_counts({f"{prefix}/episodes": 1, f"{prefix}/failures": int(bool(self.failure))})
        if not self.failure:
            self.record_metrics(prefix, {"turns": self.turns})

    async def generate_turn(
        self, branch: Branch, replies: Messages | None = None, tools: ToolSchemas = ()
    ) -> list[int] | None:
        """Append the replies and the policy's next turn to a branch. Returns the turn's ids, without its stop token.

        `tools` are those in the branch's prompt. If the replies cannot be rendered or leave no room, this appends
        nothing and returns None. So a trajectory always ends with a sampled token, which is where its reward goes.
        """
        trajectory = branch.trajectory
        stop_id = (trajectory.token_ids or branch.prompt_ids)[-1]
        try:
            reply_ids = [] if replies is None else self.reply_encoder.encode(branch.messages, replies, stop_id, tools)
        except ValueError as error:
            self.fail(f"a reply cannot be shown to the model: {error}")
            return None
        given_ids = self._prefix if branch is self.branches[0] and not any(trajectory.mask) else []
        turn = await self.sample_turn(branch, reply_ids, [*branch.messages, *(replies or ())], given_ids=given_ids)
        return None if turn is None else given_ids + self.strip_stop_token(turn.token_ids)

    async def sample_turn(
        self,
        branch: Branch,
        observation_ids: Sequence[int],
        messages: Messages,
        *,
        given_ids: Sequence[int] = (),
        max_tokens: int | None = None,
        stop: tuple[str, ...] = (),
    ) -> Generation | None:
        """Append an observation and the policy's next turn to a branch, or nothing if no room is left for the turn.

        `messages` are all that come before the turn. `given_ids` are those of the context that begin it.
        """
        trajectory = branch.trajectory
        max_length = min(self.params.max_tokens, self.longest_sequence - len(branch.prompt_ids))
        if (room := max_length - len(trajectory.token_ids) - len(observation_ids)) <= 0:
            trajectory.mark_truncated()
            return None

        self._episode_context.store.add(image for message in messages for image in message.get("images", ()))
        input_ids = branch.prompt_ids  # At first the group's own tuple, which is pickled once for all its samples.
        if trajectory.token_ids or observation_ids:
            input_ids = (*input_ids, *trajectory.token_ids, *observation_ids)
        self.turns += 1
        max_tokens = min(room, max_tokens or room)
        params = self.params.with_derived_seed(next(self._request_numbers), max_tokens=max_tokens, stop=stop)
        if params.routed_experts_start is not None:
            params = replace(params, routed_experts_start=trajectory.num_routed_tokens)
        try:
            with self.time_budget.pause():
                turn = await self._generate(input_ids, params)
        except asyncio.CancelledError:  # A program has given up on this request, and may send another.
            self.turns -= 1
            raise
        if turn.drafted:
            self.add_counts({"speculation/drafted": turn.drafted, "speculation/accepted": turn.accepted})

        trajectory.append_observation(observation_ids, turn.version)
        trajectory.given.update(range(len(trajectory.token_ids) - len(given_ids), len(trajectory.token_ids)))
        trajectory.append_generation(turn)
        content = self._decode([*given_ids, *self.strip_stop_token(turn.token_ids)])
        branch.messages = [*messages, {"role": "assistant", "content": content}]
        self.last_branch = branch
        return turn

    def strip_stop_token(self, token_ids: list[int]) -> list[int]:
        """Return a turn without its stop token. One that a limit or a stop string ended has none."""
        return token_ids[:-1] if token_ids and token_ids[-1] in self.params.stop_ids else token_ids

    def fork(self, token_ids: Sequence[int], messages: Messages) -> Branch:
        """Start a branch that continues from these tokens, and trains on none of them.

        If they begin with another branch's prompt, the two share that prompt, and the rest becomes an observation.
        """
        prompts = (branch.prompt_ids for branch in self.branches if branch.trajectory.token_ids)
        prompt_ids = next((ids for ids in prompts if tuple(token_ids[: len(ids)]) == ids), tuple(token_ids))
        branch = Branch(prompt_ids, messages)
        branch.trajectory.append_observation(token_ids[len(prompt_ids) :], version=0)
        self.branches.append(branch)
        return branch

    @property
    def trainable_branches(self) -> list[Branch]:
        """The branches to train on: the last one first, and then every other that has a sampled token."""
        others = (branch for branch in self.branches if branch is not self.last_branch and any(branch.trajectory.mask))
        return [self.last_branch, *others]

    @property
    def text(self) -> str:
        """The last branch's whole response as text, with the replies in it."""
        return self.decode_trajectory(self.last_branch)

    @property
    def policy_turns(self) -> list[list[int]]:
        """The token ids of each of the policy's turns in the last branch, with its stop token and any prefix."""
        trajectory = self.last_branch.trajectory
        is_own = [bool(is_sampled) or index in trajectory.given for index, is_sampled in enumerate(trajectory.mask)]
        runs = groupby(zip(trajectory.token_ids, is_own, strict=True), itemgetter(1))
        return [[token for token, _ in run] for is_turn, run in runs if is_turn]

    @property
    def policy_text(self) -> str:
        """Only the policy's turns of the last branch, joined by newlines, so that no reply can change its score."""
        turns = ([token for token in turn if token not in self.params.stop_ids] for turn in self.policy_turns)
        return "\n".join(map(self._decode, turns))

    def decode_trajectory(self, branch: Branch) -> str:
        """Decode a branch's trajectory, leaving out sampled stop tokens even if the tokenizer has them as text."""
        tokens, stop_ids = zip(branch.trajectory.token_ids, branch.trajectory.mask, strict=True), self.params.stop_ids
        return self._decode([token for token, is_sampled in tokens if not (is_sampled and token in stop_ids)])

    def _decode(self, token_ids: list[int]) -> str:
        """Decode, caching the last result: a single turn is needed as a message, for scoring and for logging."""
        if token_ids != self._decode_cache[0]:
            self._decode_cache = token_ids, self.template.decode(token_ids)
        return self._decode_cache[1]
