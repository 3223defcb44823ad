"""A preparation script replaces only what it wrote, and leaves the splits of one preparation."""

import os
import tracemalloc

import pandas
import pyarrow.parquet
import pytest

from tests.support.faults import files_with
from tests.support.runs import write_lines
from verl_like import DataError
from verl_like.data.prepare import make_row, prepare

RECORDS = [{"question": f"q{number}", "answer": number} for number in range(9)]


def prepared(source, output, **options):
    def convert(record):
        return make_row("table", record["question"], record["answer"])

    return prepare(str(source), output, convert, {"train": "train", "test": "test"}, **options)


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "source.jsonl", RECORDS)


def test_the_source_is_never_replaced(tmp_path):
    (tmp_path / "main").mkdir()
    pandas.DataFrame(RECORDS).to_parquet(file := tmp_path / "main/train.parquet")
    with pytest.raises(DataError, match="would replace the source"):
        prepared(tmp_path, tmp_path / "main", subset="main")
    assert pandas.read_parquet(file).to_dict("records") == RECORDS


@pytest.mark.parametrize("whose", ["the user's", "ours, and edited"])
def test_a_file_that_is_not_as_it_wrote_it_is_refused(source, tmp_path, whose):
    prepared(source, output := tmp_path / "out", held_out=3)
    edited = pyarrow.parquet.read_table(output / "test.parquet").take([2, 1, 0])
    pyarrow.parquet.write_table(pyarrow.table({"a": [1]}) if whose == "the user's" else edited, output / "test.parquet")
    before = {path: path.read_bytes() for path in output.iterdir()}
    with pytest.raises(Exception, match=r"test\.parquet exists already.*--output"):
        prepared(source, output, held_out=4)
    assert {path: path.read_bytes() for path in output.iterdir()} == before


@pytest.mark.parametrize("earlier", ["this release", "the first release"])
def test_a_split_that_is_left_over_is_set_aside(source, tmp_path, earlier):
    prepared(source, output := tmp_path / "out", held_out=3)
    if earlier == "the first release":  # It left no mark, so its files are replaced only by the same rows.
        for path in output.iterdir():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(pyarrow.parquet.read_table(path).to_pylist()), path)
        prepared(source, output, held_out=3)
    test = (output / "test.parquet").read_bytes()
    assert prepared(source, output) == {output / "train.parquet": 9}
    assert sorted(os.listdir(output)) == ["previous_1", "train.parquet"] and files_with(output, test)


def test_splits_that_are_prepared_one_by_one_stay(source, tmp_path):
    for file in (source, write_lines(tmp_path / "test.jsonl", RECORDS[:2]), source):
        prepared(file, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["test.parquet", "train.parquet"]


def test_hidden_files_are_skipped_and_two_forms_of_a_split_are_refused(tmp_path):
    (hidden := tmp_path / "source/.ipynb_checkpoints").mkdir(parents=True)
    for file in (hidden / "train-checkpoint.jsonl", hidden.parent / "train.jsonl"):
        write_lines(file, RECORDS)
    for _ in range(2):  # The second time, its own output lies in the source.
        assert list(prepared(hidden.parent, hidden.parent / "out").values()) == [9]
    pandas.DataFrame(RECORDS).to_parquet(hidden.parent / "train.parquet")
    with pytest.raises(DataError, match="two forms of the split train"):
        prepared(hidden.parent, hidden.parent / "out")


def test_rows_are_streamed(tmp_path):
    source = write_lines(
        tmp_path / "source.jsonl", ({"question": f"{n} " * 5000, "answer": n} for n in range(1000, 4000))
    )
    tracemalloc.start()
    try:
        assert list(prepared(source, tmp_path / "out", held_out=5).values()) == [2995, 5]
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("tests", [{"test_list": ["assert f()"]}, '{"test_list": ["assert f()"]}'])
def test_the_tests_of_code_become_json_once(tests):
    assert (
        make_row("code", "Write f.", tests, "code")["reward_model"]["ground_truth"] == '{"test_list": ["assert f()"]}'
    )
