"""Answers that are objects: from a table's columns or a row's own, in RL, in SFT and in `check`."""

import json
import string

import pandas
import pytest

from tests.support import tiny
from tests.support.runs import REWARDS, read_lines, write_lines
from verl_like import ConfigError, DataError, load_config, train
from verl_like.preflight.check import check
from verl_like.sampling.inputs import read_inputs

TABLE = "note,who,size,item,quantity\nthree mugs,ann,,café mug,3\none large tee,bo,L,tee,1\n"
ANSWERS = ['{"item": "café mug", "quantity": 3, "size": null}', '{"item": "tee", "quantity": 1, "size": "L"}']
COLUMNS = ["data.prompt_key=note", "data.answer_key=[item,quantity,size]"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    words = [*string.ascii_uppercase, *string.digits, *string.punctuation, "é"]
    return tiny.save_model(tmp_path_factory.mktemp("model"), "llama", template=tiny.chat_template(), words=words)


@pytest.fixture
def configure(tmp_path, model):
    def load(algorithm, rows, *more):
        if isinstance(rows, str):
            (file := tmp_path / "train.csv").write_text(rows)
        else:
            file = write_lines(tmp_path / "train.jsonl", rows)
        settings = [f"algorithm={algorithm}", f"model.path={model}", f"data.train_files={file}"]
        settings += ["data.train_batch_size=1", "trainer.launcher=local", f"trainer.default_local_dir={tmp_path}/run"]
        return load_config([*settings, *more])

    return load


def trained_text(inputs):
    sequences = [example.sequences[0] for example in inputs.order.prompts]
    return [inputs.tokenizer.decode(list(each.token_ids[each.prompt_length :])) for each in sequences]


PREPARED = [
    {"prompt": note, "data_source": "json", "reward_model": json.dumps({"ground_truth": json.loads(answer)})}
    for note, answer in zip(["three mugs", "one large tee"], ANSWERS, strict=True)
]


@pytest.mark.parametrize(("rows", "keys"), [(TABLE, COLUMNS), (PREPARED, [])], ids=["csv", "prepared"])
@pytest.mark.parametrize("system", ["", "Be exact."])
def test_sft_trains_the_ground_truth_after_the_prompt_that_rl_samples_from(configure, rows, keys, system):
    keys = [*keys, "data.instruction=As JSON:", f"data.system_prompt={system or 'null'}"]
    rl, sft = (read_inputs(configure(algorithm, rows, *keys)) for algorithm in ("grpo", "sft"))
    assert [list(each.token_ids) for each in rl.order.prompts] == [list(each.token_ids) for each in sft.order.prompts]
    opening = f"<s><user>{system}" if system else "<s>"
    assert rl.tokenizer.decode(list(rl.order.prompts[0].token_ids)) == f"{opening}<user>three mugs As JSON:<bot>"
    assert [json.dumps(each.row.ground_truth, ensure_ascii=False) for each in rl.order.prompts] == ANSWERS
    assert trained_text(sft) == [f"{answer}</s>" for answer in ANSWERS]


def test_the_system_prompt_replaces_a_rows_own(configure):
    prompt = [{"role": "system", "content": "old"}, {"role": "user", "content": "hi"}]
    inputs = read_inputs(configure("sft", [{"prompt": prompt, "completion": "yo"}], "data.system_prompt=new"))
    assert [message["content"] for message in inputs.order.prompts[0].row.messages] == ["new", "hi"]
    with pytest.raises(DataError, match=r"no prompt to add data\.system_prompt to"):
        read_inputs(configure("sft", [{"text": "hi"}], "data.system_prompt=new"))


def test_an_object_is_a_completion_unless_it_is_a_message(configure):
    objects = [{"to": "Rome", "from": "Oslo", "value": 2}, {"role": "user", "name": "ann"}]
    completions = [*objects, {"role": "assistant", "content": "yo"}]
    inputs = read_inputs(configure("sft", [{"prompt": "hi", "completion": each} for each in completions]))
    assert trained_text(inputs) == [*(f"{json.dumps(each)}</s>" for each in objects), "yo</s>"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"ability": "code", "reward_model": {"ground_truth": "assert f()"}}, "the tests of a program"),
        ({"reward_model": {"ground_truth": {"target": ["a", "b"]}}}, "lists several answers"),
    ],
)
def test_a_ground_truth_that_is_no_response_is_not_trained(configure, columns, cause):
    with pytest.raises(DataError, match=cause):
        read_inputs(configure("sft", [{"prompt": "hi", **columns}]))


@pytest.mark.parametrize(
    ("column", "cells", "values"),
    [
        ("n", ["3", " -2 ", "1.50", "4.0", ""], [3, -2, 1.5, 4, None]),
        ("area", ["90210", "01234"], ["90210", "01234"]),
        ("orderID", ["17", "18"], ["17", "18"]),
        ("card", ["1", "4000123412341234"], ["1", "4000123412341234"]),
        ("size", ["S", "M", "12"], ["S", "M", "12"]),
        ("day", ["1.2.2024", "3.4.2024"], ["1.2.2024", "3.4.2024"]),
        ("paid", ["TRUE", "false"], [True, False]),
        ("tags", ['["a"]', "[]"], [["a"], []]),
    ],
)
def test_a_csv_column_has_one_type(configure, column, cells, values):
    table = f"prompt\t{column}\n" + "".join(f"hi\t{cell}\n" for cell in cells)
    inputs = read_inputs(configure("grpo", table, f"data.answer_key=[{column}]"))
    assert repr([each.row.ground_truth[column] for each in inputs.order.prompts]) == repr(values)


@pytest.mark.parametrize("odd", ["N/A", "1,250", "2,5"])
def test_a_cell_that_would_turn_numbers_into_text_is_refused(configure, odd):
    table = f"prompt\tn\na\t1\nb\t2\nc\t{odd}\n"
    with pytest.raises(DataError, match=f"line 4: n seems to be a column of numbers.*{odd}.*data.answer_types.n=text"):
        read_inputs(configure("grpo", table, "data.answer_key=[n]"))
    inputs = read_inputs(configure("grpo", table, "data.answer_key=[n]", "+data.answer_types.n=text"))
    assert [each.row.ground_truth["n"] for each in inputs.order.prompts] == ["1", "2", odd]


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
@pytest.mark.parametrize("columns", ["[item,quantty]", "[quantty]"])
def test_a_mistyped_column_is_named(configure, algorithm, columns):
    with pytest.raises(DataError, match=r"the column quantty is missing.*quantity"):
        read_inputs(configure(algorithm, TABLE, "data.prompt_key=note", f"data.answer_key={columns}"))


@pytest.mark.parametrize("key", ["data.answer_key=[]", "data.answer_key=[a,a]", "+data.answer_types.a=int"])
def test_bad_answer_keys_are_refused(configure, key):
    with pytest.raises(ConfigError, match=r"data\.answer_"):
        configure("grpo", TABLE, key)


def test_a_reward_gets_the_object_and_later_files_get_the_runs_types(configure, tmp_path):
    (val := tmp_path / "val.csv").write_text("prompt,n,area\nb,2,01234\n")
    keys = ["data.answer_key=[n,area]", f"data.val_files={val}", "data.max_response_length=2", "rollout.n=2"]
    (reward := tmp_path / "reward.py").write_text(
        "def compute_score(ground_truth):\n    return repr(ground_truth) == \"{'n': 1, 'area': '90210'}\"\n"
    )
    keys += [f"reward.custom_reward_function.path={reward}", "trainer.total_training_steps=1"]
    train(configure("grpo", "prompt,n,area\na,1,90210\n", *keys))
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["critic/score/mean"] == 1

    (test := tmp_path / "test.csv").write_text("prompt,n,area\nc,3,10001\n")
    later = load_config([f"data.val_files={test}"], str(tmp_path / "run/config.yaml"))
    [prompt] = read_inputs(later).val_prompts
    assert prompt.row.ground_truth == {"n": 3, "area": "10001"} and prompt.row.get_column("n") == "3"


def test_nulls_that_a_struct_may_have_added_are_pointed_out(configure, tmp_path, caplog):
    pandas.DataFrame({"prompt": ["a", "b"], "out": [{"x": 1}, {"y": 2}]}).to_parquet(file := tmp_path / "t.parquet")
    read_inputs(configure("grpo", [], f"data.train_files={file}", "data.answer_key=out"))
    assert caplog.text.count("store the answers as JSON text") == 1


def test_check_tries_the_object_and_says_what_does_not_fit(configure):
    needed = len(ANSWERS[0]) + 1  # A token for each character, and the stop token.
    report = "\n".join(check(configure("grpo", TABLE, *COLUMNS, f"data.max_response_length={needed - 1}")))
    assert f"Reward, json: 1 for its ground truth ({ANSWERS[0]}), 0 for a wrong answer" in report
    assert f"1 of 2 ground truths do not fit data.max_response_length={needed - 1}" in report
    assert f"The longest takes {needed} tokens" in report
    worked = [{"prompt": "hi", "answer": "a long way to go " * 9 + "#### 72"}]
    for rows, keys in ((TABLE, COLUMNS), (worked, ["data.answer_key=answer"])):
        assert "do not fit" not in "".join(check(configure("grpo", rows, *keys, f"data.max_response_length={needed}")))


@pytest.mark.parametrize(
    ("record", "keys", "truth", "source"),
    [
        ({"prompt": "hi", "completion": " yo"}, [], "yo", "final_answer"),
        ({"prompt": "hi", "completion": {"a": 1}}, [], {"a": 1}, "json"),
        ({"prompt": "hi", "a": 1}, ["data.answer_key=[a]"], {"a": 1}, "json"),
        (
            {"prompt": "hi", "completion": "so 7", "data_source": "math", "reward_model": {"ground_truth": "7"}},
            [],
            "7",
            "math",
        ),
    ],
)
def test_supervised_validation_rows_become_prompts_to_score(configure, tmp_path, record, keys, truth, source):
    keys = [*keys, f"data.val_files={tmp_path}/train.jsonl", "trainer.val_samples.score=true"]
    inputs = read_inputs(configure("sft", [record], *keys))
    [example], [prompt] = inputs.val_prompts, inputs.scored_val_prompts
    assert (prompt.row.ground_truth, prompt.row.data_source, prompt.row.supervision) == (truth, source, None)
    assert prompt.token_ids == example.token_ids and dict(prompt.row.columns) == record
    assert inputs.longest_sequence == len(prompt.token_ids) + 512


def test_check_probes_the_reward_that_validates_sft(configure, tmp_path):
    keys = [f"data.val_files={tmp_path}/train.jsonl", f"reward.custom_reward_function.path={REWARDS}"]
    assert any(line.startswith("Reward, json") for line in check(configure("sft", PREPARED, *keys)))
    with pytest.raises(DataError, match=r"row 0 .*no prompt to sample.*trainer\.val_samples\.score=false"):
        read_inputs(configure("sft", [{"text": "hi"}], *keys))
