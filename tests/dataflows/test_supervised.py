"""SFT, DPO, KTO and reward models, against TRL's trainers on the same model and rows."""

import pandas as pd
import pytest
import torch
import transformers

from tests.support import matrices, oracle, tiny
from tests.support.judges import drop_control_tokens
from tests.support.runs import KEEP_GRADIENT, Run, read_lines, write_lines
from verl_like import UserError, load_config
from verl_like.config.sections.data import DataConfig
from verl_like.data.location import RowLocation
from verl_like.data.supervised_formats import parse_supervised_row
from verl_like.preflight.check import check
from verl_like.sampling.inputs import read_inputs

TEXTS = [("a cat", " purrs", " is a very loud bird"), ("the ox", " pulls carts", " no"), ("hens", " lay", " swim far")]
TEXTS += [("blue whale", " sings to the deep", " is small"), ("an emu", " runs", " flies"), ("yak", " is hairy", " b")]
MARKED = tiny.chat_template("{% generation %}{{ m['content'] }}</s>{% endgeneration %}")


def chat_messages(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def assistant_turn(text):
    return chat_messages(text, first="assistant")


ROW_FORMATS = {
    "text": lambda p, a, b: {"text": p + a},
    "plain": lambda p, a, b: {"prompt": p, "completion": a, "label": len(p) != 6},
    "chat": lambda p, a, b: {"prompt": chat_messages(p), "completion": assistant_turn(a), "label": len(p) != 6},
    "messages": lambda p, a, b: {"messages": chat_messages(p, a, "and", b)},
    "plain pair": lambda p, a, b: {"prompt": p, "chosen": a, "rejected": b},
    "implicit plain pair": lambda p, a, b: {"chosen": p + a, "rejected": p + b},
    "chat pair": lambda p, a, b: {
        "prompt": chat_messages(p),
        "chosen": assistant_turn(a),
        "rejected": assistant_turn(b),
    },
    "implicit chat pair": lambda p, a, b: {
        "chosen": chat_messages(p, a),
        "rejected": chat_messages(p, b),
        "margin": len(b) / 10,
    },
}


@pytest.fixture
def chat(run, model_path):
    run.model = model_path("llama", template=tiny.chat_template())
    return run


def settings(run, algorithm, rows):
    file = write_lines(run.directory.with_name("rows.jsonl"), rows)
    common = [f"data.train_batch_size={len(rows)}", "data.shuffle=false", "actor.optim.lr=3e-3", "trainer.test_freq=1"]
    common.append("reward.custom_reward_function.path=null")
    return [f"algorithm={algorithm}", f"data.train_files={file}", f"data.val_files={file}", *common]


def trl_loss(algorithm, path, reference, rows, directory, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    name = "Reward" if algorithm == "rm" else algorithm.upper()
    loader = transformers.AutoModelForSequenceClassification.from_pretrained if algorithm == "rm" else oracle.load
    model, data = loader(path), datasets.Dataset.from_list(rows)
    sizes = {f"per_device_{split}_batch_size": len(rows) for split in ("train", "eval")}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(str(directory), **plain, **sizes, **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=transformers.AutoTokenizer.from_pretrained(path),
        **({"ref_model": oracle.load(reference)} if algorithm in ("dpo", "kto") else {}),
    )
    loss = trainer.compute_loss(model.eval(), next(iter(trainer.get_eval_dataloader())))
    return loss.item(), oracle.gradient(model, loss), {name: v[0] for name, v in trainer._metrics["eval"].items() if v}


@pytest.mark.parametrize(
    ("algorithm", "row_format", "ours", "theirs"),
    [
        ("sft", "text", [], {}),
        ("sft", "plain", [], {}),
        matrices.more("sft", "chat", [], {}),
        ("sft", "messages", [], {"assistant_only_loss": True}),
        ("dpo", "plain pair", [], {}),
        ("dpo", "implicit plain pair", ["dpo_beta=0.5", "dpo.loss_type=ipo"], {"beta": 0.5, "loss_type": "ipo"}),
        matrices.more("dpo", "implicit chat pair", [], {}),
        (
            "dpo",
            "chat pair",
            ["dpo.loss_type=robust", "dpo.label_smoothing=0.2"],
            {"loss_type": "robust", "label_smoothing": 0.2},
        ),
        ("kto", "plain", ["kto.undesirable_weight=2"], {"undesirable_weight": 2.0}),
        ("kto", "chat", ["kto.desirable_weight=3", "kto.beta=0.3"], {"desirable_weight": 3.0, "beta": 0.3}),
        ("rm", "plain pair", ["rm.center_rewards_coefficient=0.1"], {"center_rewards_coefficient": 0.1}),
        ("rm", "implicit chat pair", [], {}),
    ],
)
def test_the_loss_and_its_gradient_are_trls_in_any_split(
    chat, model_path, tmp_path, algorithm, row_format, ours, theirs
):
    rows = [ROW_FORMATS[row_format](*texts) for texts in TEXTS]
    overrides = [*settings(chat, algorithm, rows), *(f"algorithm.{each}" for each in ours), *KEEP_GRADIENT]
    chat.train(
        *overrides, "trainer.total_training_steps=2", "trainer.save_freq=1", "actor.ppo_max_token_len_per_gpu=30"
    )
    path = chat.role(1) / "huggingface"  # One step from the reference, and from a head of zeros.
    if row_format == "messages":  # TRL needs markers where we do not.
        (path / "chat_template.jinja").write_text(MARKED)
    loss, gradient, metrics = trl_loss(algorithm, path, chat.model, rows, tmp_path / "trl", **theirs)
    assert chat.metrics[2]["train/loss"] == pytest.approx(loss, abs=1e-4) == chat.metrics[1]["validation/loss"]
    oracle.assert_same_gradient(oracle.saved_gradient(chat.role(2), gradient), gradient)
    accuracy = {"sft": "mean_token_accuracy", "dpo": "rewards/accuracies", "rm": "accuracy"}.get(algorithm)
    if accuracy:
        name = "token_accuracy" if algorithm == "sft" else "preference_accuracy"
        assert chat.metrics[2][f"train/{name}"] == pytest.approx(metrics[accuracy], abs=1e-5)
    else:
        assert chat.metrics[2]["train/kl_baseline"] == pytest.approx(metrics["kl"], abs=1e-4)
        assert metrics["kl"] > 0 or row_format == "plain"  # There it is clamped.


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("algorithm", "row_format", "split"),
    [
        ("dpo", "chat pair", "pipeline"),
        ("sft", "chat", "tensor"),
        ("rm", "chat pair", "tensor"),
    ],
)
def test_megatron_trains_on_supervised_data_as_fsdp_does(chat, tmp_path, algorithm, row_format, split):
    overrides = [
        *settings(chat, algorithm, [ROW_FORMATS[row_format](*texts) for texts in TEXTS]),
        "trainer.total_training_steps=2",
    ]
    expected = Run(tmp_path / "fsdp", chat.model, chat.device).train(*overrides).metrics[2]
    megatron = ["actor.strategy=megatron", f"actor.megatron.{split}_model_parallel_size=2"]
    found = chat.train(*overrides, *megatron, "trainer.launcher=ray", "trainer.n_gpus_per_node=2").metrics[2]
    for name in [*(name for name in expected if name.startswith("validation/")), "train/loss", "actor/grad_norm"]:
        assert found[name] == pytest.approx(expected[name], rel=2e-3, abs=1e-4), name


def test_label_smoothing_mixes_in_the_swapped_pair(chat):
    rows = [ROW_FORMATS["plain pair"](*TEXTS[0])]
    chat.train(*settings(chat, "dpo", rows), "algorithm.dpo.label_smoothing=0.2")
    chance = torch.tensor(chat.metrics[1]["validation/rewards_margins"]).sigmoid()
    expected = torch.nn.functional.binary_cross_entropy(chance, torch.tensor(0.8))
    assert chance > 0.55 and chat.metrics[1]["validation/loss"] == pytest.approx(expected.item(), abs=1e-5)


def trained_text(run, rows, *more, algorithm="sft"):
    """Return each sequence of the first row, with the tokens under the loss mask in capitals."""
    inputs = read_inputs(load_config(run.overrides(*settings(run, algorithm, rows), *more)))
    return [
        "".join(
            (str.upper if trained else str)(inputs.template.decode([token], special=True))
            for token, trained in zip(each.token_ids, bytes(each.prompt_length) + each.mask, strict=True)
        )
        for each in inputs.val_prompts[0].sequences
    ]


def test_only_the_assistants_turns_are_trained(chat):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    messages = [
        *chat_messages("hi"),
        call,
        {"role": "tool", "content": "six"},
        *chat_messages("oops", "no", "six", "ok", first="assistant"),
    ]
    messages[3]["weight"] = 0
    template = "{% for t in tools %}{{ t.name }}{% endfor %}" + tiny.chat_template(
        "{% for c in m.tool_calls %}call {{ c.function.name }}{% endfor %}{{ m['content'] }}</s>"
    )
    (file := chat.directory.with_name("template.jinja")).write_text(template)
    row = {"messages": messages, "tools": '[{"name": "add"}]'}
    assert trained_text(chat, [row], f"model.custom_chat_template={file}") == [
        "add<s><user>hi<bot>CALL ADD</S><user>six<bot>oops</s><user>no<bot>SIX</S>"
    ]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            "{{ m['content'] if loop.last else m['content'].split(' so ')[-1] }}</s>",
            ["<s><user>q<bot>HM SO A</S>", "<s><user>q<bot>a</s><user>r<bot>UH SO B</S>"],
        ),
        (
            "{% generation %}{{ m['content'] }}{% endgeneration %}</s>",
            ["<s><user>q<bot>HM SO A</S><user>r<bot>UH SO B</S>"],
        ),
    ],
)
def test_a_template_that_rewrites_or_marks_its_turns(run, model_path, turn, expected):
    run.model = model_path("llama", template=tiny.chat_template(turn))
    assert trained_text(run, [{"messages": chat_messages("q", "hm so a", "r", "uh so b")}]) == expected


def test_verls_parquet_and_its_keys(chat, tmp_path):
    pd.DataFrame([{"extra_info": {"question": "why", "answer": "so"}}]).to_parquet(file := tmp_path / "sft.parquet")
    keys = ["data.prompt_key=extra_info", "data.response_key=extra_info", "+data.prompt_dict_keys=['question']"]
    keys += ["+data.response_dict_keys=['answer']", f"data.train_files={file}", f"data.val_files={file}"]
    assert trained_text(chat, [{}], *keys) == ["<s><user>why<bot>SO</S>"]
    config = load_config(["model.partial_pretrain=m", "optim.lr=1e-4", "data.multiturn.enable=true"], "sft_trainer")
    assert (config.model.path, config.actor.optim.lr, config.data.kind) == ("m", 1e-4, "completions")


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ("right", ["<s>abcdeXY", "<s>abcdeZ</S>"]),
        ("left", ["bcdeXYZ</S>", "bcdeZ</S>"]),
        ("middle", ["<s>adeXYZ</S>", "<s>adeZ</S>"]),
    ],
)
def test_both_sequences_of_a_long_pair_keep_the_same_prompt(chat, cut, expected):
    rows = [{"prompt": "abcde", "chosen": "xyz", "rejected": "z"}]
    assert trained_text(chat, rows, "data.max_length=8", f"data.truncation={cut}", algorithm="dpo") == expected


@pytest.mark.parametrize(("written", "margin"), [("0.5", 0.5), (float("nan"), 0), (None, 0)])
def test_a_margin_may_be_a_string_or_missing(written, margin):
    record = {"prompt": "a", "chosen": "b", "rejected": "c", "margin": written}
    assert parse_supervised_row(RowLocation("file", 0), record, DataConfig(kind="pairs")).supervision.margin == margin


@pytest.mark.parametrize(
    ("algorithm", "row", "more", "message"),
    [
        ("sft", {"question": "a"}, [], r"row 1 .*has the columns question, and needs messages"),
        ("sft", {"messages": chat_messages("alone")}, [], "row 1 .*no assistant's message"),
        ("sft", {"text": "a" * 40}, ["data.max_length=30"], "row 1 .*42 tokens, more than data.max_length=30"),
        ("dpo", {"prompt": "a", "chosen": "b"}, [], "row 1 .*needs chosen and rejected"),
        ("rm", {"prompt": "a", "chosen": "b", "rejected": "c", "margin": "n/a"}, [], "row 1 .*margin must be a number"),
        ("kto", {"prompt": "a", "completion": "b", "label": "maybe"}, [], "row 1 .*label must be true or false"),
        ("dpo", None, ["actor.use_kl_loss=true"], "dpo cannot use actor.use_kl_loss"),
        ("kto", None, ["actor.ppo_mini_batch_size=1"], "baseline"),
        ("grpo", None, ["data.response_key=completion"], "Add algorithm=sft"),
    ],
)
def test_a_mistake_names_its_row_or_key(chat, algorithm, row, more, message):
    good = {"prompt": "a", "completion": "b", "label": "True", "chosen": "c", "rejected": "d"}
    with pytest.raises(UserError, match=message):
        chat.train(*settings(chat, algorithm, [good, row or good]), *more)


def test_check_shows_the_loss_mask(chat):
    report = "\n".join(
        check(load_config(chat.overrides(*settings(chat, "sft", [{"messages": chat_messages("q", "a")}]))))
    )
    assert "<s><user>q<bot>[[a</s>]]" in report and "Engine" not in report
    assert report.count("Warning") == 1 and "1 of 1 validation prompts" in report


def test_sft_resumes_exactly_and_shows_samples(chat, tmp_path):
    rows = [ROW_FORMATS["chat"](*texts) for texts in TEXTS]
    overrides = [*settings(chat, "sft", rows), "data.shuffle=true", "data.train_batch_size=4", "trainer.test_freq=3"]
    overrides += [
        "trainer.val_samples.enable=true",
        "trainer.val_samples.prompts=2",
        "trainer.val_samples.max_tokens=5",
    ]
    unbroken = Run(tmp_path / "unbroken", chat.model, chat.device).train(*overrides, "trainer.total_training_steps=3")
    chat.train(*overrides).train(*overrides, "trainer.total_training_steps=3")
    assert (
        chat.metrics[3]["validation/loss"]
        == unbroken.metrics[3]["validation/loss"]
        < chat.metrics[0]["validation/loss"]
    )
    model, tokenizer = oracle.load(chat.directory / "final_model"), tiny.tokenizer(tiny.chat_template())
    for line in (shown := read_lines(chat.directory / "validation_samples/3.jsonl")):
        prompt = tokenizer.apply_chat_template(
            chat_messages(line["question"]), add_generation_prompt=True, return_tensors="pt"
        )
        greedy = model.generate(**prompt, max_new_tokens=5, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert line["output"] == tokenizer.decode(greedy, skip_special_tokens=True)
    assert len(shown) == 2


@pytest.mark.parametrize(("row_format", "more"), [("chat pair", []), ("plain pair", ["model.lora_rank=4"])])
def test_a_trained_reward_model_scores_an_rl_run(chat, tmp_path, row_format, more):
    chat.train(
        *settings(chat, "rm", [ROW_FORMATS[row_format](*texts) for texts in TEXTS]),
        "trainer.total_training_steps=3",
        *more,
    )
    assert chat.metrics[3]["validation/preference_accuracy"] > 0.8
    final = chat.directory / "final_model"
    rl = Run(tmp_path / "rl", chat.model, chat.device)
    rl.train("reward.reward_model.enable=true", f"reward.reward_model.model_path={final}", "reward.style=model")
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_pretrained(final),
        tiny.tokenizer(tiny.chat_template()),
    )
    for sample in rl.samples(1):
        answer = drop_control_tokens(sample["output"])
        chatted = tokenizer.apply_chat_template(chat_messages(sample["input"], answer))
        read = chatted if row_format == "chat pair" else tokenizer(f"{sample['input']}{answer}</s>")
        assert sample["score"] == pytest.approx(model(torch.tensor([read["input_ids"]])).logits.item(), abs=1e-4)
