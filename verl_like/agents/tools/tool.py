"""The tool interface, and the two kinds that users write: a typed function, and a class with per-episode state."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import pydantic

from verl_like.agents.replies import Reply, as_reply
from verl_like.agents.user_code import call_user_code
from verl_like.config.files.documents import describe_validation_error
from verl_like.errors import ConfigError
from verl_like.plugins import filter_kwargs

ToolKwargs = Mapping[str, Any]
"""A row's `extra_info.tools_kwargs` for one tool."""


class Tool:
    """The base class of tools.

    An episode opens a tool before its first call to it, and closes it when the episode ends.
    """

    schema: dict[str, Any]

    @property
    def name(self) -> str:
        """The name by which the policy calls the tool."""
        return self.schema["function"]["name"]

    def acquire_slot(self) -> AbstractAsyncContextManager[Any]:
        """Return a context to hold during a call, which limits concurrency.

        Waiting for it is not part of the call's time.
        """
        return nullcontext()

    async def open(self, tool_kwargs: ToolKwargs) -> Any:
        """Create and return an episode's state."""

    async def run(self, state: Any, arguments: dict[str, Any], tool_kwargs: ToolKwargs) -> Reply:
        """Execute one call. An exception becomes an error reply to the policy."""
        raise NotImplementedError

    async def close(self, state: Any, tool_kwargs: ToolKwargs) -> float:
        """Release an episode's state, and return a final reward."""
        return 0.0

    async def shut_down(self) -> None:
        """Release what all episodes share, at the end of the run."""


def build_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Build a function schema in OpenAI's format."""
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class FunctionTool(Tool):
    """A user's typed function as a tool. A call's arguments are validated against its signature.

    Unless `schema` is given, it comes from the signature and the docstring, whose `Args:` describe the parameters.
    """

    def __init__(self, function: Callable[..., Any], schema: dict[str, Any] | None = None) -> None:
        self._function = function
        name = function.__name__
        summary, descriptions = _parse_docstring(function)
        try:
            self._arguments_model = _build_arguments_model(function, descriptions)
            parameters = self._arguments_model.model_json_schema()
        except (TypeError, NameError, pydantic.PydanticUserError) as error:
            raise ConfigError(f"The tool {name} has no schema: {str(error).splitlines()[0]}.") from None
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)
        del parameters["additionalProperties"]
        self.schema = schema or build_schema(name, summary, parameters)

    async def run(self, state: Any, arguments: dict[str, Any], tool_kwargs: ToolKwargs) -> Reply:
        try:
            validated = self._arguments_model.model_validate(arguments)
        except pydantic.ValidationError as error:
            raise ValueError(describe_validation_error(error)) from None
        kwargs = {
            str(info.alias): getattr(validated, field) for field, info in self._arguments_model.model_fields.items()
        }
        return as_reply(await call_user_code(self._function, **kwargs))


def _parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Split a Google-style docstring into its summary and the description of each parameter."""
    summary, *sections = re.split(r"\n(?=(?:Args|Returns|Raises):)", "\n" + (inspect.getdoc(function) or ""))
    args_section = next((section for section in sections if section.startswith("Args:")), "")
    entries = re.findall(r"(?m)^( +\w+)(?: \(.*?\))?: *(.*(?:\n {5,}.*)*)", args_section)
    return summary.strip(), {name.strip(): " ".join(description.split()) for name, description in entries}


def _build_arguments_model(function: Callable[..., Any], descriptions: dict[str, str]) -> type[pydantic.BaseModel]:
    """Build a pydantic model with a field for each of the function's parameters."""
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(inspect.signature(function, eval_str=True).parameters.values()):
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_named:
            raise TypeError(f"{parameter.name} must be a named parameter with a type")
        default = ... if parameter.default is parameter.empty else parameter.default
        info = pydantic.Field(default, alias=parameter.name, description=descriptions.get(parameter.name))
        fields[f"field_{index}"] = parameter.annotation, info  # The parameter's own name may be one of pydantic's.
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model(function.__name__, __config__=config, **fields)


class ClassTool(Tool):
    """A class with the interface of verl's BaseTool.

    Of `create`, `execute`, `calc_reward` and `release`, only `execute` is required.
    """

    def __init__(self, tool_class: Callable[..., Any], config: dict[str, Any], schema: dict[str, Any] | None) -> None:
        offered = {"config": config, "tool_schema": schema and _SchemaView(schema)}
        self._tool = tool_class(**filter_kwargs(tool_class, offered))
        found: Any = schema or getattr(self._tool, "get_openai_tool_schema", lambda: None)()
        if not found or not hasattr(self._tool, "execute"):
            raise ConfigError(
                f"The tool {tool_class.__name__} needs an execute method, and a tool_schema in its entry."
            )
        self.schema = (
            dict(found) if isinstance(found, dict) else found.model_dump(exclude_unset=True, exclude_none=True)
        )
        self._num_opened = 0

    async def open(self, tool_kwargs: ToolKwargs) -> Any:
        self._num_opened += 1
        instance_id = str(self._num_opened)
        if not hasattr(self._tool, "create"):
            return instance_id
        # Older versions of verl pass them as separate keywords, and newer ones as one argument. Both are offered.
        create_kwargs = tool_kwargs.get("create_kwargs") or {}
        offered = {**create_kwargs, "create_kwargs": create_kwargs, "instance_id": instance_id}
        created = await call_user_code(self._tool.create, **filter_kwargs(self._tool.create, offered))
        created = created[0] if isinstance(created, tuple) else created
        return instance_id if created is None else created

    async def run(self, state: Any, arguments: dict[str, Any], tool_kwargs: ToolKwargs) -> Reply:
        result = await call_user_code(self._tool.execute, state, arguments, **tool_kwargs.get("execute_kwargs") or {})
        if not (isinstance(result, tuple) and len(result) == 3):
            return as_reply(result)
        reply = as_reply(result[0])
        return Reply(reply.text, reply.images, float(result[1] or 0), dict(result[2] or {}))

    async def close(self, state: Any, tool_kwargs: ToolKwargs) -> float:
        try:
            if not hasattr(self._tool, "calc_reward"):
                return 0.0
            return float(
                await call_user_code(self._tool.calc_reward, state, **tool_kwargs.get("calc_reward_kwargs") or {}) or 0
            )
        finally:
            if hasattr(self._tool, "release"):
                await call_user_code(self._tool.release, state, **tool_kwargs.get("release_kwargs") or {})


class _SchemaView(dict[str, Any]):
    """A schema dict with attribute access, since classes written for verl read it as a pydantic model."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return _SchemaView(self[name]) if isinstance(self[name], dict) else self[name]

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dict(self)
