"""The server's request bodies. A request for something that the engines cannot do is rejected, never half obeyed."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

# Without `fail_fast`, each wrong entry of a long list would get an error object of its own.
_TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_TokenIdLists = Annotated[list[_TokenIds], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_JsonObjects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_PositiveInt = Annotated[int, Field(ge=1)]


class RequestError(Exception):
    """A request is rejected. The client gets the message, with the HTTP `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class _StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _SamplingRequest(_StrictRequest):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1


class UpdateWeightsRequest(_StrictRequest):
    """`POST /v1/weights/{update}`: load the uploaded parts, as this version of this trainer's weights."""

    owner: Annotated[str, Field(max_length=64)] = ""
    version: Annotated[int, Field(ge=0, lt=2**63)] = 0
    probe_ids: _TokenIds = []  # Tokens whose log-probs under the new weights the trainer compares with its own.


class GenerateRequest(_SamplingRequest):
    """`POST /v1/generate`: a trainer's request in token ids, for its own weights of at least this version."""

    owner: str
    version: int
    prompt_ids: _TokenIds
    max_tokens: _PositiveInt
    stop_ids: _TokenIds = []
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    hints: _TokenIdLists = []


class OpenAIRequest(_SamplingRequest):
    """The fields that OpenAI's completions and chat completions share."""

    model: str | None = None
    n: _PositiveInt = 1
    seed: _Seed | None = None
    stop: str | Annotated[_Texts, Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    # These cannot change a response, so they are accepted and ignored.
    user: str | None = None
    store: bool = False
    metadata: dict[str, Any] = {}
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # These are not implemented, so they are accepted only at the value that has no effect.
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = {}


class CompletionRequest(OpenAIRequest):
    """`POST /v1/completions`."""

    prompt: str | _TokenIds | _Texts | _TokenIdLists
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int, Field(ge=0, le=1)] | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class ChatCompletionRequest(OpenAIRequest):
    """`POST /v1/chat/completions`."""

    messages: Annotated[_JsonObjects, Field(min_length=1)]
    max_tokens: _PositiveInt | None = None
    max_completion_tokens: _PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: Literal[0] = 0
    tools: _JsonObjects = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    response_format: dict[Literal["type"], Literal["text"]] = {}
