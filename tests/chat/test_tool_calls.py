"""Parsing tool calls in each format."""

import pytest

from verl_like.chat.tool_calls import parse_tool_calls, strip_tool_calls

SCHEMA = {"function": {"parameters": {"properties": {"text": {"type": "string"}, "times": {"type": "integer"}}}}}
JSON_CALL = '{"name": "echo", "arguments": {"text": "7", "times": 2}}'
XML_CALL = "<function=echo><parameter=text>\n7\n</parameter><parameter=times>\n2\n</parameter></function>"
CALLS = {
    "hermes": f"<tool_call>{JSON_CALL}</tool_call>",
    "qwen3": f"<tool_call>{JSON_CALL}</tool_call>",
    "qwen3_coder": f"<tool_call>{XML_CALL}</tool_call>",
    "llama3_json": f"<|python_tag|>{JSON_CALL}",
}


@pytest.mark.parametrize("tool_format", CALLS)
def test_a_call_is_parsed_with_the_types_of_its_schema_and_stripped_from_the_text(tool_format):
    response = f"Let me see. {CALLS[tool_format]}"
    [call] = parse_tool_calls(response, tool_format)
    assert (call.name, call.error, call.coerce_arguments(SCHEMA)) == ("echo", None, {"text": "7", "times": 2})
    assert strip_tool_calls(response, tool_format) == "Let me see."


@pytest.mark.parametrize("tool_format", CALLS)
def test_other_json_and_a_call_inside_the_reasoning_are_no_calls(tool_format):
    assert parse_tool_calls('The set {"a": 1} is no call.', tool_format) == []
    assert parse_tool_calls(f"<think>{CALLS[tool_format]}</think>No.", tool_format) == []
