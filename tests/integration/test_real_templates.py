"""Runs and `check` on models with real chat templates and tokenizers' real habits, through the public names."""

import re
from itertools import pairwise

import pytest
import torch
import transformers
from tokenizers import processors

from tests.support import templates
from tests.support.runs import row, write_lines
from verl_like import UserError, load_config
from verl_like.preflight.check import check

pytestmark = pytest.mark.skipif(not templates.NAMES, reason="TRL is not installed")

# As Mistral's third template does.
SYSTEM_BEFORE_LAST_USER = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}</s>"
    "{% endif %}{% endfor %}"
)
SEES_TAGS = "def compute_score(solution_str, **_):\n    return float(solution_str == '<think>3</think>4')\n"


def save_model(path, tokenizer, writes=None, **changes):
    """Save a tiny model. With `writes`, it follows each token there by the next, whatever came before."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape | ids | changes))
    if writes:
        token_ids = tokenizer.encode(writes, add_special_tokens=False)
        with torch.no_grad():
            for weight in model.parameters():
                weight.fill_(weight.ndim == 1)
            for place, (token, following) in enumerate(pairwise(token_ids)):
                model.model.embed_tokens.weight[token, place] = 1
                model.lm_head.weight[following, place] = 20
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def messages(*texts, first=()):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [*first, *turns]


def use(run, tokenizer, rows, *more, **model):
    run.model = save_model(run.directory.with_name("model"), tokenizer, **model)
    file = write_lines(run.directory.with_name("rows.jsonl"), rows)
    return [f"data.train_files={file}", "data.train_batch_size=1", *more]


def report(run, tokenizer, rows, *more, **model):
    """Return what `check` prints, with the lines that it quotes joined again."""
    lines = check(load_config(run.overrides(*use(run, tokenizer, rows, *more, **model))))
    return "\n".join(re.sub(r"^  \| ?", "", line) for line in lines)


@pytest.mark.parametrize(
    ("name", "conversation", "expected"),
    [
        ("glm4moe", messages("Hi", "Yes."), "<|assistant|>[[\n<think></think>\nYes.<|user|>]]"),
        (
            "deepseek_r1_distill",
            messages("Hi", "<think>Six sevens.</think>It is 42."),
            "<think>\n[[Six sevens.</think>It is 42.<｜end▁of▁sentence｜>]]",
        ),
        (
            "phi3_5",
            messages("Hi", "Yes.", first=[{"role": "developer", "content": "Be brief."}]),
            "Be brief.",
        ),
    ],
)
def test_check_shows_what_is_trained(run, name, conversation, expected):
    assert expected in report(run, templates.tokenizer(name), [{"messages": conversation}], "algorithm=sft")


def test_the_system_prompt_is_where_generation_has_it(run):
    conversation = messages("Name a fruit.", "Pear.", first=[{"role": "system", "content": "Be brief."}])
    tokenizer = templates.build_tokenizer(SYSTEM_BEFORE_LAST_USER, "</s>")
    shown = report(run, tokenizer, [{"messages": conversation}], "algorithm=sft")
    assert "\n[INST] Be brief. Name a fruit.[/INST][[ Pear.</s>]]\n" in shown


@pytest.mark.parametrize(
    ("name", "expected", "tool_format"),
    [
        ("qwen2_5", '{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>]]', "hermes"),
        ("qwen3_5_think", "<parameter=x>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>]]", "qwen3"),
    ],
)
def test_a_call_from_openais_logs_is_trained_as_the_model_writes_it(run, name, expected, tool_format):
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    conversation = [*messages("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    shown = report(run, templates.tokenizer(name), [{"messages": conversation}], "algorithm=sft")
    assert expected in shown and re.search(r"Stop tokens: .*<\|im_end\|>", shown)
    assert re.search(rf"Tool format: {tool_format}\w* \(from the chat template\)", shown)


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_row_is_rendered_with_its_own_template_arguments(run, algorithm):
    def shown(**columns):
        record = {"messages": messages("Hi", "Yes.")} if algorithm == "sft" else row("Hi")
        return report(run, templates.tokenizer("qwen3"), [record | columns], f"algorithm={algorithm}")

    switched_off = "assistant\n<think>\n\n</think>\n\n"
    assert switched_off in shown(enable_thinking=False) and switched_off not in shown(enable_thinking=True)


def test_a_refusal_names_the_template_and_the_row(run):
    rows = [{"messages": messages("Hi", answer)} for answer in ("Yes.", "<think>Hm.</think>Yes.")]
    with pytest.raises(UserError, match=r"rows.jsonl, row 1 .*chat template of \S*model .*enable_thinking=true"):
        report(run, templates.tokenizer("qwen3_5_nothink"), rows, "algorithm=sft")


def test_a_base_model_and_its_export_stop_at_the_end_of_the_templates_turn(run, tmp_path):
    tokenizer = templates.build_tokenizer(templates.source("smollm2"), templates.END_OF_TEXT)
    rows = [row("Hi") | {"completion": messages("", "ok")[1:]}]
    settings = use(run, tokenizer, rows, "actor.optim.lr=1e-6", writes="\nok<|im_end|>ab")
    expected = tokenizer.encode("ok<|im_end|>")
    assert run.train(*settings).samples(1)[0]["response_ids"] == expected

    run.directory = tmp_path / "sft"
    exported = transformers.AutoModelForCausalLM.from_pretrained(
        run.train(*settings, "algorithm=sft").directory / "final_model"
    )
    prompt = tokenizer.apply_chat_template(messages("Hi"), add_generation_prompt=True, return_tensors="pt")
    assert exported.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :].tolist() == expected


def test_a_tokenizer_that_appends_eos_puts_none_after_a_prompt_and_one_after_an_answer(run):
    tokenizer = templates.build_tokenizer(None, "</s>")
    appends_eos = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", tokenizer.eos_token_id)])
    tokenizer.backend_tokenizer.post_processor = appends_eos
    rows = [row("") | {"prompt": "2+3=", "completion": "5"}]
    assert "\n2+3=\n" in report(run, tokenizer, rows)
    assert "\n2+3=[[5</s>]]\n" in report(run, tokenizer, rows, "algorithm=sft")


def test_a_reward_function_sees_special_tokens_but_those_that_end_a_turn(run, tmp_path):
    (reward := tmp_path / "reward.py").write_text(SEES_TAGS)
    tokenizer = templates.build_tokenizer(templates.source("smollm2"), "<|im_end|>", ["<think>", "</think>"])
    settings = use(run, tokenizer, [row("Hi")], writes="\n<think>3</think>4<|im_end|>")
    run.train(*settings, f"reward.custom_reward_function.path={reward}")
    assert run.samples(1)[0]["output"] == "<think>3</think>4" and "<|im_start|>" not in run.samples(1)[0]["input"]
    assert run.samples(1)[0]["score"] == 1
    run.directory = tmp_path / "skipping"
    assert run.train(*settings, "reward.skip_special_tokens=true").samples(1)[0]["output"] == "34"


def test_a_pair_that_is_identical_within_the_length_limit_is_dropped_and_counted(run, caplog):
    rows = [{"prompt": "q", "chosen": text + "a", "rejected": text + "b"} for text in ("", "x" * 20)]
    rows.append({"prompt": "q", "chosen": "a", "rejected": "a"})
    settings = ["algorithm=dpo", "data.max_length=10", "data.truncation=right"]
    shown = report(run, templates.build_tokenizer(None, "</s>"), rows, *settings)
    assert "1 training prompts, 2 rows dropped (2 as identical pairs)" in shown
    assert "Dropped 2 of 3 rows: chosen and rejected are identical" in caplog.text


def test_a_preference_over_turns_that_the_template_rewrites_is_refused(run):
    chosen, rejected = (messages("Hi", f"<think>Hm.</think>{answer}", "And?", "So.") for answer in ("Yes.", "No."))
    with pytest.raises(UserError, match=r"row 0 .*rewrites the earlier ones"):
        report(run, templates.tokenizer("qwen3"), [{"chosen": chosen, "rejected": rejected}], "algorithm=dpo")


def test_a_reward_model_reads_a_conversation_as_the_template_renders_it_whole(run):
    chosen, rejected = (messages("Hi", f"<think>Hm.</think>{answer}", "And?", "So.") for answer in ("Yes.", "No."))
    tokenizer = templates.tokenizer("qwen3")
    shown = report(run, tokenizer, [{"chosen": chosen, "rejected": rejected}], "algorithm=rm")
    assert tokenizer.apply_chat_template(chosen, tokenize=False) in shown.replace("[[", "").replace("]]", "")


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_token_that_the_model_has_no_embedding_for_is_found_first(run, algorithm):
    tokenizer = templates.tokenizer("smollm2")
    tokenizer.add_tokens(["<added>"])
    rows = [row(text) | {"completion": messages("", "ok")[1:]} for text in ("Hi", "an <added> token")]
    with pytest.raises(UserError, match=r"row 1 .*'<added>'.*resize_token_embeddings"):
        report(run, tokenizer, rows, f"algorithm={algorithm}", vocab_size=len(tokenizer) - 1)
