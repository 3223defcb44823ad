"""What a request may say. One that asks for what the engines cannot do is refused, and never half obeyed."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

# Or each wrong entry of a long list would get an error object of its own.
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
ManyIds = Annotated[list[Ids], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Count = Annotated[int, Field(ge=1)]


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Sampling(_Message):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1


class Update(_Message):
    owner: Annotated[str, Field(max_length=64)] = ""
    version: Annotated[int, Field(ge=0, lt=2**63)] = 0
    probe_ids: Ids = []


class Generate(_Sampling):
    owner: str
    version: int
    prompt_ids: Ids
    max_tokens: Count
    stop_ids: Ids = []
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    hints: ManyIds = []


class OpenAIRequest(_Sampling):
    model: str | None = None
    n: Count = 1
    seed: Seed | None = None
    stop: str | Annotated[Texts, Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    # These change no answer.
    user: str | None = None
    store: bool = False
    metadata: dict[str, Any] = {}
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # These are taken only at the value that changes none.
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = {}


class Completion(OpenAIRequest):
    prompt: str | Ids | Texts | ManyIds
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int, Field(ge=0, le=1)] | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class Chat(OpenAIRequest):
    messages: Annotated[Objects, Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Literal[0] = 0
    tools: Objects = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    response_format: dict[Literal["type"], Literal["text"]] = {}
