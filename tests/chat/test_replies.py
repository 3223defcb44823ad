"""What is appended between two sampled turns is what the chat template writes there, rendered whole."""

import re

import pytest

from tests.support import call_templates
from tests.support.call_templates import QUESTION, Oracle, one_of_each, schema
from verl_like.chat.messages import to_content_parts
from verl_like.chat.replies import ReplyEncoder

TOOLS = [schema("search", text="string"), schema("fetch", text="string")]
SAMPLED = {"role": "assistant", "content": "<|channel|>final<|message|>Text that a template may refuse or cut."}
FAMILIES = (
    *("qwen3", "llama3_1", "mistral_medium_3_5", "mistral_list", "glm4moe", "gemma4", "gemma3", "deepseekv3"),
    *("deepseekv3_v3", "gptoss", "olmo3_instruct", "inkling", "kimi", "smollm2"),
)


def encode(template, history, replies, stop, encoder=None):
    stop_id = template.tokenizer.convert_tokens_to_ids(stop)
    return (encoder or ReplyEncoder(template)).encode(history, replies, stop_id, TOOLS)


class Episode:
    """Keeps the conversation in full for the oracle, and as an agent records it for the encoder."""

    def __init__(self, name):
        self.oracle = Oracle(name, TOOLS)
        self.encoder = ReplyEncoder(self.oracle.template)
        self.whole, self.recorded = [QUESTION], [QUESTION]

    def render(self, messages, add_generation_prompt=True):
        text = self.oracle.render(messages, add_generation_prompt)
        if QUESTION["content"] in (text or ""):
            return text
        return self.oracle.render(list(map(to_content_parts, messages)), add_generation_prompt)  # A vision model's.

    def check(self, turn, last_words, replies, as_rendered=None):
        """Compare the encoder with the template, after a turn whose last words of its own are given."""
        ending = self.render([*self.whole, turn], False).rpartition(last_words)[2]
        self.whole += [turn, *(as_rendered or replies)]
        after = self.render(self.whole).rpartition(last_words)[2]
        gap = after.partition(replies[0]["content"])[0]
        stops = "|".join(map(re.escape, self.oracle.stops))
        if stop := re.search(stops, gap):
            sampled, expected = stop[0], after[stop.end() :]
        elif ending == "<|return|>":
            sampled, expected = ending, after.removeprefix("<|end|>")
        else:
            sampled, expected = self.oracle.stops[0], after.removeprefix(ending)
        self.recorded.append(SAMPLED)
        ids = encode(self.oracle.template, self.recorded, replies, sampled, self.encoder)
        assert self.oracle.template.tokenizer.decode(ids) == expected
        self.recorded += replies

    def call(self, *tools):
        number = len(self.whole)
        words = f"words{number}"
        replies = [
            {"role": "tool", "name": tool, "tool_call_id": self.oracle.call_id(tool, at), "content": f"Found {at}."}
            for at, tool in enumerate(tools, number)
        ]
        turn = {"role": "assistant", "content": words}
        if self.oracle.writes_calls:
            calls = [(tool, {"text": words}) for tool in tools]
            turn = self.oracle.turn(calls, number)
            turn = turn if self.render([QUESTION, turn], False) else self.oracle.turn(calls[:1], number)
        has_tool_role = replies[0]["content"] in (self.render([*self.whole, turn, *replies]) or "")
        assert self.encoder.tool_role == ("tool" if has_tool_role else "user")
        if has_tool_role:
            return self.check(turn, words, replies)
        replies = [{"role": "user", "content": reply["content"]} for reply in replies]
        joined = [{"role": "user", "content": "\n\n".join(reply["content"] for reply in replies)}]
        return self.check(turn, words, replies, None if self.render([*self.whole, turn, *replies]) else joined)


@pytest.mark.parametrize("name", one_of_each(*FAMILIES))
def test_an_episode_goes_on_as_the_template_renders_it(name):
    episode = Episode(name)
    episode.encoder.check()
    episode.call("search")
    episode.call("fetch", "search")
    episode.check({"role": "assistant", "content": "It is 4."}, "It is 4.", [{"role": "user", "content": "Sure?"}])
    episode.call("fetch")


@pytest.mark.parametrize(
    ("name", "role", "sampled", "start"),
    [
        ("qwen2_5", "user", "<|endoftext|>", "\n<|im_start|>user"),
        ("qwen2_5", "tool", "</tool_call>", "<|im_end|>\n<|im_start|>user"),
        ("llama3_1", "tool", "<|eom_id|>", "<|start_header_id|>ipython"),
        ("olmo3_instruct", "user", "<|endoftext|>", "\n<|im_start|>user"),
        ("glm4moe", "tool", "<|user|>", "<|observation|>\n<tool_response>"),
        ("glm4moe", "user", "<|endoftext|>", "<|user|>\nOK"),
        ("glm4moe_training", "user", "<|observation|>", "<|user|>\nOK"),
        ("gemma4", "tool", "<turn|>", "<|tool_response>response:search"),
        ("gemma4", "tool", "<tool_call|>", "<|tool_response>response:search"),
    ],
)
def test_another_stop_token_stands_for_the_templates_unless_that_names_the_next_role(name, role, sampled, start):
    template, _ = call_templates.load(name)
    reply = {"role": role, "content": "OK"} | (
        {"name": "search", "tool_call_id": "c00000000"} if role == "tool" else {}
    )
    assert template.tokenizer.decode(encode(template, [QUESTION, SAMPLED], [reply], sampled)).startswith(start)


def test_a_template_that_leaves_later_turns_out_is_refused():
    template = call_templates.from_source("{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="leaves the assistant's turns out"):
        ReplyEncoder(template).check()
