"""The loss mask under every chat template that TRL ships. The oracle is the template itself, rendered turn by turn.

`pytest tests/chat/test_template_sweep.py --exhaustive -s` prints the counts that docs/templates.md gives.
"""

import json
import re
from collections import Counter, defaultdict
from itertools import groupby

import pytest

from tests.support import templates
from tests.support.matrices import only
from verl_like.chat.loss_mask import mask_assistant_turns
from verl_like.chat.template import ChatTemplate

pytestmark = pytest.mark.skipif(not templates.NAMES, reason="TRL is not installed")

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Zürich"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def thinking(reasoning, text):
    return assistant(text, reasoning_content=reasoning, thinking=reasoning, reasoning=reasoning)


CONVERSATIONS = {
    "single turn": [user("Name a fruit."), assistant("It is a pear.")],
    "multi-turn": [user("Name a fruit."), assistant("It is a pear."), user("Another one?"), assistant("Then figs.")],
    "system": [{"role": "system", "content": "Be brief."}, user("Name a fruit."), assistant("It is a pear.")],
    "reasoning in the content": [
        *(user("Six times seven?"), assistant("<think>\nSix sevens, hmm.\n</think>\n\nIt is 42.")),
        *(user("Plus one?"), assistant("<think>\nCount upward.\n</think>\n\nThen 43.")),
    ],
    "reasoning in a field": [
        *(user("Six times seven?"), thinking("Six sevens, hmm.", "It is 42.")),
        *(user("Plus one?"), thinking("Count upward.", "Then 43.")),
    ],
    "tools": [
        user("Will it rain?"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "name": "forecast", "tool_call_id": "abcdefghi", "content": "Drizzle expected."},
        assistant("It will."),
    ],
}


def as_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_json_arguments(message, content=""):
    if "tool_calls" not in message:
        return message
    function = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"], ensure_ascii=False)}
    return assistant(content, tool_calls=[CALL | {"function": function}])


# Transformers leaves it to the caller to know which of these a template reads.
FORMS = [dict, as_parts, with_json_arguments, lambda message: with_json_arguments(message, None)]


def words_of(message):
    """The texts of a message that no template changes."""
    texts = re.split(r"\s*</?think>\s*", message["content"])
    return [text for text in texts if text] + (["Zürich"] if "tool_calls" in message else [])


def find_form(tokenizer, messages, tools):
    """Return the messages in the form in which the template writes them all, or None if it has none."""
    for form in FORMS:
        try:
            text = tokenizer.apply_chat_template(list(map(form, messages)), tools, tokenize=False)
            first = tokenizer.apply_chat_template([form(messages[0]), *map(form, messages[1:2])], tools, tokenize=False)
        except Exception:
            continue
        if all(words_of(message)[-1] in first + text for message in messages):
            return list(map(form, messages))
    return None


def trained_spans(sequences):
    """Return the context and the tokens of each trained span."""
    spans = []
    for token_ids, mask in sequences:
        for is_trained, run in groupby(range(len(mask)), mask.__getitem__):
            if is_trained:
                positions = list(run)
                spans.append((token_ids[: positions[0]], token_ids[positions[0] : positions[-1] + 1]))
    return spans


def check_turns(name, messages, tools, **options):
    """Assert that each turn is trained by the rule. Raises ValueError if the conversation is refused."""
    template = templates.template(name, **options)
    tokenizer, stop_tokens = template.tokenizer, templates.stop_tokens(name)
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    spans = trained_spans(mask_assistant_turns(template, messages[: turns[0]], messages[turns[0] :], tools or ()))
    given = find_form(tokenizer, messages, tools)
    assert given, "the template leaves out a message, and the conversation was not refused"
    any_stop = re.compile("|".join(map(re.escape, stop_tokens)))

    for index, (context_ids, token_ids) in zip(turns, spans, strict=True):
        prompt, whole = (
            tokenizer.apply_chat_template(given[:end], tools, tokenize=False, add_generation_prompt=add, **options)
            for end, add in ((index, True), (index + 1, False))
        )
        assert context_ids == tokenizer.encode(prompt, add_special_tokens=False)
        text, own = tokenizer.decode(token_ids), words_of(messages[index])
        assert tokenizer.decode(token_ids[-1]) in stop_tokens and len(any_stop.findall(text)) == 1
        rest = whole.removeprefix(prompt)
        if rest != whole and all(word in rest for word in own) and (stop := any_stop.search(rest)):
            assert text == rest[: stop.end()]
            continue

        # The template does not write this turn as it is generated, so it vouches only for the parts.
        reasoning = messages[index].get("reasoning_content")
        if reasoning and (reasoning in whole[whole.rindex(words_of(messages[index - 1])[-1]) :]):
            own = [reasoning, *own]
        assert re.search(".*".join(map(re.escape, own)), text, re.DOTALL)
        assert not any(word in text for message in messages[:index] for word in words_of(message))
        after_answer = any_stop.split(whole.rpartition(own[-1])[2])[0]
        assert any_stop.sub("", text.rpartition(own[-1])[2]) == after_answer
        generated = prompt.rpartition(words_of(messages[index - 1])[-1])[2] + text.rpartition(own[-1])[0]
        assert generated.count("<think>") <= generated.count("</think>") <= 1
        if name.startswith("glm"):
            assert text.endswith("<|observation|>" if "tool_calls" in messages[index] else "<|user|>")


def judge(name, kind):
    messages, tools = CONVERSATIONS[kind], TOOLS if kind == "tools" else None
    try:
        check_turns(name, messages, tools)
    except ValueError as error:
        assert "the chat template of" in str(error)
        if switch := re.search(r"apply_chat_template_kwargs\.(\w+)=true", str(error)):
            check_turns(name, messages, tools, **{switch[1]: True})
            return "refused, and right with thinking on"
        assert not find_form(templates.tokenizer(name), messages, tools), f"refused for no reason: {error}"
        return "refused, as the template cannot write it"
    return "right"


ONE_OF_EACH_KIND = ["deepseek_r1_distill", "deepseekv3", "gemma4_v10", "glm4_7", "gptoss", "llama3_1_v2", "llava_next"]
ONE_OF_EACH_KIND += ["mistral_large_4", "olmo3_think", "phi3", "qwen3", "qwen3_5_nothink", "nemotron_3_nano"]


@pytest.mark.parametrize("name", only(ONE_OF_EACH_KIND, templates.NAMES) if templates.NAMES else [])
def test_each_conversation_is_trained_by_the_rule_or_refused_with_its_cause(name):
    assert [judge(name, kind) for kind in CONVERSATIONS][:2] == ["right", "right"]


@pytest.mark.exhaustive
def test_at_least_95_percent_of_the_templates_are_right_in_all_that_they_can_write():
    outcomes = defaultdict(dict)
    for name in templates.NAMES:
        for kind in CONVERSATIONS:
            outcomes[kind][name] = judge(name, kind)
    for kind, by_name in outcomes.items():
        print(kind, dict(Counter(by_name.values())))
    refused = {name for by_name in outcomes.values() for name, outcome in by_name.items() if "thinking" in outcome}
    print(f"{len(templates.NAMES) - len(refused)} of {len(templates.NAMES)}; not {', '.join(sorted(refused))}")
    assert len(refused) <= 0.05 * len(templates.NAMES)


@pytest.mark.parametrize("name", only(ONE_OF_EACH_KIND, templates.NAMES) if templates.NAMES else [])
def test_a_base_model_stops_where_the_family_does_and_nowhere_else(name):
    tokenizer = templates.build_tokenizer(templates.source(name), "<|base|>")
    template = ChatTemplate(tokenizer, {})
    stop_tokens = set(tokenizer.convert_ids_to_tokens(list(template.stop_ids)))
    assert stop_tokens <= {"<|base|>", *templates.stop_tokens(name)}
    assert templates.template(name).stop_ids == set(
        templates.tokenizer(name).convert_tokens_to_ids(templates.stop_tokens(name))
    )
    messages = CONVERSATIONS["single turn"]
    [(token_ids, _)] = mask_assistant_turns(template, messages[:1], messages[1:], ())
    is_in_template = "eos_token" in templates.source(name) and tokenizer.decode(token_ids[-1]) == "<|base|>"
    assert tokenizer.decode(token_ids[-1]) in templates.stop_tokens(name) or is_in_template
