"""A teacher behind an OpenAI-compatible endpoint, which echoes the log-probs of the token ids that it is sent."""

import asyncio
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch, to_token_column
from verl_like.config.sections.distillation import TeacherEndpointConfig
from verl_like.errors import ConfigError, UserError
from verl_like.rpc.http import ServiceClient, ServiceError, build_endpoint_url
from verl_like.tracking.metrics import StepMetrics

_PROBE = "the quick brown fox jumps over a lazy dog"


class RemoteTeacher:
    """Stands in for a teacher Model in on-policy distillation. It has only `log_probs`."""

    def __init__(self, config: TeacherEndpointConfig, loop: asyncio.AbstractEventLoop, metrics: StepMetrics) -> None:
        self._config, self._loop, self._metrics = config, loop, metrics
        url, key = build_endpoint_url(str(config.url), "/completions"), os.environ.get(config.api_key_env, "").strip()
        self._service = ServiceClient(url, config.max_concurrent, config.max_retries, config.timeout, key)

    def check_vocabulary(self, tokenizer: Any) -> None:
        """Refuse an endpoint with another vocabulary: its echo of our token ids would be other text."""
        token_ids = tokenizer.encode(_PROBE, add_special_tokens=False)
        [choice] = self._request_echoes([token_ids])
        self._parse_log_probs(choice, len(token_ids), 1)
        if "".join(tokenizer.decode(token_ids).split()) not in "".join(str(choice.get("text")).split()):
            raise ConfigError(
                f"teacher.endpoint.model={self._config.model} has another vocabulary than model.path: it reads "
                f"{_PROBE!r} as {choice.get('text')!r:.80}. They must share one."
            )

    def log_probs(self, batch: Batch) -> Tensor:
        """The teacher's log-prob of each response token: `[num_tokens]`, and 0 where masked."""
        responses = [each.tolist() for each in batch.split(batch["response_ids"])]
        rows = [(*prompt, *response) for prompt, response in zip(batch["prompt_ids"], responses, strict=True)]
        with self._metrics.timed("teacher"):
            choices = dict(zip(distinct := list(dict.fromkeys(rows)), self._request_echoes(distinct), strict=True))
        found = (
            self._parse_log_probs(choices[row], len(row), len(own)) for row, own in zip(rows, responses, strict=True)
        )
        return batch.masked(to_token_column(found, torch.float))

    def _request_echoes(self, rows: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
        async def request(token_ids: Sequence[int]) -> dict[str, Any]:
            settings = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 1.0}
            reply = await self._service.post({"model": self._config.model, "prompt": list(token_ids), **settings})
            choices = reply.get("choices") if isinstance(reply, dict) else None
            return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}

        async def request_all() -> list[dict[str, Any]]:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(request(row)) for row in rows]
            return [task.result() for task in tasks]

        try:
            return self._loop.run_until_complete(request_all())
        except* ServiceError as errors:
            raise UserError(f"The teacher did not answer: {errors.exceptions[0]}. Check teacher.endpoint.") from None

    def _parse_log_probs(self, choice: dict[str, Any], length: int, wanted: int) -> list[float]:
        """The log-probs of the last `wanted` of the `length` tokens that were sent."""
        logged = choice.get("logprobs")
        values = logged.get("token_logprobs") if isinstance(logged, dict) else None
        found = values[length - wanted : length] if isinstance(values, list) and len(values) - length in (0, 1) else []
        if not found or not all(isinstance(value, int | float) and math.isfinite(value) for value in found):
            raise UserError(
                f"{self._service.url} gave no log-prob for each of {length} tokens: {choice!r:.200}. The teacher's "
                "server must support echo with logprobs, as vLLM's does."
            )
        return found

    def close(self) -> None:
        """Close the connections."""
        self._loop.run_until_complete(self._service.close())
