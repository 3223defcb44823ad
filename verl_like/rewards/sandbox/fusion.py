"""The remote sandbox: a client of SandboxFusion's `/run_code`."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from verl_like.config.secrets import sanitize_text
from verl_like.rewards.sandbox.base import LimitName, Limits, RunResult, Sandbox, SandboxError
from verl_like.rpc.http import ServiceClient, ServiceError, build_endpoint_url

_DEFAULT_MAX_CONCURRENT = 64
_MAX_RETRIES = 2
_RESPONSE_GRACE_SECONDS = 30.0  # How long after the program's time limit the response may come.


class FusionSandbox(Sandbox):
    """A SandboxFusion service. Requests run on an event loop of their own, which a busy caller does not block."""

    def __init__(self, url: str, max_concurrent: int | None = None) -> None:
        super().__init__(max_concurrent or _DEFAULT_MAX_CONCURRENT)
        self._url = build_endpoint_url(url, "/run_code")

    def reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._session: _Session | None = None

    def _submit(self, code: str, stdin: str, limits: Limits) -> Future[RunResult]:
        with self._lock:
            self._session = self._session or _Session(self._url, self.max_concurrent)
            return asyncio.run_coroutine_threadsafe(self._session.run(code, stdin, limits), self._session.loop)

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session.close()


class _Session:
    """An HTTP client, with the thread and the event loop on which it runs."""

    def __init__(self, url: str, max_concurrent: int) -> None:
        self.loop = asyncio.new_event_loop()
        self._service = ServiceClient(url, max_concurrent, _MAX_RETRIES, _RESPONSE_GRACE_SECONDS)
        self._thread = threading.Thread(target=self.loop.run_forever, name="sandbox-fusion", daemon=True)
        self._thread.start()

    async def run(self, code: str, stdin: str, limits: Limits) -> RunResult:
        body = {"code": _drop_surrogates(code), "language": "python", "run_timeout": limits.seconds}
        if stdin:
            body["stdin"] = _drop_surrogates(stdin)
        if limits.memory_mb:  # No default is sent: the service also makes it the stack's size, so no thread can start.
            body["memory_limit_MB"] = limits.memory_mb
        try:
            response = await self._service.post(body, _check_response, limits.seconds + _RESPONSE_GRACE_SECONDS)
        except ServiceError as error:
            raise SandboxError(sanitize_text(str(error))) from None
        return _read_result(response["run_result"], limits)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._cancel_and_disconnect(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _cancel_and_disconnect(self) -> None:
        runs = asyncio.all_tasks() - {asyncio.current_task()}
        for run in runs:
            run.cancel()
        await asyncio.gather(*runs, return_exceptions=True)
        await self._service.close()


def _drop_surrogates(text: str) -> str:
    """Replace what UTF-8 cannot encode. The service would fail on it, and the program's text would cause a fault."""
    return text.encode(errors="replace").decode()


def _check_response(response: Any) -> None:
    """Raise ServiceError unless the program ran.

    The service reports its own faults with HTTP status 200, and puts its message where the program's output would be.
    """
    match response:
        case {"run_result": {"status": "TimeLimitExceeded"} | {"status": "Finished", "return_code": int()}}:
            return
        case {"message": str(cause)} if cause:
            pass
        case {"run_result": {"status": "Error", "stderr": str(cause)}}:
            pass
        case _:
            cause = f"its response is {response}"
    raise ServiceError(f"the sandbox did not run it: {cause:.300}")


def _read_result(result: dict[str, Any], limits: Limits) -> RunResult:
    stdout, stderr = (str(result.get(name) or "").encode(errors="replace") for name in ("stdout", "stderr"))
    ending: int | LimitName = result["return_code"] if result["status"] == "Finished" else "time"
    return RunResult.from_output(stdout, stderr, ending, limits.output_bytes)
