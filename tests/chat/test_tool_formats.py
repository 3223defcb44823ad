"""Every chat template's tool calls are read back in the format that is found from it. The oracle is the template."""

import json
import re

import pytest

from tests.support import call_templates
from tests.support.call_templates import SOURCES, UNREADABLE, Oracle, from_source, one_of_each, schema
from verl_like import ConfigError
from verl_like.chat.tool_calls import TurnParser, resolve_tool_format

TYPES = {
    "text": "string",
    "count": "integer",
    "ratio": "number",
    "exact": "boolean",
    "items": "array",
    "spec": "object",
}
TOOLS = [schema("look_up", **TYPES), schema("get-time.v2")]
ARGUMENTS = [
    {"text": "Paris", "count": -3, "ratio": 0.25, "exact": False},
    {"items": [1, "two", [True, None], {"k": "v, w"}], "spec": {"a b": {"deep": [1e-07, "it's"]}, "empty": {}}},
    {"text": "def f(x):\n    return {x: [1, 2]}\n\nprint(f('a'))"},
    {"text": "naïve 東京 😀", "items": ["é😀"]},
    {"text": 'she said "it\'s", C:\\new\\table'},
    {"text": "", "items": [], "spec": {}},
    {"text": "42"},
    {"text": '{"name": "x", "a": null}'},
    {"text": "  padded\n"},
    {"text": "<b>1 < 2</b> </think> </tool_call>"},
]
FAMILIES = {
    "qwen2_5": "hermes",
    "qwen3_coder_v2": "qwen3_coder",
    "nemotron_3_nano": "qwen3_coder",
    "llama3_1": "llama3_json",
    "mistral_medium_3_5": "mistral",
    "glm4moe": "glm",
    "laguna_v4": "glm",
    "gemma4": "gemma4",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v3",
    "deepseekv4_1_flash": "deepseek_v4",
    "gptoss": "gpt-oss",
    "lfm2_2_5": "lfm2_unescaped",
    "lfm2_2_5_v3": "lfm2",
    "olmo3_instruct": "olmo3",
    "muse_spark": "muse",
    "inkling": "inkling",
    "smollm2": "hermes",
} | {name: tool_format for name, (tool_format, _) in SOURCES.items()}


def read(parser, template, text):
    turn = parser.parse(template.tokenizer.encode(text))
    schemas = {tool["function"]["name"]: tool for tool in TOOLS}
    return turn, [(call.name, call.error or call.coerce_arguments(schemas[call.name])) for call in turn.calls]


@pytest.mark.parametrize("name", one_of_each(*FAMILIES))
def test_what_a_template_writes_for_a_call_is_read_back(name):
    oracle = Oracle(name, TOOLS)
    parser = TurnParser(oracle.template, "auto")
    parser.check()
    assert parser.format_name == FAMILIES.get(name, parser.format_name if oracle.writes_calls else "hermes")
    if not oracle.writes_calls:
        return

    def assert_reads_back(calls, text):
        turn, found = read(parser, oracle.template, text)
        assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True), text
        return turn

    for calls in [*([("look_up", arguments)] for arguments in ARGUMENTS), [("get-time.v2", {})]]:
        text, _ = oracle.generate(oracle.turn(calls))
        assert "look_up" not in assert_reads_back(calls, text).content

    both = [("look_up", ARGUMENTS[0]), ("get-time.v2", {})]
    for fields in ({}, {"content": "One moment."}, {"reasoning_content": "Hmm.", "thinking": "Hmm."}):
        for calls in (both[:1], both):
            text, _ = oracle.generate(oracle.turn(calls, **fields)) or ("", "")
            if calls[-1][0] in text:  # Some templates take one call, or none beside text.
                turn = assert_reads_back(calls, text)
                for words in ("One moment.", "Hmm."):
                    assert (words in turn.content + turn.reasoning) == (words in text)

    text, _ = oracle.generate(oracle.turn(both[:1]))
    [(_, error)] = read(parser, oracle.template, text[: text.index("Paris") + 3])[1]
    assert isinstance(error, str), "A call that breaks off is malformed."


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "glm4_7", "gemma4", "gptoss", "mistral_medium_3_5", "muse_spark", "inkling"]
)
def test_a_call_inside_the_reasoning_does_not_count(name):
    oracle = Oracle(name, TOOLS, enable_thinking=True)
    parser = TurnParser(oracle.template, "auto")
    draft, _ = oracle.generate(oracle.turn([("look_up", {"text": "draft"})]))
    draft = re.split(r"</think>|<\|message_model\|>", draft)[-1].removesuffix("<|end_message|>")
    for reasoning in (f"I could {draft} now.", f"I could {draft[: draft.index('draft')]} now."):
        text, _ = oracle.generate(oracle.turn([("get-time.v2", {})], reasoning_content=reasoning, thinking=reasoning))
        assert "I could" in text and read(parser, oracle.template, text)[1] == [("get-time.v2", {})]
        unfinished = oracle.template.tokenizer.encode(text[: text.index(" now.")])
        assert parser.parse(unfinished, is_cut_short=True).calls == []


def test_a_format_that_cannot_be_read_is_refused_with_an_example():
    template = from_source(UNREADABLE)
    assert resolve_tool_format(template, "auto") == "unknown"
    with pytest.raises(ConfigError, match=r"the chat template of the model, which writes 'RUN probe_tool\\ntext :="):
        TurnParser(template, "auto").check()
    assert "The prompts must teach it" in TurnParser(template, "hermes").describe_mismatch()


def test_a_template_that_fails_on_a_call_keeps_hermes_with_a_warning():
    parser = TurnParser(from_source(call_templates.write("{{ raise_exception('no calls') }}")), "auto")
    assert parser.format_name == "hermes" and "fails on a tool call (no calls)" in parser.describe_mismatch()


def test_a_tokenizers_response_template_reads_a_format_that_is_not_built_in():
    template = from_source(UNREADABLE)
    calls = {
        "open_pattern": r"RUN (?P<name>\S+)\n",
        "close": "OVER",
        "repeats": True,
        "content": "kv-lines",
        "content_args": {"kv_sep": ":=", "value_parser": {"name": "json"}},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"tool_calls": calls, "content": {"close": "<|end|>"}}
    template.tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    parser = TurnParser(template, "auto")
    turn, found = read(parser, template, 'Wait. RUN look_up\ntext := "7"\ncount := 7\nOVER')
    assert (parser.format_name, turn.content) == ("response_template", "Wait.")
    assert found == [("look_up", {"text": "7", "count": 7})]
    assert read(parser, template, "RUN look_up\ntext := {\nOVER")[1] == [("", "it is malformed")]
    assert read(parser, template, "No call.")[0].text == "No call."


@pytest.mark.parametrize(("name", "is_read"), [("deepseekv3_v5", True), ("glm4moe", False)])
def test_the_prompts_may_teach_hermes_where_the_template_shows_the_model_no_tools(name, is_read):
    template, _ = call_templates.load(name)
    text = '<tool_call>{"name": "look_up", "arguments": {"text": "a"}}</tool_call>'
    assert (read(TurnParser(template, "auto"), template, text)[1] == [("look_up", {"text": "a"})]) == is_read
