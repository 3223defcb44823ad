"""RewardManager: from episodes to scores, by the reward function, the LLM judge and the reward model."""

import asyncio
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.batch import Batch
from verl_like.chat.messages import Messages, join_content
from verl_like.chat.stop_tokens import any_of
from verl_like.chat.template import ChatTemplate, encode_plain_text, reads_plain_text
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.data.rows import Row
from verl_like.errors import DataError
from verl_like.rewards.answers.reasoning import to_think_tags
from verl_like.rewards.function import Score
from verl_like.rewards.judge import Judge
from verl_like.rewards.mix import RewardMix
from verl_like.rewards.pool import RewardPool
from verl_like.roles import Model
from verl_like.tracking.recoveries import Recoveries

_MAX_AUTO_PROCESSES = 8
_THINK_TAG = re.compile("(</?think>)")

PartialScores = dict[str, Score | None]
"""An episode's score from each source of reward. The reward model's is None until it has run on the batch."""


class RewardModel:
    """A sequence classifier that scores conversations. It reads them as text, with its own template and tokenizer."""

    def __init__(self, model: Model, max_length: int | None) -> None:
        self._model, source = model, model.spec.source
        self._tokenizer, config = source.tokenizer(), source.config().get_text_config()
        self._template = ChatTemplate(self._tokenizer, {"add_generation_prompt": False})
        limits = (max_length, self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
        self._limit = min(limit for limit in limits if limit)
        self._num_truncated = 0

    def score(self, conversations: Sequence[Conversation]) -> list[Score]:
        """Score the conversations in one pass."""
        encoded = list(map(self._encode, conversations))
        batch = Batch.from_token_ids([each["input_ids"] for each in encoded], [[0]] * len(encoded))
        batch["token_types"] = [each.get("token_type_ids") for each in encoded]
        return [Score.from_value(value) for value in self._model.values(batch).tolist()]

    def take_num_truncated(self) -> int:
        """How many conversations were cut to the model's length since the last call."""
        count, self._num_truncated = self._num_truncated, 0
        return count

    def _encode(self, conversation: Conversation) -> dict[str, Any]:
        tokenizer, escape = self._tokenizer, self._escape_control_tokens
        response = _make_readable(conversation.policy_text, conversation.template)
        if reads_plain_text(tokenizer):
            text = escape(join_content(conversation.row.prompt) + response)
            [ids] = encode_plain_text(tokenizer, [text])["input_ids"]
            return self._truncate_left(ids if tokenizer.eos_token_id is None else [*ids, tokenizer.eos_token_id])
        if not tokenizer.chat_template:
            pair = "\n\n".join(escape(each["content"]) for each in conversation.row.messages), escape(response)
            encoded = dict(tokenizer(*pair, verbose=False))
            if len(encoded["input_ids"]) > self._limit:
                self._num_truncated += 1
                encoded = dict(tokenizer(*pair, truncation=True, max_length=self._limit))
            return encoded
        roles = {} if self._template.has_tool_role else {"tool": "user"}
        messages = [
            {"role": roles.get(each["role"], each["role"]), "content": escape(each["content"])}
            for each in _make_transcript(conversation)
        ]
        try:
            [ids] = self._template.encode_prompts([self._template.render(messages)])
        except ValueError as error:
            raise DataError(f"{conversation.row.location}: for the reward model, {error}") from None
        return self._truncate_left(ids)

    def _escape_control_tokens(self, text: str) -> str:
        """Break up control tokens. Think tags stay whole: they end no turn, and the chat template reads them."""
        parts = _THINK_TAG.split(text)
        parts[::2] = map(self._template.escape_control_tokens, parts[::2])
        return "".join(parts)

    def _truncate_left(self, ids: list[int]) -> dict[str, Any]:
        if len(ids) > self._limit:
            self._num_truncated += 1
        return {"input_ids": ids[-self._limit :]}  # The end holds the response.


class RewardManager:
    """Scores in two stages: each episode by function and judge as it ends, then the batch by the reward model."""

    def __init__(
        self, config: Config, mix: RewardMix, model: RewardModel | None, *, directory: Path, recoveries: Recoveries
    ) -> None:
        self._mix, self._model = mix, model
        processes = config.reward.num_workers
        if processes == AUTO:
            processes = 0 if config.trainer.launcher == "local" else min(os.cpu_count() or 1, _MAX_AUTO_PROCESSES)
        self._pool = RewardPool(mix.function, int(processes), config.reward.timeout, recoveries)
        self._judge = Judge(config.reward.judge, mix.rubric, directory / "verdicts.sqlite") if mix.rubric else None

    async def check_judge(self) -> None:
        """Raise now if there is a judge and it cannot be used."""
        if self._judge:
            await self._judge.check()

    async def score_episode(self, conversation: Conversation) -> PartialScores:
        """The scores of the reward function, the judge and the environment."""
        if conversation.failure:
            return {"episode": Score(failure=conversation.failure)}
        row, rewards, messages = conversation.row, conversation.rewards, conversation.last_branch.messages
        wanted, pending = self._mix.select_components(row, "environment" in rewards), {}
        if "rule" in wanted:
            text = conversation.policy_text if self._mix.function.is_built_in else conversation.text
            pending["rule"] = self._pool.score(row, text, messages)
        if self._judge and "judge" in wanted:
            transcript = None if all(conversation.last_branch.trajectory.mask) else _make_transcript(conversation)
            response = _make_readable(conversation.policy_text, conversation.template)
            pending["judge"] = self._judge.score(row, response, transcript)
        scores = (
            await asyncio.gather(*pending.values()) if len(pending) > 1 else [await one for one in pending.values()]
        )
        parts: PartialScores = dict(zip(pending, scores, strict=True))
        return (
            parts
            | {name: Score(value, failure=conversation.reward_failures.get(name)) for name, value in rewards.items()}
            | ({"model": None} if "model" in wanted else {})
        )

    async def score_empty_response(self, row: Row) -> Score:
        """The reward function's weighted score for a response that says nothing. It is absent if none applies."""
        if "rule" not in self._mix.select_components(row, has_environment=True):
            return Score(is_absent=True)
        return self._mix.combine({"rule": await self._pool.score(row, "")})

    def score_batch(self, samples: Sequence[tuple[Conversation, PartialScores]]) -> list[Score]:
        """Run the reward model where it is needed, and combine each episode's scores into one."""
        waiting = [conversation for conversation, parts in samples if "model" in parts]
        model_scores = iter(self._model.score(waiting) if self._model and waiting else ())
        return [
            self._mix.combine({name: score or next(model_scores) for name, score in parts.items()})
            for _, parts in samples
        ]

    def take_counts(self) -> dict[str, float]:
        """The judge's and the reward model's counters since the last call."""
        counts = self._judge.take_counts() if self._judge else {}
        if self._model:
            counts["reward_model/cut"] = self._model.take_num_truncated()
        return counts

    async def close(self) -> None:
        """End the reward processes and the judge's connections."""
        self._pool.close()
        if self._judge:
            await self._judge.close()


def _make_transcript(conversation: Conversation) -> Messages:
    """The episode's messages as roles and text, with the policy's turns made readable for another model."""
    transcript = []
    for message in conversation.last_branch.messages:
        content = message["content"]
        if message["role"] == "assistant":
            content = _make_readable(content, conversation.template)
        transcript.append({"role": message["role"], "content": content})
    return transcript


def _make_readable(response: str, template: ChatTemplate) -> str:
    """Put the policy's reasoning in think tags, and drop its control tokens, which mean nothing to another model."""
    return _find_control_tokens(template).sub("", to_think_tags(response))


@lru_cache(maxsize=8)
def _find_control_tokens(template: ChatTemplate) -> re.Pattern[str]:
    """The pattern of a tokenizer's special tokens, but for pairs of tags such as <think> and </think>."""
    special = {str(token) for token in template.tokenizer.added_tokens_decoder.values() if token.special}
    names = {name[1] for token in special if (name := re.fullmatch(r"</(\w{2,})>", token))}
    tags = {tag for name in names if f"<{name}>" in special for tag in (f"<{name}>", f"</{name}>")}
    return any_of(special - tags)
