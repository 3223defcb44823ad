"""The chat template, and the assistant loss mask under it."""

from itertools import compress

import transformers

from tests.support.scripted import CHATML, byte_tokenizer
from verl_like.chat.loss_mask import mask_assistant_turns, mask_by_generation_tags, mask_completion
from verl_like.chat.template import ChatTemplate, mark_reads_plain_text, reads_plain_text

TEMPLATE = ChatTemplate(byte_tokenizer(), {})
PROMPT = [{"role": "user", "content": "q"}]


def two_turns(**first):
    return [
        {"role": "assistant", "content": "one"} | first,
        {"role": "user", "content": "more"},
        {"role": "assistant", "content": "two"},
    ]


def decode_trained(masked):
    return TEMPLATE.decode(list(compress(*masked)), special=True)


def test_a_completion_is_trained_with_one_eos():
    for completion in ("b", "b<|im_end|>"):
        assert decode_trained(mask_completion(TEMPLATE, "a", completion)) == "b<|im_end|>"


def test_only_the_assistants_turns_with_a_weight_are_trained():
    [both] = mask_assistant_turns(TEMPLATE, PROMPT, two_turns(), (), may_split=True)
    [second] = mask_assistant_turns(TEMPLATE, PROMPT, two_turns(weight=0), (), may_split=True)
    assert (decode_trained(both), decode_trained(second)) == ("one<|im_end|>\ntwo<|im_end|>\n", "two<|im_end|>\n")


def test_a_turn_that_the_template_later_rewrites_gets_its_own_sequence():
    source = CHATML.replace("m.content.split", "m.content if loop.last else m.content.split")
    template, turns = ChatTemplate(byte_tokenizer(source), {}), two_turns(content="<think>hm</think>one")
    split = mask_assistant_turns(template, PROMPT, turns, (), may_split=True)
    assert list(map(decode_trained, split)) == ["<think>hm</think>one<|im_end|>\n", "two<|im_end|>\n"]
    [whole] = mask_assistant_turns(template, PROMPT, turns, (), may_split=False)
    assert whole.token_ids == split[1].token_ids and decode_trained(whole).startswith("one")


def test_generation_tags_give_the_mask_where_the_template_has_them():
    source = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    messages = [*PROMPT, *two_turns()]
    assert decode_trained(mask_by_generation_tags(ChatTemplate(byte_tokenizer(source), {}), messages, ())) == "onetwo"
    assert mask_by_generation_tags(TEMPLATE, messages, ()) is None


def test_replies_do_not_repeat_the_stop_token_that_was_sampled():
    reply_ids = TEMPLATE.encode_replies([{"role": "tool", "content": "7"}], [TEMPLATE.tokenizer.eos_token_id])
    assert TEMPLATE.decode(reply_ids, special=True) == "\n<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n"


def test_the_plain_text_flag_is_saved_with_the_tokenizer(tmp_path):
    tokenizer = byte_tokenizer()
    assert not reads_plain_text(tokenizer)
    mark_reads_plain_text(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    assert reads_plain_text(transformers.AutoTokenizer.from_pretrained(tmp_path))
