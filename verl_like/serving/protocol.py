"""The bodies of the requests that only this server takes. Those of the chat APIs are in `chat/wire`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from verl_like.chat.constraints import ConstraintKind
from verl_like.chat.wire.chat_completions import CompletionBody
from verl_like.chat.wire.fields import PositiveInt, Texts
from verl_like.fleet.remote.server_client import MAX_SEEDS_PER_CALL

# Without `fail_fast`, each wrong entry of a long list would get an error object of its own.
_TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_TokenIdLists = Annotated[list[_TokenIds], Field(fail_fast=True)]
_Seed = Annotated[int, Field(ge=0, lt=2**63)]


class _StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _OwnedVersion(_StrictRequest):
    owner: Annotated[str, Field(max_length=64)] = ""
    version: Annotated[int, Field(ge=0, lt=2**63)] = 0


class UpdateWeightsRequest(_OwnedVersion):
    """`POST /v1/weights/{update}`: load the uploaded parts, as this version of this trainer's weights."""

    base: _OwnedVersion | None = None  # If given, the parts are a delta against these weights.
    num_parts: PositiveInt | None = None  # Tells an update that another has interrupted from one that lacks weights.
    probe_ids: _TokenIds = []  # Tokens whose log-probs under the new weights the trainer compares with its own.


class _ConstraintFields(_StrictRequest):
    kind: ConstraintKind
    text: str


class GenerateRequest(_StrictRequest):
    """`POST /v1/generate`: a trainer's request in token ids, for its own weights of at least this version."""

    owner: str
    version: int
    prompt_ids: _TokenIds
    max_tokens: PositiveInt
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    constraint: _ConstraintFields | None = None
    stop_ids: _TokenIds = []
    stop: Texts = []
    resumed_tokens: Annotated[int, Field(ge=0)] = 0  # The prompt's last tokens, which began this response.
    seed: _Seed = 0
    # In place of `seed`, one response for each. They are streamed as JSON lines, as they end.
    seeds: Annotated[list[_Seed], Field(max_length=MAX_SEEDS_PER_CALL, fail_fast=True)] = []
    hints: _TokenIdLists = []


class CompletionRequest(CompletionBody):
    """`POST /v1/completions`."""

    prompt: str | _TokenIds | Texts | _TokenIdLists
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int, Field(ge=0, le=1)] | None = None
    echo: bool = False
