"""Posting JSON to a service that may be busy, slow or down."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

_MOST_BYTES, _LONGEST_PAUSE, _FIRST_PAUSE = 2**23, 300.0, 0.5


class ServiceError(Exception):
    """`about` is the `error` object of an answer in OpenAI's form, with its `code` and the `param` that is at fault."""

    def __init__(self, message: str, status: int | None = None, about: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status, self.about = status, about or {}

    @property
    def is_out_of_credit(self) -> bool:
        return "insufficient_quota" in (self.about.get("code"), self.about.get("type"))

    @property
    def may_pass(self) -> bool:
        is_passing = self.status is None or self.status in (408, 409, 429) or self.status >= 500
        return is_passing and not self.is_out_of_credit


def endpoint(base: str, path: str) -> str:
    """The URL that ends in this path, before any query. `base` may have it already."""
    parts = urlsplit(base)
    return parts._replace(path=f"{parts.path.rstrip('/').removesuffix(path)}{path}").geturl()


class Service:
    """A Retry-After pauses every request to it, and not only the one that was refused."""

    def __init__(self, url: str, at_once: int, retries: int, timeout: float, key: str = "") -> None:
        self.url, self._retries, self._timeout, self._key = url, retries, timeout, key
        self._turns, self._not_before = asyncio.Semaphore(at_once), 0.0
        self._client: Any = None
        self._out_of_credit: ServiceError | None = None
        self.retried = 0

    async def post(self, body: dict[str, Any], check: Callable[[Any], None] = lambda _: None) -> Any:
        """`check` raises ServiceError for an answer that holds a fault of the service's."""
        async with self._turns:
            for attempt in range(self._retries + 1):
                while (pause := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                if self._out_of_credit:
                    raise self._out_of_credit
                try:
                    check(answer := await self._try(body))
                    return answer
                except ServiceError as error:
                    self._out_of_credit = error if error.is_out_of_credit else self._out_of_credit
                    if not error.may_pass or attempt == self._retries:
                        raise
                self.retried += 1
                if self._not_before <= time.monotonic():
                    await asyncio.sleep(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.5, 1))

    async def _try(self, body: dict[str, Any]) -> Any:
        import httpx2

        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        self._client = self._client or httpx2.AsyncClient(timeout=None, limits=httpx2.Limits(max_connections=None))
        content = bytearray()
        try:
            request = self._client.stream("POST", self.url, content=json.dumps(body), headers=headers)
            async with asyncio.timeout(self._timeout), request as response:
                async for piece in response.aiter_bytes():
                    content += piece
                    if len(content) > _MOST_BYTES:
                        raise ServiceError(f"{self.url} answered with more than {_MOST_BYTES >> 20} MiB", 413)
        except TimeoutError:
            raise ServiceError(f"{self.url} did not answer within {self._timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise ServiceError(self._without_key(f"{self.url}: {type(error).__name__}: {error}")) from None
        text, status = self._without_key(content.decode(errors="replace")), response.status_code
        if status != 200:
            pause = min(_seconds(response.headers.get("Retry-After", "")), _LONGEST_PAUSE)
            self._not_before = max(self._not_before, time.monotonic() + pause)
            raise ServiceError(f"{self.url} answered {status}: {text!r:.300}", status, _error_object(text))
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ServiceError(f"{self.url} answered with no JSON: {text!r:.100}", status) from None

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse. One too short to be a secret would match ordinary text."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
            self._client = None


def _error_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        answer = json.loads(text)
        return dict(answer.get("error", answer))
    return {}


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
