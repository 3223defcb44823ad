"""Running the model's Python: in a sandbox service, or, if the user says so, on this machine."""

import asyncio
import math
import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from verl_like.agents.replies import Reply
from verl_like.agents.tools.tool import Options, Tool, schema_of
from verl_like.config.files.documents import Strict
from verl_like.rpc.http import Service, ServiceError, endpoint

_MOST_FILE_BYTES, _LOCAL_MEGABYTES, _SANDBOX_CALLS = 2**24, 1024, 64
_FENCE = re.compile(r"\s*```(?:py\w*)?\n(.*?)\n?```\s*", re.DOTALL)
# It limits itself and then runs the code. Limits set between fork and exec are unsafe in a program with threads.
_LIMITED = """
import resource, runpy, sys
for limit, most in zip((resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE), map(int, sys.argv[1:])):
    resource.setrlimit(limit, (most, most))
try:
    runpy.run_path("main.py", run_name="__main__")
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""


class PythonConfig(Strict, extra="ignore"):  # verl's entry has keys for its own pool and rate limiter.
    url: str | None = Field(None, validation_alias=AliasChoices("url", "sandbox_fusion_url"), pattern="^https?://")
    run_locally: bool = False
    timeout: float = Field(10, gt=0, validation_alias=AliasChoices("timeout", "default_timeout"))
    # SandboxFusion makes it the limit of the stack too, under which no thread starts. So it is sent only if given.
    memory_limit_mb: int | None = Field(None, gt=0)
    max_concurrent: int | None = Field(None, gt=0, validation_alias=AliasChoices("max_concurrent", "rate_limit"))

    @model_validator(mode="after")
    def _runs_somewhere(self) -> Self:
        if bool(self.url) == self.run_locally:
            raise ValueError(
                "give the url of a sandbox, or else set run_locally: true, which lets the model's code do all that "
                "your account can"
            )
        return self


class PythonTool(Tool):
    def __init__(self, config: PythonConfig, schema: dict[str, Any] | None = None) -> None:
        parameters = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
        self._config = config
        self.schema = schema or schema_of("python", "Run Python code, and return what it prints.", parameters)
        at_once = config.max_concurrent or ((os.cpu_count() or 1) if config.run_locally else _SANDBOX_CALLS)
        self._turns = asyncio.Semaphore(at_once)
        self._service = Service(
            endpoint(config.url or "", "/run_code"), at_once, retries=2, timeout=config.timeout + 30
        )

    def turn(self) -> asyncio.Semaphore:
        return self._turns

    async def run(self, state: Any, arguments: dict[str, Any], options: Options) -> Reply:
        if not isinstance(code := arguments.get("code"), str):
            raise ValueError("code must be text")
        code = fenced[1] if (fenced := _FENCE.fullmatch(code)) else code
        return Reply(await (self._here(code) if self._config.run_locally else self._in_the_sandbox(code)))

    async def _in_the_sandbox(self, code: str) -> str:
        limits = {"run_timeout": self._config.timeout, "memory_limit_MB": self._config.memory_limit_mb}
        body = {"code": code, "language": "python"} | {name: value for name, value in limits.items() if value}
        result = (await self._service.post(body, _check_sandbox))["run_result"]
        if result.get("status") == "TimeLimitExceeded":
            raise TimeoutError
        return (result.get("stdout") or "") + (result.get("stderr") or "")

    async def _here(self, code: str) -> str:
        limits = (
            (self._config.memory_limit_mb or _LOCAL_MEGABYTES) * 2**20,
            math.ceil(self._config.timeout) + 1,
            _MOST_FILE_BYTES,
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, tempfile.TemporaryFile() as output:
            Path(home, "main.py").write_text(code, errors="replace")
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-u", "-c", _LIMITED, *map(str, limits)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=home,
                env={"HOME": home, "PATH": os.defpath, "OMP_NUM_THREADS": "1"},  # No key of the user's.
                start_new_session=True,
            )
            try:
                await asyncio.wait_for(process.wait(), self._config.timeout)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, 9)
            output.seek(0)
            return output.read().decode(errors="replace")

    async def shut_down(self) -> None:
        await self._service.close()


def _check_sandbox(answer: dict[str, Any]) -> None:
    """A fault of its own comes with status 200, and its message where the program's output would be."""
    result = answer.get("run_result") or {}
    if not result or answer.get("status") == "SandboxError" or result.get("status") == "Error":
        cause = answer.get("message") or result.get("stderr") or answer.get("status")
        raise ServiceError(f"the sandbox did not run it: {cause!s:.300}")
