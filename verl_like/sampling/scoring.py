"""From an episode to its score: the rule and the judge as soon as it ends, and the reward model for a whole batch."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.batch import Batch
from verl_like.chat.template import READS_PLAIN_TEXT, ChatTemplate
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.data.rows import text_of
from verl_like.errors import DataError
from verl_like.rewards.function import Score
from verl_like.rewards.judge import Judge
from verl_like.rewards.mix import RewardMix
from verl_like.rewards.pool import RewardPool
from verl_like.roles import Model
from verl_like.tracking.recoveries import Recoveries

_MOST_PROCESSES = 8

Parts = dict[str, Score | None]
"""None stands for the reward model's, until it has run."""


class RewardModel:
    """It reads each conversation as text, through its own template and tokenizer."""

    def __init__(self, model: Model, max_length: int | None) -> None:
        self._model, source = model, model.spec.source
        self._tokenizer, config = source.tokenizer(), source.config().get_text_config()
        self._template = ChatTemplate(self._tokenizer, {"add_generation_prompt": False})
        limits = (max_length, self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
        self._limit = min(limit for limit in limits if limit)
        self.cut = 0

    def score(self, conversations: Sequence[Conversation]) -> list[Score]:
        encoded = list(map(self._encode, conversations))
        batch = Batch.of([each["input_ids"] for each in encoded], [[0]] * len(encoded))
        batch["token_types"] = [each.get("token_type_ids") for each in encoded]
        return [Score.of(value) for value in self._model.values(batch).tolist()]

    def _encode(self, conversation: Conversation) -> dict[str, Any]:
        tokenizer, as_data = self._tokenizer, self._template.as_data
        if tokenizer.init_kwargs.get(READS_PLAIN_TEXT):
            text = as_data(text_of(conversation.row.prompt) + conversation.own_text) + (tokenizer.eos_token or "")
            return self._ending(tokenizer(text, verbose=False)["input_ids"])
        if not tokenizer.chat_template:
            pair = (
                "\n\n".join(as_data(each["content"]) for each in conversation.row.messages),
                as_data(conversation.own_text),
            )
            encoded = dict(tokenizer(*pair, verbose=False))
            if len(encoded["input_ids"]) > self._limit:
                self.cut += 1
                encoded = dict(tokenizer(*pair, truncation=True, max_length=self._limit))
            return encoded
        roles = {} if self._template.has_tool_role else {"tool": "user"}
        messages = [
            {"role": roles.get(each["role"], each["role"]), "content": as_data(each["content"])}
            for each in conversation.last.messages
        ]
        try:
            [ids] = self._template.prompts([self._template.render(messages)])
        except ValueError as error:
            raise DataError(f"{conversation.row.place}: for the reward model, {error}") from None
        return self._ending(ids)

    def _ending(self, ids: list[int]) -> dict[str, Any]:
        self.cut += len(ids) > self._limit
        return {"input_ids": ids[-self._limit :]}  # The end holds the answer.


class Scoring:
    def __init__(
        self, config: Config, mix: RewardMix, model: RewardModel | None, directory: Path, recoveries: Recoveries
    ) -> None:
        self._mix, self._model, processes = mix, model, config.reward.num_workers
        if processes == AUTO:
            processes = 0 if config.trainer.launcher == "local" else min(os.cpu_count() or 1, _MOST_PROCESSES)
        self._pool = RewardPool(mix.function, int(processes), config.reward.timeout, recoveries)
        self._judge = Judge(config.reward.judge, mix.rubric, directory / "verdicts.sqlite") if mix.rubric else None

    async def check_judge(self) -> None:
        if self._judge:
            await self._judge.check()

    async def start(self, conversation: Conversation) -> Parts:
        if conversation.failure:
            return {"episode": Score(failure=conversation.failure)}
        row, rewards, messages = conversation.row, conversation.rewards, conversation.last.messages
        wanted, asked = self._mix.parts(row, "environment" in rewards), {}
        if "rule" in wanted:
            text = conversation.own_text if self._mix.function.is_built_in else conversation.text
            asked["rule"] = self._pool.score(row, text, messages)
        if self._judge and "judge" in wanted:
            transcript = None if all(conversation.last.episode.mask) else messages
            asked["judge"] = self._judge.score(row, conversation.own_text, transcript)
        scores = await asyncio.gather(*asked.values()) if len(asked) > 1 else [await one for one in asked.values()]
        parts: Parts = dict(zip(asked, scores, strict=True))
        return (
            parts
            | {name: Score(value, failure=conversation.reward_failures.get(name)) for name, value in rewards.items()}
            | ({"model": None} if "model" in wanted else {})
        )

    def finish(self, samples: Sequence[tuple[Conversation, Parts]]) -> list[Score]:
        waiting = [conversation for conversation, parts in samples if "model" in parts]
        modelled = iter(self._model.score(waiting) if self._model and waiting else ())
        return [
            self._mix.combine({name: score or next(modelled) for name, score in parts.items()}) for _, parts in samples
        ]

    def take_counts(self) -> dict[str, float]:
        counts = self._judge.take_counts() if self._judge else {}
        if self._model:
            counts["reward_model/cut"], self._model.cut = self._model.cut, 0
        return counts

    async def close(self) -> None:
        self._pool.close()
        if self._judge:
            await self._judge.close()
