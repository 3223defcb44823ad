"""The built-in Python tool. It runs the policy's code in a sandbox: a SandboxFusion service, or the local one."""

import asyncio
import re
from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from verl_like.agents.replies import Reply
from verl_like.agents.tools.tool import Tool, ToolKwargs, build_schema
from verl_like.config.files.documents import StrictModel
from verl_like.rewards.sandbox import Limits, open_sandbox

_CODE_FENCE = re.compile(r"\s*```(?:py\w*)?\n(.*?)\n?```\s*", re.DOTALL)


class PythonConfig(StrictModel, extra="ignore"):  # verl's entry has keys for its own pool and rate limiter.
    """The `config` of the Python tool's entry. It also accepts the key names of verl's SandboxFusionTool."""

    url: str | None = Field(None, validation_alias=AliasChoices("url", "sandbox_fusion_url"), pattern="^https?://")
    run_locally: bool = False
    timeout: float = Field(10, gt=0, validation_alias=AliasChoices("timeout", "default_timeout"))
    memory_limit_mb: int | None = Field(None, gt=0)
    max_concurrent: int | None = Field(None, gt=0, validation_alias=AliasChoices("max_concurrent", "rate_limit"))

    @model_validator(mode="after")
    def _check_one_backend(self) -> Self:
        if bool(self.url) == self.run_locally:
            raise ValueError("give the url of a sandbox, or else set run_locally: true for one on this machine")
        return self


class PythonTool(Tool):
    """A tool that runs Python code, and replies with what the code prints."""

    def __init__(self, config: PythonConfig, schema: dict[str, Any] | None = None) -> None:
        parameters = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
        self.schema = schema or build_schema("python", "Run Python code, and return what it prints.", parameters)
        self._limits = Limits(seconds=config.timeout, memory_mb=config.memory_limit_mb)
        self._sandbox = open_sandbox(config.url, config.max_concurrent, "the python tool's url, without run_locally,")
        self._slots = asyncio.Semaphore(self._sandbox.max_concurrent)

    def acquire_slot(self) -> asyncio.Semaphore:
        return self._slots

    async def run(self, state: Any, arguments: dict[str, Any], tool_kwargs: ToolKwargs) -> Reply:
        if not isinstance(code := arguments.get("code"), str):
            raise ValueError("code must be text")
        code = fenced[1] if (fenced := _CODE_FENCE.fullmatch(code)) else code
        result = await self._sandbox.run_async(code, limits=self._limits)
        if result.limit == "time":
            raise TimeoutError
        notice = f"\nError: the program was stopped at its limit on {result.limit}" if result.limit else ""
        return Reply(result.stdout + result.stderr + notice)

    async def shut_down(self) -> None:
        self._sandbox.close()
