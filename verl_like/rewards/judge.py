"""A model behind an OpenAI-compatible endpoint that grades answers by a rubric."""

import asyncio
import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from verl_like.chat.template import Messages
from verl_like.config.sections.episodes import JudgeConfig
from verl_like.data.place import Place
from verl_like.data.rows import UNKNOWN_SOURCE, Row
from verl_like.errors import ConfigError
from verl_like.rewards.function import Score
from verl_like.rewards.rubric import Rubric
from verl_like.rewards.verdicts import Verdicts
from verl_like.rpc.http import Service, ServiceError, endpoint

logger = logging.getLogger(__name__)

_TRIAL = Row(Place("a trial", 0), "Say hello.", UNKNOWN_SOURCE, None, {})


class Judge:
    """Verdicts that could be read are kept in `cache`, so an answer is graded once, also across restarts."""

    def __init__(self, config: JudgeConfig, rubric: Rubric, cache: Path | None = None) -> None:
        key = os.environ.get(config.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"The key in {config.api_key_env} holds characters that a header cannot.")
        url = endpoint(str(config.url), "/chat/completions")
        self._config, self._rubric = config, rubric
        self._service = Service(url, config.max_concurrent, config.max_retries, config.timeout, key)
        self._cache = Verdicts(cache)
        self._asking: dict[str, asyncio.Task[Score]] = {}
        self._left_out: set[str] = set()  # The entries of a request that the server has refused.
        self._counts = dict.fromkeys(("requests", "cache_hits", "failures"), 0)

    async def check(self) -> None:
        """Ask once, so that a fault that cannot pass ends a run before it has sampled anything."""
        try:
            await self._post(self._request(_TRIAL, "Hello."))
        except ServiceError as error:
            if not error.may_pass and error.status != 200:
                raise self._refusal(error) from None
            logger.warning("The judge failed a first request: %s", error)
        self._service.retried = 0

    def _request(self, row: Row, answer: str, transcript: Messages | None = None) -> dict[str, Any]:
        conversation, later = (
            [{"role": message["role"], "content": message["content"]} for message in messages]
            for messages in (row.messages, transcript or ())
        )
        body = {"model": self._config.model, "temperature": 0}
        body |= self._rubric.request(conversation, row.ground_truth, answer, later) | self._config.request
        return {name: value for name, value in body.items() if value is not None}

    def _refusal(self, error: ServiceError) -> ConfigError:
        remedy = f"Check reward.judge.url, reward.judge.model, and the key in {self._config.api_key_env}."
        if error.is_out_of_credit:
            remedy = "Its account has no credit left. Add some, and run the same command again."
        elif error.status in (400, 422):
            remedy = "reward.judge.request changes an entry of the request, or with null leaves it out."
        return ConfigError(f"The judge refuses: {error}. {remedy}")

    async def score(self, row: Row, answer: str, transcript: Messages | None = None) -> Score:
        """`answer` is the model's own text, and `transcript` an episode of several turns, with the replies."""
        body = self._request(row, answer, transcript)
        name = hashlib.sha256(json.dumps([self._service.url, body], sort_keys=True).encode()).hexdigest()
        known = self._cache.get(name)
        self._counts["cache_hits" if known or name in self._asking else "requests"] += 1
        if known:
            return self._rubric.read(known)
        if name not in self._asking:
            self._asking[name] = asyncio.create_task(self._ask(name, body))
            self._asking[name].add_done_callback(lambda _: self._asking.pop(name))
        score = await self._asking[name]
        self._counts["failures"] += bool(score.failure)
        return score

    async def _ask(self, name: str, body: dict[str, Any]) -> Score:
        try:
            answer = await self._post(body)
        except ServiceError as error:
            if error.status in (401, 403, 404) or error.is_out_of_credit:
                raise self._refusal(error) from None
            return Score(failure=f"the judge failed: {error}")
        try:
            choice = answer["choices"][0]
            reply, refusal, ending = (
                _text(choice["message"]),
                choice["message"].get("refusal"),
                choice.get("finish_reason"),
            )
        except (LookupError, TypeError, AttributeError):
            return Score(failure=f"the judge's answer is no chat completion: {answer!r:.200}")
        if not (score := self._rubric.read(reply)).failure:
            self._cache.put(name, reply)
        elif refusal:
            return Score(failure=f"the judge gave a refusal: {refusal!r:.200}")
        elif ending not in (None, "stop"):
            return Score(failure=f"{score.failure}, with finish_reason={ending!s:.40}")
        return score

    async def _post(self, body: dict[str, Any]) -> Any:
        """What the server names as the fault is left out. If it names nothing, that may be `response_format`."""
        left_out = set(self._left_out)
        while True:
            sent = {name: value for name, value in body.items() if name not in left_out}
            try:
                answer = await self._service.post(sent)
                break
            except ServiceError as error:
                suspect = re.split(r"[.\[]", str(error.about.get("param") or "response_format"))[0]
                if error.status not in (400, 422) or suspect not in sent or suspect in ("model", "messages"):
                    raise
                left_out.add(suspect)
        for name in sorted(left_out - self._left_out):
            logger.info("The judge's server takes no %s, so requests leave it out.", name)
        self._left_out |= left_out
        return answer

    def take_counts(self) -> dict[str, float]:
        counts = self._counts | {"retries": self._service.retried}
        self._counts, self._service.retried = dict.fromkeys(self._counts, 0), 0
        return {f"judge/{name}": count for name, count in counts.items()}

    async def close(self) -> None:
        await self._service.close()
        self._cache.close()


def _text(message: dict[str, Any]) -> str:
    if isinstance(content := message.get("content"), list):
        return "".join(part if isinstance(part, str) else part["text"] for part in content if _is_text(part))
    return "" if content is None else str(content)


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or part.get("type") in ("text", "output_text")
