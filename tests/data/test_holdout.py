"""Held-out splits share no prompt, and no value of a chosen column, with the training rows."""

import random
from collections import Counter
from itertools import combinations

import pytest

from tests.support.runs import write_lines
from verl_like import DataError
from verl_like.data.files import read_records
from verl_like.data.holdout import HeldOut, assign_splits
from verl_like.data.prepare import make_row, prepare


def split(tmp_path, records, **options):
    """Prepare records, and return their positions by split."""

    def convert(record):
        return make_row("table", record["q"], 1, position=record["position"]) | {"images": record.get("images")}

    source = write_lines(tmp_path / "t.jsonl", [each | {"position": index} for index, each in enumerate(records)])
    paths = prepare(str(source), tmp_path / "out", convert, {"train": "train"}, **options)
    return {path.stem: [row["extra_info"]["position"] for _, row in read_records(str(path))] for path in paths}


def test_equal_prompts_stay_on_one_side_of_three(tmp_path):
    spellings = ["Two café mugs {}", "two  CAFÉ mugs\n{} ", "Two cafe\u0301 mugs {}"]
    records = [{"q": spelling.format(number)} for spelling in spellings for number in range(20)]
    splits = split(tmp_path, records, held_out=12, held_out_val=0.1)
    assert {name: len(rows) for name, rows in splits.items()} == {"train": 42, "validation": 6, "test": 12}
    assert sum(len({position % 20 for position in rows}) for rows in splits.values()) == 20
    assert split(tmp_path, records, held_out=12)["test"] == splits["test"]
    assert not (tmp_path / "out/validation.parquet").exists()


def test_rows_with_nothing_in_common_are_a_plain_random_sample(tmp_path):
    records = [{"q": "What is this?", "images": [f"{number}.png"], "who": ""} for number in range(50)]
    splits = split(tmp_path, records, held_out=7, group_by=["who"])
    assert splits["test"] == sorted(random.Random(0).sample(range(50), 7))


def test_a_column_and_equal_prompts_join_transitively(tmp_path):
    links = [("a", "x"), ("b", "y"), ("c", "y"), ("b", "X ")]
    records = [{"q": f"{q}{chain}", "who": f"{chain}{who}"} for q, who in links for chain in range(10)]
    splits = split(tmp_path, records, held_out=8, held_out_val=8, group_by=["who"])
    assert [len({position % 10 for position in rows}) for rows in splits.values()] == [6, 2, 2]


def test_a_size_that_groups_make_impossible_is_named(tmp_path, caplog):
    records = [{"q": f"q{number}", "who": number % 4} for number in range(40)]
    assert len(split(tmp_path, records, held_out=13, group_by=["who"])["test"]) == 10
    assert "asks for 13 rows, but rows with the same prompt or who stay together" in caplog.text
    with pytest.raises(DataError, match=r"--held_out asks for 3 rows.* 4 group\(s\) of 10 to 10 rows"):
        split(tmp_path, records, held_out=3, group_by=["who"])
    with pytest.raises(DataError, match=r"row 0 .*--group_by, the column whom is missing"):
        split(tmp_path, records, held_out=3, group_by=["whom"])


def test_the_size_is_as_near_as_any_choice_of_groups_gets():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.randint(1, 12) for _ in range(rng.randint(2, 7))]
        groups = [group for group, size in enumerate(sizes) for _ in range(size)]
        wanted = rng.randrange(1, len(groups))
        sums = {sum(some) for count in range(1, len(sizes)) for some in combinations(sizes, count)}
        if not (near := [total for total in sums if wanted / 2 <= total <= 2 * wanted]):
            with pytest.raises(DataError):
                assign_splits(groups, {"test": HeldOut("--held_out", wanted)}, "rows")
            continue
        count = assign_splits(groups, {"test": HeldOut("--held_out", wanted)}, "rows").count("test")
        assert abs(count - wanted) == min(abs(total - wanted) for total in near)


def test_a_large_split_is_exact_too():
    groups = [number // 2 if number < 40_000 else number for number in range(60_000)]
    assigned = assign_splits(groups, {"test": HeldOut("--held_out", 25_001)}, "rows")
    assert Counter(assigned) == {"test": 25_001, "train": 34_999}
    assert assigned[:40_000:2] == assigned[1:40_000:2]


def test_what_the_splits_of_a_source_share_is_counted(tmp_path, caplog):
    for name, numbers in (("train", range(6)), ("test", range(4, 9))):
        write_lines(tmp_path / f"{name}.jsonl", [{"q": f"q{number}"} for number in numbers])
    splits = {"train": "train", "test": "test"}
    counts = prepare(str(tmp_path), tmp_path / "out", lambda record: make_row("x", record["q"], 1), splits)
    assert list(counts.values()) == [6, 5] and "splits train and test share 2 prompts" in caplog.text
