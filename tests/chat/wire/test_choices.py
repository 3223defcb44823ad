"""Reading a sampled turn into a choice."""

from itertools import count

import pytest

from tests.support import call_templates, scripted
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import get_turn_parser
from verl_like.chat.wire.choices import build_choice
from verl_like.chat.wire.types import ChatRequest

CALL = scripted.call("f", text="a")


@pytest.fixture(scope="module")
def read():
    template = ChatTemplate(scripted.byte_tokenizer(), {})

    def read_turn(text, finish_reason="stop", **fields):
        request = ChatRequest(messages=[], tools=[call_templates.schema("f", text="string")], **fields)
        parser, ids = get_turn_parser(template, "hermes"), template.tokenizer.encode(text)
        log_probs = [float("-inf")] * len(ids)
        choice = build_choice(
            template, parser, request, ids, log_probs, finish_reason, template.stop_ids, count().__next__
        )
        assert choice.token_ids == ids
        return choice

    return read_turn


@pytest.mark.parametrize(
    ("text", "stop", "content", "num_calls"),
    [
        ("So 4.\nObservation:", "\nObservation:", "So 4.", 0),
        ("So 4. END.", "END", "So 4. ", 0),  # The last token may go on past the stop string.
        (f"Well.{CALL}\nObservation:", "\nObservation:", "Well.", 1),
        (f"{CALL}\nObservation:", "\nObservation:", "", 1),
        (CALL, "</tool_call>", "", 1),
    ],
)
def test_the_text_ends_before_a_stop_string(read, text, stop, content, num_calls):
    choice = read(text, stop=("never", stop))
    assert (choice.message["content"], choice.stop_string) == (content, stop)
    assert len(choice.message.get("tool_calls", ())) == num_calls
    assert choice.finish_reason == ("tool_calls" if num_calls else "stop")


def test_only_a_stop_token_is_taken_off_the_end(read):
    for text, finish_reason in (("a ", "length"), ("a <|im_end|>", "stop")):
        choice = read(text, finish_reason, stop=("<|im_end|>",))
        assert (choice.message["content"], choice.finish_reason, choice.stop_string) == ("a ", finish_reason, None)
    assert read("<|im_end|>").message == read("", "length").message == {"role": "assistant", "content": ""}


def test_calls_are_numbered_by_the_caller(read):
    calls = read(f"{CALL}{CALL}<|im_end|>").message["tool_calls"]
    function = {"name": "f", "arguments": {"text": "a"}}
    assert calls == [{"id": f"c0000000{number}", "type": "function", "function": function} for number in range(2)]


@pytest.mark.parametrize(
    "bad", [scripted.call("unknown"), scripted.call("f", text=float("nan")), scripted.call("f", text="\ud800")]
)
def test_a_turn_with_a_call_that_a_client_cannot_use_is_text(read, bad):
    choice = read(f"{CALL}{bad}<|im_end|>")
    assert (choice.message, choice.finish_reason) == ({"role": "assistant", "content": CALL + bad}, "stop")


def test_log_probs_are_finite(read):
    assert read("a").logprobs is None
    assert read("a", logprobs=True).logprobs == [{"token": "a", "logprob": -9999, "bytes": [97], "top_logprobs": []}]
