"""What the APIs' request bodies share: their sampling fields, and which other fields are ignored or refused.

A request for something that the engines cannot do is refused, never half obeyed. So is a field that is not known.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from verl_like.errors import RequestError

T = TypeVar("T")
Json = dict[str, Any]

# Without `fail_fast`, each wrong entry of a long list would get an error object of its own.
Texts = Annotated[list[str], Field(fail_fast=True)]
JsonObjects = Annotated[list[Json], Field(fail_fast=True)]
StopStrings = Annotated[Texts, Field(max_length=16)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
PositiveInt = Annotated[int, Field(ge=1)]

_MAX_STOP_LENGTH = 1024
_TYPE_NAMES: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


class Unsupported(NamedTuple):
    """A field that is accepted only with one of the values that have no effect."""

    remedy: str
    neutral_values: tuple[Any, ...] = ()


NO_HOSTED_TOOLS = "Give the model a function tool, which the agent runs itself."
NO_FORCED_CALLS = "A call cannot be forced: set tool_choice to auto, and ask for the call in the prompt."
NO_SERVER_STATE = "Send the whole conversation with each request."
_UNCHANGED_DISTRIBUTION = "Tokens are sampled from the model's own distribution: remove it."


class RequestBody(BaseModel):
    """The fields that every API has. The sampling fields that one of them lacks are accepted there too, as in vLLM."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # These are about billing, caching, logging and the like, so they cannot change a response.
    IGNORED: ClassVar[frozenset[str]] = frozenset(
        {
            *("user", "metadata", "service_tier", "safety_identifier", "moderation", "access_programs"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_salt"),
        }
    )
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {
        "frequency_penalty": Unsupported(_UNCHANGED_DISTRIBUTION, (0,)),
        "presence_penalty": Unsupported(_UNCHANGED_DISTRIBUTION, (0,)),
        "repetition_penalty": Unsupported(_UNCHANGED_DISTRIBUTION, (1,)),
        "logit_bias": Unsupported(_UNCHANGED_DISTRIBUTION, ({},)),
        "min_tokens": Unsupported(_UNCHANGED_DISTRIBUTION, (0,)),
        "best_of": Unsupported("Use n, and choose among the replies.", (1,)),
        "top_logprobs": Unsupported("Only the sampled tokens have log-probs: remove it.", (0,)),
    }

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Seed | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen_fields(cls, fields: Json) -> Json:
        """Drop the fields that have no effect, and refuse those that cannot have theirs."""
        for name, value in fields.items():
            if (unsupported := cls.UNSUPPORTED.get(name)) and value not in unsupported.neutral_values:
                raise build_refusal(name, unsupported.remedy)
        return {
            name: value for name, value in fields.items() if name not in cls.IGNORED and name not in cls.UNSUPPORTED
        }

    def get_shared_fields(self) -> Json:
        """Return the fields that a `ChatRequest` has under the same names."""
        return {name: getattr(self, name) for name in ("model", "temperature", "top_p", "top_k", "min_p", "seed")}


def build_refusal(what: str, remedy: str) -> RequestError:
    """Build the error for a part of a request that is well formed, but cannot be served."""
    return RequestError(f"{what} is not supported. {remedy}", code="unsupported_parameter")


def expect(value: Any, kind: type[T], path: str) -> T:
    """Return a value of the body if it is text, a list or an object, as `kind` says. `path` names it in the error."""
    if not isinstance(value, kind):
        raise RequestError(f"{path} must be {_TYPE_NAMES[kind]}, not {value!r:.60}.")
    return value


def get_optional(parent: Json, name: str, kind: type[T], path: str) -> T:
    """Return a field of the object at `path`, or the empty value of its type if it is absent or null."""
    value = parent.get(name)
    return kind() if value is None else expect(value, kind, f"{path}.{name}")


def read_tool_choice(tool_choice: str | Json, tools: list[Json]) -> Json:
    """Return the `tools` and `requires_tool_call` of a `ChatRequest`. A choice that names a tool is refused."""
    mode = tool_choice if isinstance(tool_choice, str) else tool_choice.get("type")
    if mode not in ("auto", "none", "required", "any"):
        raise build_refusal(f"tool_choice={tool_choice!r:.100}", NO_FORCED_CALLS)
    return {"tools": [] if mode == "none" else tools, "requires_tool_call": mode in ("required", "any")}


def list_stop_strings(stop: str | list[str]) -> tuple[str, ...]:
    """Return a request's one or several stop strings, without those that are empty."""
    stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    if any(len(each) > _MAX_STOP_LENGTH for each in stops):
        raise RequestError(f"A stop string may have {_MAX_STOP_LENGTH:,} characters.")
    try:
        "".join(stops).encode()
    except UnicodeEncodeError:
        raise RequestError("A stop string cannot hold half of a surrogate pair.") from None
    return stops
