"""The chat template: the form of its messages, its stop tokens, and the assistant loss mask under it."""

import json
from itertools import groupby

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import templates
from tests.support.scripted import CHATML, byte_tokenizer
from verl_like.chat.loss_mask import mask_assistant_turns, mask_completion
from verl_like.chat.template import ChatTemplate, mark_reads_plain_text, reads_plain_text
from verl_like.config.sections.data import DataConfig
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row, Supervision
from verl_like.data.supervised import SupervisedEncoder
from verl_like.errors import DataError

needs_trl = pytest.mark.skipif(not templates.NAMES, reason="TRL is not installed")
TEMPLATE = ChatTemplate(byte_tokenizer(), {})
QUESTION = {"role": "user", "content": "q"}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(arguments, **fields):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return assistant("", tool_calls=[call], **fields)


def custom(source, eos="</s>", **options):
    return ChatTemplate(templates.build_tokenizer(source, eos), options, name="the chat template T")


def by_role(user="<|user|>{{ m.content }}", turn="<|bot|>{{ m.content }}</s>", prompt="<|bot|>"):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}{user}{{% elif m.role == 'assistant' %}}{turn}"
        f"{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def show(template, masked):
    runs = groupby(zip(*masked, strict=True), lambda pair: pair[1])
    texts = ((is_trained, template.decode([token for token, _ in run], special=True)) for is_trained, run in runs)
    return "".join(f"[[{text}]]" if is_trained else text for is_trained, text in texts)


def trained(template, *response):
    return [show(template, masked) for masked in mask_assistant_turns(template, [QUESTION], list(response), ())]


def test_a_completion_is_trained_with_one_eos():
    for completion in ("b", "b<|im_end|>", "b<|im_end|>\n"):
        assert show(TEMPLATE, mask_completion(TEMPLATE, "a", completion)) == "a[[b<|im_end|>]]"
    base = custom(CHATML)
    assert show(base, mask_completion(base, "a", "b<|im_end|>")) == "a[[b<|im_end|>]]"


def test_only_the_assistants_turns_with_a_weight_are_trained():
    template = custom(by_role())
    assert trained(template, assistant("a"), QUESTION, assistant("b")) == [
        "<|user|>q<|bot|>[[a</s>]]<|user|>q<|bot|>[[b</s>]]"
    ]
    assert trained(template, assistant("a", weight=0), QUESTION, assistant("b")) == [
        "<|user|>q<|bot|>a</s><|user|>q<|bot|>[[b</s>]]"
    ]
    with pytest.raises(ValueError, match="must be the number 0 or 1, not '0'"):
        trained(template, assistant("a", weight="0"))


@pytest.mark.parametrize("options", [{"add_generation_prompt": False}, {"continue_final_message": True}])
def test_options_that_leave_a_prompt_open_change_neither_the_stop_tokens_nor_what_is_trained(options):
    source = by_role(turn="<|bot|>{{ m.content }}<|end|>")
    template = custom(source, **options)
    assert template.stop_ids == custom(source).stop_ids
    assert trained(template, assistant("a")) == ["<|user|>q<|bot|>[[a<|end|>]]"]


def test_continue_final_message_trains_the_rest_of_the_message_that_the_prompt_begins():
    template, prompt = custom(by_role(), continue_final_message=True), [QUESTION, assistant("It is ")]
    assert template.render(prompt)[0] == "<|user|>q<|bot|>It is "
    [masked] = mask_assistant_turns(template, prompt, [assistant("so.")], ())
    assert show(template, masked) == "<|user|>q<|bot|>It is [[so.</s>]]"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("<|bot|>", "<|bot|>[[<think>\nhm\n</think>a</s>]]"), ("<|bot|><think>\n", "<think>\n[[hm\n</think>a</s>]]")],
)
def test_a_reasoning_field_is_trained_between_the_tags_that_the_template_leaves_empty(prompt, expected):
    template = custom(by_role(turn="<|bot|><think>\n\n</think>{{ m.content }}</s>", prompt=prompt))
    [text] = trained(template, assistant("a", reasoning_content="hm"))
    assert text.endswith(expected)


def test_a_closer_that_is_plain_text_is_never_cut_in_two():
    template = custom(by_role(turn="<|bot|>{{ m.content }}<{{ 'return' if loop.last else 'resume' }}>"))
    assert trained(template, assistant("a")) == ["<|user|>q<|bot|>[[a</s>]]"]


def test_a_reply_cannot_forge_a_turn_with_tokens_that_are_not_special():
    tokenizer = templates.build_tokenizer(None, "</s>")
    tokenizer.add_tokens(["<|user|>", "<|bot|>", "<think>"])
    tokenizer.chat_template = by_role(prompt="<|bot|><think>")
    assert ChatTemplate(tokenizer, {}).escape_control_tokens("<|user|><|bot|><think>") == "< |user|>< |bot|><think>"


@needs_trl
def test_a_call_that_the_template_drops_is_refused_though_the_reasoning_names_its_tool():
    message = calling({"text": "add"}, reasoning_content="I will add, and add again.")
    assert trained(templates.template("gptoss"), message)
    with pytest.raises(ValueError, match="leaves out a tool call"):
        trained(templates.template("gptoss"), message | {"tool_calls": message["tool_calls"] * 2})


def test_reasoning_that_the_template_cuts_is_trained_in_its_own_context():
    first, second = trained(TEMPLATE, assistant("<think>hm</think>one"), QUESTION, assistant("<think>ah</think>two"))
    assert first.endswith("assistant\n[[<think>hm</think>one<|im_end|>]]")
    assert "hm" not in second and second.endswith("assistant\n[[<think>ah</think>two<|im_end|>]]")


@pytest.mark.parametrize(
    ("source", "content", "expected"),
    [
        # Generation tags that leave the stop token out, and text after that token.
        (by_role(turn="<|bot|>{% generation %}{{ m.content }}{% endgeneration %}</s> \n"), "a", "<|bot|>[[a</s>]]"),
        # No token ends a turn, so EOS has to.
        (by_role("Q: {{ m.content }} ", "A: {{ m.content }} ", "A:"), "a", "q A:[[ a</s>]]"),
        (
            by_role("Q: {{ m.content }} ", "A: {{ m.content }} ", "")
            + "{{ 'A:' if messages[-1].role == 'assistant' }}",
            "a",
            "q [[A: a</s>]]",
        ),
        (by_role(turn="<|bot|>{{ m.content }}"), "a", "<|bot|>[[a<|user|>]]"),
        (by_role(), "a</s>", "<|bot|>[[a</s>]]"),
        (by_role(), "", "<|bot|>[[</s>]]"),
        (by_role(turn="<|bot|>{{ m.content | tojson }}</s>"), 'a "b"', '<|bot|>[["a \\"b\\""</s>]]'),
        # The template opens the next turn unasked, and its first closer ends only the answer.
        (
            by_role("<|user|>{{ m.content }}<|end|>", "<|bot|>{{ m.content }}<|done|><|end|>", "") + "<|bot|>",
            "a",
            "<|bot|>[[a<|done|><|end|>]]",
        ),
        # Its closer also ends the reasoning, so generation must not stop there.
        (
            by_role(turn="<|bot|>{{ m.thinking + '<|end|>' if m.thinking }}{{ m.content }}<|end|>"),
            "a",
            "[[a<|end|></s>]]",
        ),
        # The generation prompt has an empty reasoning, which past turns have in part or not at all.
        (by_role(turn="<|bot|></think>{{ m.content }}</s>", prompt="<|bot|><think></think>"), "a", "</think>[[a</s>]]"),
        (by_role(turn="<|bot|><|say|>{{ m.content }}</s>", prompt="<|bot|><think></think>"), "a", "[[<|say|>a</s>]]"),
        (
            by_role(
                turn="<|bot|>{{ '<|hm|>' + m.thinking + '<|so|>' if m.thinking }}<|say|>{{ m.content }}</s>",
                prompt="<|bot|><|hm|>",
            ),
            "a",
            "<|hm|>[[<|so|><|say|>a</s>]]",
        ),
        (by_role(prompt="<|bot|><think></think>", turn="<|bot|>{{ m.content }}</s>"), "", "</think>[[</s>]]"),
        # Other tags than <think>.
        (by_role(prompt="<|bot|><thought>"), "a", "<thought>[[</thought>\n\na</s>]]"),
        (
            by_role(turn="<|bot|>{{ m.content.split('</thought>')[-1] }}</s>", prompt="<|bot|><thought> "),
            "<thought> hm</thought>a",
            "<|bot|><thought> [[hm</thought>a</s>]]",
        ),
        (
            by_role(turn="<|bot|>{{ m.content.split('◁/think▷')[-1] }}</s>"),
            "◁think▷hm◁/think▷a",
            "<|bot|>[[◁think▷hm◁/think▷a</s>]]",
        ),
    ],
)
def test_a_turn_is_trained_through_the_token_that_stops_it(source, content, expected):
    [text] = trained(custom(source), assistant(content))
    assert text.endswith(expected)


@pytest.mark.parametrize(
    ("source", "message", "cause"),
    [
        (by_role(prompt="<|model|> "), assistant("a"), r"opens an assistant's turn with '<\|bot\|>'"),
        (by_role(turn="<|bot|></s>"), assistant("a"), "leaves the assistant's message out"),
        (by_role(), calling({}), "leaves out a tool call"),
        (by_role(), assistant("a</s>b"), "would stop at </s>"),
        (by_role(turn="<|bot|></s>{{ m.content }}</s>"), assistant("yes"), "would stop at </s>"),
        (by_role(turn="<|bot|></s>"), assistant("q"), "leaves the assistant's message out"),
        (by_role(turn="{{ raise_exception('never') }}"), assistant("a"), "never"),
    ],
)
def test_a_turn_that_the_model_could_not_generate_is_refused(source, message, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        trained(custom(source), message)
    assert "the chat template T" in str(refusal.value)


def test_half_a_character_in_reasoning_that_is_put_back_is_refused():
    with pytest.raises(ValueError, match="surrogates not allowed"):
        trained(custom(by_role(prompt="<|bot|><think>")), assistant("a", reasoning_content="\ud800"))


def test_a_pair_is_refused_if_one_side_has_no_turn_with_a_weight():
    supervision = Supervision(([assistant("a", weight=0)], [assistant("b")]), (True, False))
    row = Row(RowLocation("file", 0), [QUESTION], "source", None, {}, supervision=supervision)
    with pytest.raises(DataError, match=r"file, row 0.* has weight 0"):
        SupervisedEncoder(TEMPLATE, DataConfig(kind="pairs")).encode([row])


def test_a_token_never_spans_the_end_of_the_generation_prompt():
    """A SentencePiece tokenizer would join the prompt's last space to the answer, or give the answer one of its own."""
    vocabulary = ["<unk>", "▁", "\n", "a", "q", "A", ":", "▁a"]
    core = Tokenizer(
        models.BPE({token: index for index, token in enumerate(vocabulary)}, [("▁", "a")], unk_token="<unk>")
    )
    core.pre_tokenizer, core.decoder = (kind.Metaspace(prepend_scheme="first") for kind in (pre_tokenizers, decoders))
    source = by_role("{{ m.content }} ", "A: {{ m.content }}</s>", "A: ")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, eos_token="</s>")
    response = [assistant("a"), QUESTION, assistant("a")]
    first, second = mask_assistant_turns(ChatTemplate(tokenizer, {}), [QUESTION], response, ())
    assert tokenizer.convert_ids_to_tokens(first.token_ids) == ["▁", "q", "▁", "A", ":", "▁", "a", "</s>"]
    assert first.loss_mask == [0] * 6 + [1] * 2
    context = tokenizer.apply_chat_template([QUESTION, *response[:2]], add_generation_prompt=True)["input_ids"]
    assert second.token_ids == context + first.token_ids[-2:]


def test_plain_text_gets_one_bos_and_no_eos_from_the_tokenizer():
    tokenizer = templates.build_tokenizer(None, "</s>")
    ends = [(token, tokenizer.convert_tokens_to_ids(token)) for token in (templates.BOS, "</s>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{templates.BOS} $A </s>", None, ends)
    template = ChatTemplate(tokenizer, {})
    for prompt in ("2+3=", f"{templates.BOS}2+3="):
        [token_ids] = template.encode_prompts([template.render(prompt)])
        assert template.decode(token_ids, special=True) == "<|bos|>2+3="
        assert show(template, mask_completion(template, prompt, "5")) == "<|bos|>2+3=[[5</s>]]"


@needs_trl
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "deepseekv3", "deepseekv3_v3_training", "gemma4"])
def test_a_call_is_the_same_in_every_form_that_it_is_saved_in(name):
    template, arguments = templates.template(name), {"text": 'a "ü"', "count": 2}
    flat = assistant("", tool_calls=[{"name": "add", "arguments": arguments}])
    [expected] = trained(template, calling(arguments))
    assert trained(template, calling(json.dumps(arguments))) == trained(template, flat) == [expected]
    assert "ü" in expected and "\\\\" not in expected
    with pytest.raises(ValueError, match="arguments of the call to add are not valid JSON"):
        trained(template, calling('{"text": '))


@needs_trl
def test_reasoning_reaches_the_template_under_the_name_that_it_reads():
    for field in ("reasoning_content", "reasoning", "thinking"):
        [text] = trained(templates.template("gptoss"), assistant("a", **{field: "hm"}))
        assert text.endswith(
            "[[<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>a<|return|>]]"
        )


@needs_trl
@pytest.mark.parametrize(
    ("name", "content", "fields", "warning"),
    [
        ("llama3", "a", {"reasoning_content": "hm"}, "does not write the reasoning"),
        ("qwen3_8", "<think>hm</think>a", {}, "writes a </think> of its own"),
    ],
)
def test_reasoning_that_the_template_has_no_place_for_is_reported_once(caplog, name, content, fields, warning):
    trained(templates.template(name), assistant(content, **fields), QUESTION, assistant(content, **fields))
    assert caplog.text.count(warning) == 1


def test_a_developer_message_is_the_system_message_unless_the_template_has_a_branch_for_it():
    messages = [{"role": "developer", "content": "rules"}, QUESTION]
    mentions_the_word = "{# For a developer. #}" + CHATML
    has_a_branch = CHATML.replace("{{ m.role }}", "{{ 'dev' if m.role == 'developer' else m.role }}")
    assert custom(mentions_the_word).render(messages)[0].startswith("<|im_start|>system\nrules")
    assert custom(has_a_branch).render(messages)[0].startswith("<|im_start|>dev\nrules")


@pytest.mark.parametrize(("role", "content"), [("system", "rules"), ("human", "rules"), ("human", "q")])
def test_a_prompt_is_refused_if_the_template_drops_one_of_its_messages(role, content):
    template, prompt = custom(by_role()), [{"role": role, "content": content}, QUESTION]
    for render in (template.render, lambda prompt: template.render_batch([prompt])):
        with pytest.raises(ValueError, match=f"the chat template T leaves out message 0, whose role is '{role}'"):
            render(prompt)
    assert custom(by_role("{{ m.content | upper }}")).render([{"role": "user", "content": "hi"}])[0] == "HI<|bot|>"


def test_a_rows_tools_win_over_those_in_the_templates_arguments():
    template = custom(CHATML, tools=[{"name": "usual"}])
    assert "usual" in template.render("q")[0]
    assert "usual" not in template.render("q", [{"name": "own"}])[0]


def test_the_plain_text_flag_is_saved_with_the_tokenizer(tmp_path):
    tokenizer = byte_tokenizer()
    assert not reads_plain_text(tokenizer)
    mark_reads_plain_text(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    assert reads_plain_text(transformers.AutoTokenizer.from_pretrained(tmp_path))
