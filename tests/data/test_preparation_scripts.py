"""The preparation scripts of examples/data_preprocess write rows that a run can read and score."""

import pytest

from tests.support.preparation import run_script
from tests.support.runs import row, write_lines
from verl_like.data.prepare import make_row, prepare
from verl_like.data.rows import read_rows
from verl_like.rewards import compute_score


@pytest.mark.parametrize(
    ("script", "record", "split", "count", "correct_response"),
    [
        ("gsm8k", {"question": "Cost?", "answer": "2 * 600\n#### 1,200"}, "train", 2, "#### 1200"),
        ("math_dataset", {"problem": "Half?", "solution": r"So \boxed{\frac{1}{2}}."}, "train", 2, r"\boxed{0.5}"),
        ("dapo_math", row("Sum?", reward_model={"ground_truth": "34"}), "train", 1, "Answer: 34"),
        ("aime", {"Problem": "Count?", "Answer": "073"}, "test", 2, "Answer: 73"),
    ],
)
def test_prepared_rows_are_read_and_scored(tmp_path, script, record, split, count, correct_response):
    result = run_script(script, write_lines(tmp_path / "source.jsonl", [record] * 2), tmp_path / "out")
    assert result.returncode == 0, result.stderr
    rows = read_rows([str(tmp_path / "out" / f"{split}.parquet")])
    score = compute_score(rows[0].data_source, correct_response, rows[0].ground_truth)
    assert len(rows) == count and (score["score"] if isinstance(score, dict) else score) == 1


def test_any_table_is_prepared_by_column_names(tmp_path):
    (tmp_path / "t.csv").write_bytes('Ask;Key;level\r\n"one; two";007;hard\r\n;;\r\n'.encode("utf-8-sig"))
    options = ["--prompt_column", "ask", "--answer_column", "Key", "--keep", "level", "--instruction", "Be brief."]
    assert run_script("table", tmp_path / "t.csv", tmp_path / "out", *options).returncode == 0
    [read] = read_rows([str(tmp_path / "out/train.parquet")])
    assert (read.question, read.ground_truth, read.extra_info["level"]) == ("one; two Be brief.", "007", "hard")
    refused = run_script("table", tmp_path / "t.csv", tmp_path / "none")
    assert refused.returncode == 2 and "no column 'question'; there are Ask, Key, level" in refused.stderr
    assert not (tmp_path / "none").exists()


def test_rows_are_held_out_of_a_single_table(tmp_path):
    (tmp_path / "t.csv").write_text("question,answer\n" + "".join(f"q{at},{at}\n" for at in range(9)))
    assert run_script("table", tmp_path / "t.csv", tmp_path / "out", "--held_out", "3").returncode == 0
    train, test = ([r.question for r in read_rows([f"{tmp_path}/out/{name}.parquet"])] for name in ("train", "test"))
    assert len(test) == 3 and sorted(train + test) == [f"q{at}" for at in range(9)]
    for source, cause in (("t.csv", "below the 9 training rows"), ("out", "a test split of its own")):
        columns = ["--prompt_column", "ability", "--answer_column", "ability"] if source == "out" else []
        refused = run_script("table", tmp_path / source, tmp_path / "none", "--held_out", "9", *columns)
        assert refused.returncode == 2 and cause in refused.stderr and not (tmp_path / "none").exists()


def test_a_hub_dataset_is_prepared_by_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list([{"q": name}]) for name in ("train", "other")})
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: {("owner/set", "main"): splits}[name, subset])
    prepare("owner/set", tmp_path, lambda record: make_row("x", record["q"], 1), {"other": "test"}, "main")
    assert [read.question for read in read_rows([str(tmp_path / "test.parquet")])] == ["other"]


def test_gsm8k_is_prepared_from_a_directory(shared, tmp_path):
    assert run_script("gsm8k", shared / "data/gsm8k", tmp_path).returncode == 0
    assert [len(read_rows([str(tmp_path / f"{split}.parquet")])) for split in ("train", "test")] == [7473, 1319]


def test_several_columns_become_one_object_with_one_type_in_all_splits(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "train.csv").write_text("note,who,quantity,area,item\none,ann,3,90210,mug\ntwo,bo,,10001,tee\n")
    (source / "test.csv").write_text("note,who,quantity,area,item\nthree,cy,2.5,01234,\n")
    options = ["--prompt_column", "note", "--answer_column", "quantity", "item", "area", "--keep", "who"]
    assert run_script("table", source, tmp_path / "out", *options, "--system", "Use JSON.").returncode == 0
    rows = read_rows([str(tmp_path / f"out/{name}.parquet") for name in ("train", "test")])
    assert [repr(each.ground_truth) for each in rows] == [
        "{'quantity': 3, 'item': 'mug', 'area': '90210'}",
        "{'quantity': None, 'item': 'tee', 'area': '10001'}",
        "{'quantity': 2.5, 'item': None, 'area': '01234'}",
    ]
    assert (rows[0].data_source, rows[0].get_column("who"), rows[0].messages[0]["content"]) == (
        "json",
        "ann",
        "Use JSON.",
    )
    refused = run_script("table", source, tmp_path / "none", *options, "--answer_types", "area=number")
    assert refused.returncode == 2 and "line 2: area has the type number, and holds '01234'" in refused.stderr


def test_objects_with_different_keys_are_prepared_as_they_were_written(tmp_path):
    answers = [{"b": 1, "a": None}, {"a": 2.5, "c": {"d": []}}, {"a": 2}]
    source = write_lines(tmp_path / "t.jsonl", [{"question": str(each), "answer": each} for each in answers])
    assert run_script("table", source, tmp_path / "out").returncode == 0
    assert repr([each.ground_truth for each in read_rows([str(tmp_path / "out/train.parquet")])]) == repr(answers)
