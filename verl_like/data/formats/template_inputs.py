"""What a row gives the chat template beside its messages: tool schemas, and keyword arguments."""

from contextlib import suppress
from typing import Any

from verl_like.chat.messages import Messages, ToolSchemas
from verl_like.data.formats.values import Record, get_dict, is_empty, parse_flag, parse_json

# The keywords of JSON Schema that hold data, in which null is a value.
_DATA_KEYWORDS = ("default", "const", "enum", "example", "examples")
_NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
# The arguments of apply_chat_template that are not variables of the template.
_RESERVED_OPTIONS = (
    *("conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


def read_tools(record: Record) -> ToolSchemas:
    """Read `tools`, or else OpenAI's older `functions`, or else the tools among `chat_template_kwargs`."""
    if record.keys().isdisjoint(("tools", "functions", "chat_template_kwargs")):
        return ()
    if not is_empty(record.get("tools")):
        return parse_tools(record["tools"], "tools")
    if _holds_schemas(functions := record.get("functions")):
        return wrap_functions(parse_tools(functions, "functions"))
    if tools := get_dict(record, "chat_template_kwargs").get("tools"):
        return parse_tools(tools, "chat_template_kwargs.tools")
    return ()


def parse_tools(value: Any, column: str) -> ToolSchemas:
    """Validate a list of schemas. What is in a JSON string stays exactly as it is."""
    tools = parse_json(value, column) or []
    if isinstance(tools, list) and not isinstance(value, str):
        tools = [parse_json(tool, column) if isinstance(tool, str) else _drop_empty_keywords(tool) for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"{column} must be a list of schemas, not {value!r:.60}.")
    return tools


def wrap_functions(tools: ToolSchemas) -> ToolSchemas:
    """Put each bare function into the object that chat templates expect."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def drop_foreign_arguments(messages: Messages, written_tools: Any) -> None:
    """Remove, in place, the null arguments that came from other tools when JSON was exported from Arrow.

    Such an argument is told from a null that was meant by being null among its tool's `properties` too.
    """
    if not isinstance(written_tools, list):
        return
    foreign = {}
    for tool in written_tools:
        with suppress(AttributeError, KeyError, TypeError):
            function = tool.get("function") or tool
            properties = function["parameters"]["properties"]
            foreign[function["name"]] = {name for name, schema in properties.items() if schema is None}
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call.get("function", call)
        if isinstance(arguments := function.get("arguments"), dict) and (names := foreign.get(function["name"])):
            function["arguments"] = {
                key: value for key, value in arguments.items() if value is not None or key not in names
            }


def read_template_options(record: Record) -> dict[str, Any]:
    """Read TRL's `chat_template_kwargs` and verl's `enable_thinking`."""
    if "chat_template_kwargs" not in record and "enable_thinking" not in record:
        return {}
    options = {name: value for name, value in get_dict(record, "chat_template_kwargs").items() if value is not None}
    options.pop("tools", None)
    if reserved := next((name for name in options if name in _RESERVED_OPTIONS), None):
        raise ValueError(f"chat_template_kwargs.{reserved} is the run's to set, and not a row's. Remove it.")
    written = [
        value for value in (record.get("enable_thinking"), options.get("enable_thinking")) if not is_empty(value)
    ]
    if len(flags := {parse_flag(value, "enable_thinking") for value in written}) > 1:
        raise ValueError("enable_thinking and chat_template_kwargs.enable_thinking differ. Remove one.")
    return options | {"enable_thinking": flags.pop()} if flags else options


def _holds_schemas(value: Any) -> bool:
    """Tell OpenAI's `functions` from a column of that name in a dataset of code."""
    if isinstance(value, str):
        return value.lstrip().startswith("[") and '"parameters"' in value
    return isinstance(value, list) and any(isinstance(entry, dict) and "parameters" in entry for entry in value)


def _drop_empty_keywords(schema: Any, holds_names: bool = False) -> Any:
    """Remove the nulls that mean nothing in a schema. JSON that was exported from Arrow is full of them."""
    if isinstance(schema, list):
        return list(map(_drop_empty_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _DATA_KEYWORDS and not holds_names:
            kept[key] = value
        elif value is not None:
            kept[key] = _drop_empty_keywords(value, key in _NAMED_SCHEMA_KEYWORDS and not holds_names)
    return kept
