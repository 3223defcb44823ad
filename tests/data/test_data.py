"""Reading, validating and tokenizing datasets."""

import json
import logging
import os
import re

import pandas
import pytest

from tests.support import tiny
from tests.support.runs import WORDS, row, write_lines
from verl_like.chat.template import ChatTemplate
from verl_like.cli import main
from verl_like.config.sections.data import DataConfig
from verl_like.data.dataset import PromptDataset
from verl_like.data.generated import arithmetic
from verl_like.data.prompts import PromptEncoder
from verl_like.data.rows import read_rows
from verl_like.errors import DataError
from verl_like.models.loading import ModelSource
from verl_like.sampling import inputs
from verl_like.sampling.prompt_order import PromptOrder

TOKENIZER = tiny.tokenizer()


def encode_files(*files, tokenizer=TOKENIZER, **settings):
    config = DataConfig(**settings)
    return [
        list(prompt.token_ids)
        for prompt in PromptDataset(
            read_rows(map(str, files)),
            PromptEncoder(ChatTemplate(tokenizer, config.apply_chat_template_kwargs), config),
        )
    ]


def apply_template(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_text_and_json_prompts_give_the_tokens_of_the_message_list(tmp_path):
    messages = row("cat")["prompt"]
    forms = [messages, "cat", json.dumps(messages), [{"role": "user", "content": [{"type": "text", "text": "cat"}]}]]
    assert (
        encode_files(write_lines(tmp_path / "d.jsonl", [{"prompt": form} for form in forms]))
        == [apply_template(messages)] * 4
    )


def test_text_that_only_starts_like_json_stays_text(tmp_path):
    assert (
        read_rows([str(write_lines(tmp_path / "d.jsonl", [{"prompt": "[1, 2] sorted?"}]))])[0].prompt
        == "[1, 2] sorted?"
    )


def test_json_strings_are_parsed_and_missing_extra_info_is_empty(tmp_path):
    rows = [row("a", reward_model='{"ground_truth": 7}', extra_info='{"k": 1}'), row("a", extra_info=None), row("a")]
    read = read_rows([str(write_lines(tmp_path / "d.jsonl", rows))])
    assert [(r.ground_truth, r.extra_info) for r in read] == [(7, {"k": 1}), ("a", {}), ("a", {})]


def test_parquet_from_pandas_brings_no_foreign_keys(tmp_path):
    prompts = [[{"role": "user", "content": "cat"}], [{"role": "user", "content": "dog", "name": "bo"}]]
    pandas.DataFrame({"prompt": prompts}).to_parquet(tmp_path / "d.parquet")
    pandas.read_parquet(tmp_path / "d.parquet").to_parquet(tmp_path / "again.parquet")
    assert encode_files(tmp_path / "again.parquet") == [apply_template(messages) for messages in prompts]


def test_files_whose_columns_differ_in_type_both_load(tmp_path):
    pandas.DataFrame([row("a", extra_info={"index": 1})]).to_parquet(tmp_path / "one.parquet")
    other = {"prompt": "b", "reward_model": {"ground_truth": 2}, "extra_info": {"index": "x"}}
    pandas.DataFrame([other]).to_parquet(tmp_path / "two.parquet")
    rows = read_rows([str(tmp_path / "one.parquet"), str(tmp_path / "two.parquet")])
    assert [(r.ground_truth, r.extra_info["index"]) for r in rows] == [("a", 1), (2, "x")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("layout", ["\n", "\r\n", "\r", "\r\n \r\n", "array"])
def test_encodings_and_line_ends_give_the_same_rows(tmp_path, encoding, layout):
    texts = ["caf\u00e9", "one\u2028line", "\u732b"]
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    text = f"[\n{','.join(lines)}\n]" if layout == "array" else layout.join(["", *lines, ""])
    (tmp_path / "d.json").write_bytes(text.encode(encoding))
    assert [r.prompt for r in read_rows([str(tmp_path / "d.json")])] == texts


GOOD = json.dumps(row("cat", data_source="gsm8k", reward_model={"ground_truth": "1"})) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + "\n" + GOOD.replace('"cat"', "5"), r"row 1 .*line 3: the content of prompt\[0\] must be text"),
        (GOOD + GOOD[:30], "row 1 .*line 2: not valid JSON, or cut off"),
        (GOOD + "7\n", "row 1 .*must be an object"),
        (GOOD + json.dumps({**json.loads(GOOD), "prompt": '[{"role": '}), "row 1 .*not valid JSON"),
        (GOOD + GOOD.replace("cat", " "), "row 1 .*prompt is empty"),
        ("", "is empty"),
        ("[]", "is empty"),
        ("[" * 100_000, "nested too deeply"),
        (None, "does not exist"),
        ("PAR1 cut", "cut off or damaged"),
        (GOOD.replace('"prompt"', '"Prompt"'), "row 0 .*column prompt is missing.*data.prompt_key"),
        (GOOD.replace("reward_model", "answer"), "row 0 .*reward_model.ground_truth is missing"),
        (GOOD.replace('"1"', '"one"'), "row 0 .*not a number"),
        (GOOD + GOOD.replace("gsm8k", "poems"), "row 1 .*'poems'.*openai/gsm8k"),
        (GOOD * 3, "3 rows, which is fewer than one batch of data.train_batch_size=4"),
        (GOOD * 4 + GOOD.replace("cat", "cat" * 200), "row 4 .*603 tokens.*data.filter_overlong_prompts"),
        (GOOD * 4 + GOOD.replace("cat", "\\ud83d"), "row 4 .*cannot be rendered"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_data_is_status_2_before_any_model_loads(run, tmp_path, monkeypatch, capsys, content, message):
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("a model was loaded"))
    if content is not None:
        (tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(SystemExit) as stopped:
        main(arguments=run.overrides(f"data.train_files={tmp_path}/bad.jsonl", "custom_reward_function.path=null"))
    assert stopped.value.code == 2
    assert re.search(f"bad.jsonl.*{message}", capsys.readouterr().err)


def test_length_is_judged_after_the_template_and_drops_are_counted(tmp_path, caplog):
    file = write_lines(tmp_path / "d.jsonl", [row("abc"), row("abcd")])
    with caplog.at_level(logging.WARNING):
        assert encode_files(file, max_prompt_length=6, filter_overlong_prompts=True) == [
            apply_template(row("abc")["prompt"])
        ]
    assert "Dropped 1 of 2 rows" in caplog.text
    whole = apply_template(row("abcd")["prompt"])
    for side, kept in (("left", whole[-4:]), ("right", whole[:4]), ("middle", whole[:2] + whole[-2:])):
        assert encode_files(file, max_prompt_length=4, truncation=side)[1] == kept


def test_there_is_one_bos(tmp_path):
    file = write_lines(tmp_path / "d.jsonl", [{"prompt": "cat"}, {"prompt": "<s>cat"}])
    assert TOKENIZER("cat")["input_ids"][0] == tiny.BOS
    assert encode_files(file)[0].count(tiny.BOS) == 1
    assert encode_files(file, tokenizer=tiny.tokenizer(None)) == [TOKENIZER("cat")["input_ids"]] * 2


def test_a_role_is_read_in_any_letter_case(tmp_path):
    [read] = read_rows([str(write_lines(tmp_path / "d.jsonl", [{"prompt": [{"role": " User", "content": "a"}]}]))])
    assert read.prompt == [{"role": "user", "content": "a"}]


@pytest.mark.parametrize("previous", [None, "true"])
def test_measuring_rows_in_workers_leaves_the_environment_as_it_was(tmp_path, monkeypatch, previous):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    if previous:
        monkeypatch.setenv("TOKENIZERS_PARALLELISM", previous)
    rows = read_rows([str(write_lines(tmp_path / "d.jsonl", [row("cat")]))])
    [prompt] = PromptDataset(rows, PromptEncoder(ChatTemplate(TOKENIZER, {}), DataConfig()), safe_length=100)
    assert list(prompt.token_ids) == apply_template(row("cat")["prompt"])
    assert os.environ.get("TOKENIZERS_PARALLELISM") == previous


def test_a_base_model_takes_text_and_names_the_key_for_messages(run, model_path, tmp_path):
    run.model = model_path(template=None)
    with pytest.raises(DataError, match=r"model\.custom_chat_template"):
        run.train()
    run.train(f"data.train_files={write_lines(tmp_path / 'd.jsonl', [{'prompt': word} for word in WORDS])}")
    assert run.samples(1)[0]["input"] in WORDS
    (tmp_path / "chat.jinja").write_text("say {{ messages[0].content }}")
    run.train(f"model.custom_chat_template={tmp_path}/chat.jinja", "trainer.resume_mode=disable")
    assert run.samples(1)[0]["input"].startswith("say ")


def test_each_epoch_takes_each_prompt_once_in_a_new_order():
    draws = PromptOrder(list("abcdefgh"), 4, epochs=2, seed=0).entries(0, 100)
    first, second = ([draw.prompt for draw in draws if draw.epoch == epoch] for epoch in (0, 1))
    assert len(draws) == 16 and first != second and sorted(first) == sorted(second) == list("abcdefgh")


def test_the_arithmetic_splits_share_no_question():
    train, test = ({entry["prompt"][0]["content"] for entry in arithmetic(split)} for split in ("train", "test"))
    assert not train & test and len(train | test) == 28 * 28 + 28 * 29 // 2
    assert all(
        eval(e["prompt"][0]["content"][8:-1]) == int(e["reward_model"]["ground_truth"]) for e in arithmetic("test")
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('"' + "x" * 2**23 + '"', "a row may have 8"),
        ("[" * 70 + "]" * 70, "nested more than 64"),
        ("[" * 900 + "]" * 900, "nested"),
    ],
    ids=["large", "deep", "deeper"],
)
def test_a_row_past_a_limit_is_refused(tmp_path, extra, message):
    (tmp_path / "d.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "extra_info": {"a": ' + extra + "}}")
    with pytest.raises(DataError, match=f"row 1 .*{message}"):
        read_rows([str(tmp_path / "d.jsonl")])


def test_the_result_is_the_same_however_many_rows_there_are(run, tmp_path, monkeypatch):
    """One row is long in tokens, though the others have more characters."""
    run.model = tiny.save_model(tmp_path / "model", "llama", words=["w" * 40])
    rows = [row(word + "w" * 40) for word in WORDS] * 100
    data = write_lines(tmp_path / "d.jsonl", [*rows[:7], row("x" * 30), *rows[7:], *rows])
    settings, results = [f"data.train_files={data}", "data.max_prompt_length=30"], []
    for max_rows in (5, 5000):
        monkeypatch.setattr(inputs, "MAX_CACHED_ROWS", max_rows)
        with pytest.raises(DataError, match=r"row 7 .*the prompt has 33 tokens"):
            run.train(*settings)
        run.train(*settings, "data.filter_overlong_prompts=true", "trainer.resume_mode=disable")
        results.append(run.samples(1))
    assert results[0] == results[1]


def test_a_short_row_that_the_template_refuses_is_found_among_many(run, model_path, tmp_path, monkeypatch):
    run.model = model_path(
        template="{% if 'jj' in messages[0].content %}{{ raise_exception('no jj') }}{% endif %}" + tiny.TEMPLATE
    )
    monkeypatch.setattr(inputs, "MAX_CACHED_ROWS", 5)
    data = write_lines(tmp_path / "d.jsonl", map(row, [*WORDS * 200, "jj", *WORDS]))
    with pytest.raises(DataError, match=r"row 2400 .*no jj"):
        run.train(f"data.train_files={data}")


def test_sft_trains_every_row_each_epoch(run, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", ({"prompt": word, "completion": " ok"} for word in WORDS[:10]))
    settings = ["algorithm=sft", f"data.train_files={data}", "trainer.total_epochs=2", "trainer.save_freq=1"]
    run.train(*settings, "trainer.total_training_steps=2").train(*settings, "trainer.total_training_steps=null")
    assert [len(run.samples(step)) for step in run.metrics] == [4, 4, 2, 4, 4, 2]
    for steps in ((1, 2, 3), (4, 5, 6)):
        assert sorted(sample["input"] for step in steps for sample in run.samples(step)) == sorted(WORDS[:10])


def test_a_lone_last_row_of_kto_is_not_its_own_baseline(run, tmp_path):
    data = write_lines(
        tmp_path / "d.jsonl", ({"prompt": word, "completion": " ok", "label": True} for word in WORDS[:5])
    )
    last = run.train("algorithm=kto", f"data.train_files={data}", "trainer.total_training_steps=2").metrics[2]
    assert last["train/kl_baseline"] == 0 and last["train/loss"] < 0.49


def test_prompts_that_rl_never_trains_on_are_counted(run, caplog):
    run.train("data.train_batch_size=5", "data.shuffle=false")
    assert "leaves out 2 of the 12 prompts" in caplog.text and "never trained on" in caplog.text
