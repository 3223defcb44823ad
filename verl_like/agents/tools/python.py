"""The built-in Python tool. It runs the policy's code in a SandboxFusion service or, if the user opts in, locally."""

import asyncio
import math
import os
import re
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from verl_like.agents.replies import Reply
from verl_like.agents.tools.tool import Tool, ToolKwargs, build_schema
from verl_like.config.files.documents import StrictModel
from verl_like.rpc.http import ServiceClient, ServiceError, build_endpoint_url

_MAX_FILE_BYTES = 2**24
_DEFAULT_LOCAL_MEMORY_MB = 1024
_DEFAULT_SANDBOX_CONCURRENCY = 64
_CODE_FENCE = re.compile(r"\s*```(?:py\w*)?\n(.*?)\n?```\s*", re.DOTALL)
# The child sets its own resource limits, since setting them between fork and exec is unsafe in a program with threads.
_LOCAL_RUNNER = """
import resource, runpy, sys
for limit, value in zip((resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE), map(int, sys.argv[1:])):
    resource.setrlimit(limit, (value, value))
try:
    runpy.run_path("main.py", run_name="__main__")
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""


class PythonConfig(StrictModel, extra="ignore"):  # verl's entry has keys for its own pool and rate limiter.
    """The `config` of the Python tool's entry. It also accepts the key names of verl's SandboxFusionTool."""

    url: str | None = Field(None, validation_alias=AliasChoices("url", "sandbox_fusion_url"), pattern="^https?://")
    run_locally: bool = False
    timeout: float = Field(10, gt=0, validation_alias=AliasChoices("timeout", "default_timeout"))
    # It is sent only if set, since SandboxFusion also makes it the stack's limit, and then no thread can start.
    memory_limit_mb: int | None = Field(None, gt=0)
    max_concurrent: int | None = Field(None, gt=0, validation_alias=AliasChoices("max_concurrent", "rate_limit"))

    @model_validator(mode="after")
    def _check_one_backend(self) -> Self:
        if bool(self.url) == self.run_locally:
            raise ValueError(
                "give the url of a sandbox, or else set run_locally: true, which lets the model's code do all that "
                "your account can"
            )
        return self


class PythonTool(Tool):
    """A tool that runs Python code, and replies with what the code prints."""

    def __init__(self, config: PythonConfig, schema: dict[str, Any] | None = None) -> None:
        parameters = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
        self._config = config
        self.schema = schema or build_schema("python", "Run Python code, and return what it prints.", parameters)
        default_concurrency = (os.cpu_count() or 1) if config.run_locally else _DEFAULT_SANDBOX_CONCURRENCY
        max_concurrent = config.max_concurrent or default_concurrency
        self._slots = asyncio.Semaphore(max_concurrent)
        self._service = ServiceClient(
            build_endpoint_url(config.url or "", "/run_code"),
            max_concurrent,
            max_retries=2,
            timeout=config.timeout + 30,
        )

    def acquire_slot(self) -> asyncio.Semaphore:
        return self._slots

    async def run(self, state: Any, arguments: dict[str, Any], tool_kwargs: ToolKwargs) -> Reply:
        if not isinstance(code := arguments.get("code"), str):
            raise ValueError("code must be text")
        code = fenced[1] if (fenced := _CODE_FENCE.fullmatch(code)) else code
        return Reply(await (self._run_locally(code) if self._config.run_locally else self._run_in_sandbox(code)))

    async def _run_in_sandbox(self, code: str) -> str:
        limits = {"run_timeout": self._config.timeout, "memory_limit_MB": self._config.memory_limit_mb}
        body = {"code": code, "language": "python"} | {name: value for name, value in limits.items() if value}
        result = (await self._service.post(body, _check_sandbox_response))["run_result"]
        if result.get("status") == "TimeLimitExceeded":
            raise TimeoutError
        return (result.get("stdout") or "") + (result.get("stderr") or "")

    async def _run_locally(self, code: str) -> str:
        """Run the code in a subprocess, with limits on memory, time and file size. That is not a sandbox."""
        limits = (
            (self._config.memory_limit_mb or _DEFAULT_LOCAL_MEMORY_MB) * 2**20,
            math.ceil(self._config.timeout) + 1,
            _MAX_FILE_BYTES,
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, tempfile.TemporaryFile() as output:
            Path(home, "main.py").write_text(code, errors="replace")
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-u", "-c", _LOCAL_RUNNER, *map(str, limits)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=home,
                env={"HOME": home, "PATH": os.defpath, "OMP_NUM_THREADS": "1"},  # None of the user's API keys.
                start_new_session=True,
            )
            try:
                await asyncio.wait_for(process.wait(), self._config.timeout)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return output.read().decode(errors="replace")

    async def shut_down(self) -> None:
        await self._service.close()


def _check_sandbox_response(response: dict[str, Any]) -> None:
    """Raise ServiceError if the sandbox itself failed.

    It reports that with HTTP status 200, and puts its message where the program's output would be.
    """
    result = response.get("run_result") or {}
    if not result or response.get("status") == "SandboxError" or result.get("status") == "Error":
        cause = response.get("message") or result.get("stderr") or response.get("status")
        raise ServiceError(f"the sandbox did not run it: {cause!s:.300}")
