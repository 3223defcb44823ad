"""The two kinds of tool that users write: a typed function, and a class with a state for each episode."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import pydantic

from verl_like.agents.calling import call
from verl_like.agents.replies import Reply, as_reply
from verl_like.config.files.documents import complaint
from verl_like.errors import ConfigError
from verl_like.plugins import accepted_by

Options = Mapping[str, Any]
"""A row's `extra_info.tools_kwargs` for one tool."""


class Tool:
    """An episode opens it before its first call, and closes it at its end."""

    schema: dict[str, Any]

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def turn(self) -> AbstractAsyncContextManager[Any]:
        """Held through a call, by a tool that takes only so many at once. The wait for it is no part of the call."""
        return nullcontext()

    async def open(self, options: Options) -> Any:
        """Returns the episode's state."""

    async def run(self, state: Any, arguments: dict[str, Any], options: Options) -> Reply:
        raise NotImplementedError

    async def close(self, state: Any, options: Options) -> float:
        """Returns a last reward."""
        return 0.0

    async def shut_down(self) -> None:
        """At the end of the run."""


def schema_of(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class FunctionTool(Tool):
    """Its schema comes from the signature and the docstring, whose `Args:` describe the parameters."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self._function, name = function, name or function.__name__
        summary, *sections = re.split(r"\n(?=(?:Args|Returns|Raises):)", "\n" + (inspect.getdoc(function) or ""))
        listed = next((section for section in sections if section.startswith("Args:")), "")
        notes = dict(re.findall(r"(?m)^( +\w+)(?: \(.*?\))?: *(.*(?:\n {5,}.*)*)", listed))
        notes = {parameter.strip(): " ".join(note.split()) for parameter, note in notes.items()}
        fields: dict[str, Any] = {}
        try:
            for number, parameter in enumerate(inspect.signature(function, eval_str=True).parameters.values()):
                if parameter.annotation is parameter.empty or parameter.kind.name.startswith(
                    ("VAR", "POSITIONAL_ONLY")
                ):
                    raise TypeError(f"{parameter.name} must be a named parameter with a type")
                default = ... if parameter.default is parameter.empty else parameter.default
                about = pydantic.Field(default, alias=parameter.name, description=notes.get(parameter.name))
                fields[f"field_{number}"] = parameter.annotation, about  # Its own name may be one of pydantic's.
            rules = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = pydantic.create_model(name, __config__=rules, **fields)
            parameters = self._arguments.model_json_schema()
        except (TypeError, NameError, pydantic.PydanticUserError) as error:
            raise ConfigError(f"The tool {name} has no schema: {str(error).splitlines()[0]}.") from None
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)
        del parameters["additionalProperties"]
        self.schema = schema_of(name, summary.strip(), parameters)

    async def run(self, state: Any, arguments: dict[str, Any], options: Options) -> Reply:
        try:
            given = self._arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            raise ValueError(complaint(error)) from None
        named = {str(about.alias): getattr(given, field) for field, about in self._arguments.model_fields.items()}
        return as_reply(await call(self._function, **named))


class ClassTool(Tool):
    """verl's: `create`, `execute`, `calc_reward` and `release`, of which only `execute` is needed."""

    def __init__(self, kind: Callable[..., Any], config: dict[str, Any], schema: dict[str, Any] | None) -> None:
        offered = {"config": config, "tool_schema": schema and _Schema(schema)}
        self._tool = kind(**accepted_by(kind, offered))
        own: Any = schema or getattr(self._tool, "get_openai_tool_schema", lambda: None)()
        if not own or not hasattr(self._tool, "execute"):
            raise ConfigError(f"The tool {kind.__name__} needs an execute method, and a tool_schema in its entry.")
        self.schema = dict(own) if isinstance(own, dict) else own.model_dump(exclude_unset=True, exclude_none=True)
        self._opened = 0

    async def open(self, options: Options) -> Any:
        self._opened += 1
        instance = str(self._opened)
        if not hasattr(self._tool, "create"):
            return instance
        # verl has passed them spread out, and later as one argument. Classes of both kinds are about.
        given = options.get("create_kwargs") or {}
        offered = {**given, "create_kwargs": given, "instance_id": instance}
        made = await call(self._tool.create, **accepted_by(self._tool.create, offered))
        made = made[0] if isinstance(made, tuple) else made
        return instance if made is None else made

    async def run(self, state: Any, arguments: dict[str, Any], options: Options) -> Reply:
        result = await call(self._tool.execute, state, arguments, **options.get("execute_kwargs") or {})
        if not (isinstance(result, tuple) and len(result) == 3):
            return as_reply(result)
        reply = as_reply(result[0])
        return Reply(reply.text, reply.images, float(result[1] or 0), dict(result[2] or {}))

    async def close(self, state: Any, options: Options) -> float:
        try:
            if not hasattr(self._tool, "calc_reward"):
                return 0.0
            return float(await call(self._tool.calc_reward, state, **options.get("calc_reward_kwargs") or {}) or 0)
        finally:
            if hasattr(self._tool, "release"):
                await call(self._tool.release, state, **options.get("release_kwargs") or {})


class _Schema(dict[str, Any]):
    """Classes written for verl read it as a pydantic model."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return _Schema(self[name]) if isinstance(self[name], dict) else self[name]

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dict(self)
