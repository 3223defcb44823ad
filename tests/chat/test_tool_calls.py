"""Parsing tool calls as models write them, which is not always as their templates do."""

import pytest

from verl_like.chat.tool_calls import ToolCall
from verl_like.chat.tool_calls.formats import FORMATS
from verl_like.config.sections.agents import CALL_FORMATS

SCHEMA = {"function": {"parameters": {"properties": {"text": {"type": "string"}, "times": {"type": "integer"}}}}}
JSON_CALL = '{"name": "echo", "arguments": {"text": "7", "times": 2}}'
XML_CALL = "<function=echo><parameter=text>\n7\n</parameter><parameter=times>\n2\n</parameter></function>"
CALLS = {
    "hermes": f"<tool_call>{JSON_CALL}</tool_call>",
    "qwen3": f"<tool_call>{JSON_CALL}</tool_call>",
    "qwen3_coder": f"<tool_call>{XML_CALL}</tool_call>",
    "llama3_json": f"<|python_tag|>{JSON_CALL}",
}


def parse_tool_calls(text, tool_format):
    return FORMATS[tool_format].parse(text).calls


@pytest.mark.parametrize("tool_format", CALLS)
def test_a_call_is_parsed_with_the_types_of_its_schema_and_stripped_from_the_text(tool_format):
    response = f"Let me see. {CALLS[tool_format]}"
    [call] = parse_tool_calls(response, tool_format)
    assert (call.name, call.error, call.coerce_arguments(SCHEMA)) == ("echo", None, {"text": "7", "times": 2})
    assert FORMATS[tool_format].parse(response).content == "Let me see."


@pytest.mark.parametrize("tool_format", CALLS)
def test_other_json_and_a_call_inside_the_reasoning_are_no_calls(tool_format):
    assert parse_tool_calls('The set {"a": 1} is no call.', tool_format) == []
    assert parse_tool_calls(f"<think>{CALLS[tool_format]}</think>No.", tool_format) == []


def test_the_key_names_every_format_and_all_of_verls():
    assert list(CALL_FORMATS) == list(FORMATS)
    assert {"hermes", "gpt-oss", "qwen3_coder", "glm", "seed", "minimax", "kimi", "gemma4", "deepseek_v4"} < {*FORMATS}


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("gpt-oss", '<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{"text": "7", "times": 2}'),
        ("gpt-oss", '<|channel|>analysis to=functions.echo code<|message|>{"text": "7", "times": 2}<|call|>'),
        ("llama3_json", '<|python_tag|>echo.call(text="7", times=2)'),
        ("llama3_json", '<think>Hm.</think>\n{"type": "function", "function": ' + JSON_CALL + "}"),
        ("llama3_json", "<|python_start|>Let me see.<|python_end|>" + JSON_CALL),
        ("gemma4", '<|tool_call>call:echo{ text: "7", times: 2 }'),
        ("pythonic", "[echo(text='\\x37', times=2,)]"),
        ("hermes", f"I will use <tool_call> tags.</think><tool_call>{JSON_CALL}</tool_call><think>Done.</think>"),
        ("qwen3_coder", f"<tool_call><function=no><parameter=a></think><tool_call>{XML_CALL}</tool_call>"),
    ],
)
def test_a_models_own_variant_is_read(tool_format, text):
    [call] = parse_tool_calls(text, tool_format)
    assert (call.name, call.error, call.coerce_arguments(SCHEMA)) == ("echo", None, {"text": "7", "times": 2})


@pytest.mark.parametrize(
    ("tool_format", "broken", "whole"),
    [
        ("hermes", '<tool_call>{"name": "echo, "arguments": {}}</tool_call>', CALLS["hermes"]),
        ("qwen3_coder", "<tool_call><function=echo><parameter=text>7</tool_call>", CALLS["qwen3_coder"]),
        ("glm", "<tool_call>echo<arg_key>text</arg_key>7</tool_call>", "<tool_call>echo</tool_call>"),
        ("glm", CALLS["hermes"], "<tool_call>echo</tool_call>"),
        ("mistral", "[TOOL_CALLS]echo[ARGS][1]", "[TOOL_CALLS]echo[ARGS]{}"),
        ("gemma4", "<|tool_call>call:echo{text:seven}<tool_call|>", "<|tool_call>call:echo{}<tool_call|>"),
        ("olmo3", "<function_calls>echo(7)</function_calls>", "<function_calls>echo()</function_calls>"),
    ],
)
def test_a_malformed_call_has_an_error_and_spares_the_next(tool_format, broken, whole):
    first, second = parse_tool_calls(broken + whole, tool_format)
    assert first.error and (second.name, second.error) == ("echo", None)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "string"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Point"}, "{'x': (1, True)}", {"x": [1, True]}),
        ({"type": "integer"}, "seven", "seven"),
        (True, "7", 7),
    ],
)
def test_an_argument_written_as_text_gets_the_type_of_its_schema(schema, text, value):
    tool = {"function": {"parameters": {"properties": {"a": schema}}}}
    assert ToolCall("f", {"a": text}, has_text_arguments=True).coerce_arguments(tool) == {"a": value}


@pytest.mark.parametrize(
    ("tool_format", "opening", "filler"),
    [
        ("hermes", "<tool_call>", "["),
        ("hermes", "", "<tool_call></think>"),
        ("qwen3_coder", "<tool_call><function=f>", "<parameter="),
        ("gemma4", "<|tool_call>call:f", "{a:"),
        ("lfm2_unescaped", "<|tool_call_start|>[f(a='", "', "),
        ("mistral", "[TOOL_CALLS]f[ARGS]", "9"),
    ],
)
def test_a_huge_degenerate_response_makes_no_valid_call(tool_format, opening, filler):
    assert all(call.error for call in parse_tool_calls(opening + filler * 100_000, tool_format))
