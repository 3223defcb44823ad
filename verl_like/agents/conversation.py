"""The trajectory recorder: it generates an episode's turns, and keeps the token ids that were really sampled."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, filterfalse
from typing import Any

from verl_like.agents.timing import TimeBudget
from verl_like.agents.trajectory import Trajectory
from verl_like.chat.images import ImageStore
from verl_like.chat.messages import Messages, ToolSchemas
from verl_like.chat.replies import ReplyEncoder, get_reply_encoder
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import TurnParser, get_turn_parser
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
    # While the trajectory is a single turn, its text, which is needed as a message, for scoring and for logging.
    only_turn_text: str | None = None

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
        self.limits = episode_context.limits
        self.seed = params.seed
        self.params = params
        self.longest_sequence = episode_context.longest_sequence
        self.counts = Counter[str]()  # Summed over a step's episodes. A restart keeps them.
        self.prefill_tokens = 0  # Those that the built-in engine has prefilled for it.
        self._episode_context = episode_context
        self._prompt_ids = prompt_ids
        self._generate = generate
        self._prefix = list(prefix)
        self.restart()

    def restart(self) -> None:
        """Forget every turn, to run the episode again. The same replies then lead to the same samples."""
        self.branches = [Branch(self._prompt_ids, self.row.messages)]
        self.last_branch = self.branches[0]  # The branch of the latest turn, which holds the final response.
        if self._prefix:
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
    def parser(self) -> TurnParser:
        """What reads the reasoning and the tool calls in the policy's turns."""
        return get_turn_parser(self.template, self.limits.format)

    @property
    def reply_encoder(self) -> ReplyEncoder:
        """What renders the replies of tools and the environment."""
        return get_reply_encoder(self.template)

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

    def generate_first_turn(self) -> Awaitable[Generation | None]:
        """Append the policy's response to the row's prompt."""
        branch = self.branches[0]
        return self.sample_turn(branch, (), branch.messages, given_ids=self._prefix)

    async def generate_turn(
        self, branch: Branch, replies: Messages | None = None, tools: ToolSchemas = ()
    ) -> list[int] | None:
        """Append the replies and the policy's next turn to a branch. Returns the turn's ids, without its stop token.

        `tools` are those in the branch's prompt. If the replies cannot be rendered or leave no room, this appends
        nothing and returns None. So a trajectory always ends with a sampled token, which is where its reward goes.
        """
        trajectory = branch.trajectory
        try:
            reply_ids = [] if replies is None else self._encode_replies(branch, replies, tools)
        except ValueError as error:
            self.fail(f"a reply cannot be shown to the model: {error}")
            return None
        given_ids = self._prefix if branch is self.branches[0] and not trajectory.has_sampled_token else []
        turn = await self.sample_turn(branch, reply_ids, [*branch.messages, *(replies or ())], given_ids=given_ids)
        return None if turn is None else [*given_ids, *self.strip_stop_token(turn.token_ids)]

    def _encode_replies(self, branch: Branch, replies: Messages, tools: ToolSchemas) -> list[int]:
        """Return the tokens between two turns. They first close a turn that a stop string has ended."""
        last_id = (branch.trajectory.token_ids or branch.prompt_ids)[-1]
        if self.params.stop and branch.trajectory.token_ids and last_id not in self.params.stop_ids:
            return self.reply_encoder.encode_after_open_turn(branch.messages, "", replies, tools)
        return self.reply_encoder.encode(branch.messages, replies, last_id, tools)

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

        `messages` are all that come before the turn. `given_ids` are those of the context that begin it. The stop
        strings are the run's and `stop`.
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
        stop = self.params.stop + stop
        params = self.params.with_derived_seed(next(self._request_numbers), max_tokens=max_tokens, stop=stop)
        if params.routed_experts_start is not None:
            params = replace(params, routed_experts_start=trajectory.num_routed_tokens)
        try:
            with self.time_budget.pause():
                turn = await self._generate(input_ids, params)
        except asyncio.CancelledError:  # A program has given up on this request, and may send another.
            self.turns -= 1
            raise
        self.prefill_tokens += turn.prefilled
        if turn.drafted:
            self.add_counts({"speculation/drafted": turn.drafted, "speculation/accepted": turn.accepted})

        trajectory.append_observation(observation_ids, turn.version)
        if given_ids:
            trajectory.given.update(range(len(trajectory.token_ids) - len(given_ids), len(trajectory.token_ids)))
        trajectory.append_generation(turn)
        own_ids = self.strip_stop_token(turn.token_ids)
        content = self.template.decode([*given_ids, *own_ids] if given_ids else own_ids)
        branch.only_turn_text = content if len(trajectory.token_ids) == len(turn.token_ids) else None
        branch.messages = [*messages, {"role": "assistant", "content": content}]
        self.last_branch = branch
        return turn

    def strip_stop_token(self, token_ids: Sequence[int]) -> Sequence[int]:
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
        if len(self.branches) == 1:
            return [self.last_branch]
        others = (
            branch for branch in self.branches if branch is not self.last_branch and branch.trajectory.has_sampled_token
        )
        return [self.last_branch, *others]

    @property
    def text(self) -> str:
        """The last branch's whole response as text, with the replies in it."""
        return self.decode_trajectory(self.last_branch)

    @property
    def policy_turns(self) -> list[list[int]]:
        """The token ids of each of the policy's turns in the last branch, with its stop token and any prefix."""
        trajectory = self.last_branch.trajectory
        is_own = trajectory.mask.copy()
        for index in trajectory.given:
            is_own[index] = 1
        return [trajectory.token_ids[run.start() : run.end()].tolist() for run in re.finditer(b"\1+", is_own)]

    @property
    def policy_text(self) -> str:
        """Only the policy's turns of the last branch, joined by newlines, so that no reply can change its score."""
        if (text := self.last_branch.only_turn_text) is not None:
            return text
        return "\n".join(self.template.decode(self._drop_stop_tokens(turn)) for turn in self.policy_turns)

    def decode_trajectory(self, branch: Branch) -> str:
        """Decode a branch's trajectory, leaving out sampled stop tokens even if the tokenizer has them as text."""
        if branch.only_turn_text is not None:
            return branch.only_turn_text
        shown: list[int] = []
        for run in re.finditer(b"\0+|\1+", branch.trajectory.mask):
            token_ids = branch.trajectory.token_ids[run.start() : run.end()]
            shown += self._drop_stop_tokens(token_ids) if branch.trajectory.mask[run.start()] else token_ids
        return self.template.decode(shown)

    def _drop_stop_tokens(self, token_ids: Sequence[int]) -> list[int]:
        return list(filterfalse(self.params.stop_ids.__contains__, token_ids))
