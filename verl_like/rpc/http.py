"""An HTTP client that posts JSON to a service that may be busy, slow or down, with retries and exponential backoff."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

_MAX_RESPONSE_BYTES = 2**23
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 300.0
_MIN_SECRET_LENGTH = 8  # A key that is too short to be a secret would match ordinary text.


class ServiceError(Exception):
    """A request to an HTTP service failed. `status` is None if no response came.

    `details` is the `error` object of a response in OpenAI's format, with its `code` and the offending `param`.
    """

    def __init__(self, message: str, status: int | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.details = details or {}

    @property
    def is_out_of_credit(self) -> bool:
        """Whether the account's quota is used up, which no retry mends."""
        return "insufficient_quota" in (self.details.get("code"), self.details.get("type"))

    @property
    def is_retryable(self) -> bool:
        """Whether the error may be transient, so that the request is worth retrying."""
        is_transient = self.status is None or self.status in (408, 409, 429) or self.status >= 500
        return is_transient and not self.is_out_of_credit


def build_endpoint_url(base: str, path: str) -> str:
    """Append `path` to a base URL, before any query, unless the URL already ends in it."""
    parts = urlsplit(base)
    return parts._replace(path=f"{parts.path.rstrip('/').removesuffix(path)}{path}").geturl()


class ServiceClient:
    """A client of one URL, which limits its concurrent requests and retries transient errors.

    A Retry-After header pauses all the client's requests, and not only the one that was refused.
    """

    def __init__(self, url: str, max_concurrent: int, max_retries: int, timeout: float, api_key: str = "") -> None:
        self.url = url
        self.num_retries = 0  # Retries so far, over all requests.
        self._max_retries = max_retries
        self._timeout = timeout
        self._api_key = api_key
        self._semaphore = asyncio.Semaphore(max_concurrent)
        self._paused_until = 0.0
        self._client: Any = None
        self._out_of_credit_error: ServiceError | None = None

    async def post(
        self, body: dict[str, Any], check: Callable[[Any], None] = lambda _: None, timeout: float | None = None
    ) -> Any:
        """Post `body`, and return the parsed JSON of the response. `timeout` replaces the client's own.

        `check` may raise ServiceError for a response whose status is 200 but whose body reports an error.
        """
        async with self._semaphore:
            for attempt in range(self._max_retries + 1):
                while (pause := self._paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                if self._out_of_credit_error:
                    raise self._out_of_credit_error
                try:
                    reply = await self._post_once(body, timeout or self._timeout)
                    check(reply)
                    return reply
                except ServiceError as error:
                    if error.is_out_of_credit:
                        self._out_of_credit_error = error
                    if not error.is_retryable or attempt == self._max_retries:
                        raise
                self.num_retries += 1
                if self._paused_until <= time.monotonic():
                    backoff = min(_INITIAL_BACKOFF_SECONDS * 2**attempt, _MAX_BACKOFF_SECONDS)
                    await asyncio.sleep(backoff * random.uniform(0.5, 1))

    async def _post_once(self, body: dict[str, Any], timeout: float) -> Any:
        import httpx2

        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        if self._client is None:
            self._client = httpx2.AsyncClient(timeout=None, limits=httpx2.Limits(max_connections=None))
        content = bytearray()
        try:
            request = self._client.stream("POST", self.url, content=json.dumps(body), headers=headers)
            async with asyncio.timeout(timeout), request as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        raise ServiceError(f"{self.url} answered with more than {_MAX_RESPONSE_BYTES >> 20} MiB", 413)
        except TimeoutError:
            raise ServiceError(f"{self.url} did not answer within {timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise ServiceError(self._redact_key(f"{self.url}: {type(error).__name__}: {error}")) from None
        text = self._redact_key(content.decode(errors="replace"))
        status = response.status_code
        if status != 200:
            pause = min(_parse_retry_after(response.headers.get("Retry-After", "")), _MAX_BACKOFF_SECONDS)
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            raise ServiceError(f"{self.url} answered {status}: {text!r:.300}", status, _parse_error_object(text))
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ServiceError(f"{self.url} answered with no JSON: {text!r:.100}", status) from None

    def _redact_key(self, text: str) -> str:
        """Remove the API key from text, since servers quote a key that they refuse."""
        return text.replace(self._api_key, "[key]") if len(self._api_key) >= _MIN_SECRET_LENGTH else text

    async def close(self) -> None:
        """Close the connections. A later request opens new ones."""
        if self._client:
            await self._client.aclose()
            self._client = None


def _parse_error_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        body = json.loads(text)
        return dict(body.get("error", body))
    return {}


def _parse_retry_after(header: str) -> float:
    """The seconds to wait, from a header that holds either a number or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
