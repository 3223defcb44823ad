"""Datasets that need no preparation: folders of splits, saved datasets, and names on a mock of the Hub."""

import gzip
import io
import json
import os
import subprocess
import sys

import pandas
import pytest
from PIL import Image

from tests.support.dataset_hub import commit_of, serve_datasets
from tests.support.matrices import more
from tests.support.runs import read_lines, write_lines
from verl_like import DataError, load_config
from verl_like.config.sections.data import DataConfig
from verl_like.data.rows import read_rows
from verl_like.data.sources import open_source, open_training_data
from verl_like.evaluation.generation import generate

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: hard
  data_files:
  - {split: train, path: other/a*.parquet}
---
# Made-up problems
"""


def problems(name, count=2):
    return [{"question": f"{name} {'abcdefghij'[n]}", "answer": f"So it is {n}.\n#### {n}"} for n in range(count)]


def write_files(folder, files):
    """Write {path: rows or text}, each in the format of its name."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif path.suffix == ".parquet":
            pandas.DataFrame(content).to_parquet(path)
        elif path.suffix == ".csv":
            pandas.DataFrame(content).to_csv(path, index=False)
        else:
            write_lines(path, content)
    return folder


def write_repository(folder, train="train"):
    rows = problems(train, 4)
    shards = {f"main/train-0000{n}-of-00002.parquet": rows[2 * n : 2 * n + 2] for n in range(2)}
    others = {"main/test-00000-of-00001.parquet": problems("test"), "other/all.parquet": problems("hard")}
    return write_files(folder, {"README.md": CARD, **shards, **others})


def read(name, use="train"):
    return [record for _, record in open_source(str(name), use)]


def test_a_copy_of_a_repository_gives_the_rows_that_datasets_gives(tmp_path):
    datasets = pytest.importorskip("datasets")
    folder = write_repository(tmp_path / "set")
    for subset, split, use in [("main", "train", "train"), ("main", "test", "validation"), ("hard", "train", "train")]:
        expected = datasets.load_dataset(str(folder), subset, split=split, cache_dir=str(tmp_path / "cache"))
        assert read(folder / subset, use) == read(f"{folder}/{subset}:{split}") == expected.to_list()
    for split in ("train[:3]", "train[-1:]", "train[30%:80%]"):
        expected = datasets.load_dataset(str(folder), "main", split=split, cache_dir=str(tmp_path / "cache"))
        assert read(f"{folder}/main:{split}") == expected.to_list()


@pytest.mark.parametrize(
    ("train", "validation", "others"),
    [
        ("data/train-00000-of-00001-0123456789abcdef.parquet", "data/test-00000-of-00001.parquet", []),
        ("train.jsonl", "dev.jsonl", ["test.jsonl", "notes.json", ".ipynb_checkpoints/train-checkpoint.jsonl"]),
        ("train/0000.parquet", "validation/0000.parquet", []),
        ("quiz_training.csv", "quiz-test.csv", ["latest.csv"]),
    ],
)
def test_the_names_of_files_tell_their_splits(tmp_path, train, validation, others):
    write_files(tmp_path, {train: problems("a"), validation: problems("b")} | dict.fromkeys(others, problems("c")))
    assert (read(tmp_path), read(tmp_path, "validation")) == (problems("a"), problems("b"))


@pytest.mark.parametrize(
    ("files", "name", "use", "message"),
    [
        (["test.jsonl"], "", "train", "no split train; it has test.*name it: .*:test"),
        (["train.jsonl"], "", "validation", "no split validation or test; it has train"),
        (["train.jsonl"], ":trian", "train", "no split trian.*Did you mean train"),
        (["rows.jsonl"], ":test", "train", "has no splits"),
        (["train.jsonl"], ":train[5:]", "train", "selects none of the split's 2 rows"),
        (["train.jsonl", "train.parquet"], "", "train", "two forms of the split train"),
        (["train.jsonl", "train_small.jsonl"], "", "train", "several datasets"),
        (["main/train.parquet", "socratic/train.parquet"], "", "train", "several datasets: main/.*socratic/"),
        (["data/train-00001-of-00002.parquet"], "", "train", "1 of the 2 shards"),
        (["notes.txt"], "", "train", "holds no Parquet"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, files, name, use, message):
    write_files(tmp_path, dict.fromkeys(files, problems("a")))
    with pytest.raises(DataError, match=message):
        read(f"{tmp_path}{name}", use)


def test_one_set_of_rows_does_not_both_train_and_validate_unasked(tmp_path, caplog):
    write_files(tmp_path, {"all/rows.jsonl": problems("a"), "split/test.jsonl": problems("b")})
    with pytest.raises(DataError, match=r"data\.val_files would be the training rows"):
        open_training_data(DataConfig(train_files=[f"{tmp_path}/all"], val_files=[f"{tmp_path}/all"]))
    open_training_data(DataConfig(train_files=[f"{tmp_path}/split:test"], val_files=[]))
    assert "data.train_files reads the split test" in caplog.text


def test_a_compressed_file_is_read_and_an_lfs_pointer_is_named(tmp_path):
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, problems("a"))).encode()))
    (tmp_path / "test.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert read(tmp_path) == problems("a")
    with pytest.raises(DataError, match="git lfs pull"):
        read(tmp_path, "validation")


def test_what_save_to_disk_wrote_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_list(problems(name, 5)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "both").map(lambda _: {"question": "cached"})  # It leaves files in the folder.
    splits["train"].select([3, 1]).save_to_disk(tmp_path / "one")
    assert read(tmp_path / "both") == read(tmp_path / "both/train") == problems("train", 5)
    assert read(tmp_path / "both", "validation") == problems("test", 5)
    assert read(tmp_path / "one", "validation") == [problems("train", 5)[index] for index in (3, 1)]

    [shard] = (tmp_path / "one").glob("*.arrow")
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(DataError, match="cut off"):
        read(tmp_path / "one")


def test_images_and_json_features_of_datasets_are_read(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "folder/train").mkdir(parents=True)
    Image.new("RGB", (5, 3), "red").save(file := tmp_path / "folder/train/red.png")
    write_lines(tmp_path / "folder/train/metadata.jsonl", [{"file_name": "red.png", "prompt": "Colour?"}])
    features = datasets.Features(prompt=datasets.List(datasets.Json()), image=datasets.Image())
    record = {"prompt": [{"role": "user", "content": "Colour?"}], "image": Image.open(io.BytesIO(file.read_bytes()))}
    saved = datasets.Dataset.from_list([record], features)
    saved.save_to_disk(tmp_path / "saved")
    saved.to_parquet(tmp_path / "saved.parquet")
    for name in ("saved", "saved.parquet", "folder"):
        [row] = read_rows([open_source(str(tmp_path / name), "train")])
        assert row.question == "<image>Colour?" and row.images[0].open().getpixel((4, 2)) == (255, 0, 0)


def test_a_name_needs_no_quotes_on_the_command_line():
    names = ["hf:me/set-1/main:train@refs/pr/1", "hf://datasets/me/set@v1.0/a.parquet", "folder/main:test"]
    instruction = r"Think, then put it in \boxed{}."
    settings = [
        f"data.train_files=[{','.join(names)}]",
        f"data.val_files={names[0]}",
        f"data.instruction={instruction}",
    ]
    data = load_config(["model.path=unused", *settings]).data
    assert (data.train_files, data.val_files, data.instruction) == (names, names[:1], instruction)


def hub_environment(hub, folder, offline="0"):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return inherited | {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": offline}


# The Hub's client reads its address once, when it is imported.
READ_NAMES = """
import json, sys
from verl_like import DataError
from verl_like.data.sources import open_source

def read(setting):
    key, name = setting.split("=")
    try:
        source = open_source(name, "train" if key == "data.train_files" else "validation")
        return [source.commit, [record for _, record in source]]
    except DataError as error:
        return str(error)

print(json.dumps(list(map(read, sys.argv[1:]))))
"""


@pytest.mark.parametrize("then_offline", [False, more(True)])
def test_names_on_the_hub_give_their_subset_split_and_revision(tmp_path, then_offline):
    branches = {"main": write_repository(tmp_path / "new"), "refs/pr/1": write_repository(tmp_path / "old", "old")}
    bare = write_files(tmp_path / "bare", {"rows.csv": [{"question": "Code?", "answer": "007"}]})

    def read_names(*settings, offline="0"):
        command = [sys.executable, "-c", READ_NAMES, *settings]
        return json.loads(subprocess.check_output(command, env=hub_environment(hub, tmp_path, offline), cwd=tmp_path))

    new, old = commit_of("main"), commit_of("refs/pr/1")
    found = {
        "data.train_files=hf:me/set/main": [new, problems("train", 4)],
        "data.val_files=hf:me/set/main": [new, problems("test")],
        "data.val_files=hf:me/set/main:train@refs/pr/1": [old, problems("old", 4)],
        f"data.train_files=hf:me/set/main@{old}": [old, problems("old", 4)],
        "data.train_files=hf://datasets/me/set/main/test-00000-of-00001.parquet": [new, problems("test")],
        "data.train_files=hf:me/bare": [new, [{"question": "Code?", "answer": "007"}]],
    }
    refused = {
        "data.train_files=hf:me/set": "has the subsets main, hard. Name one, as in hf:me/set/main",
        "data.train_files=hf:me/set/mian": "no subset mian",
        "data.val_files=hf:me/set/hard": "no split validation or test",
        "data.val_files=hf:me/bare": "no split validation or test",
        "data.train_files=hf:me/set/main@v9": "no revision v9",
        "data.train_files=hf:me/none": "The Hub has no dataset me/none",
        "data.train_files=typo/set": "does not exist",
    }
    with serve_datasets({"me/set": branches, "me/bare": {"main": bare}}) as hub:
        results = read_names(*found, *refused)
        assert results[: len(found)] == list(found.values())
        for message, result in zip(refused.values(), results[len(found) :], strict=True):
            assert message in result
        assert not [path for path in hub.requests if "typo" in path or "all.parquet" in path]

        if then_offline:
            hub.requests.clear()
            *cached, absent = read_names(*found, "data.train_files=hf:me/set/hard", offline="1")
            assert cached == list(found.values()) and "lacks the files" in absent and not hub.requests


@pytest.mark.exhaustive
def test_a_run_records_the_commit_of_its_dataset(run, tmp_path):
    with serve_datasets({"me/set": {"main": write_repository(tmp_path / "set")}}) as hub:
        settings = ["data.train_files=hf:me/set/main", "data.prompt_key=question", "data.answer_key=answer"]
        result = run.process(*settings, env=hub_environment(hub, tmp_path))
    assert result.returncode == 0, result.stderr
    for file in ("global_step_1/job.json", "final_model/README.md"):
        assert commit_of("main") in (run.directory / file).read_text()


def test_a_dataset_as_the_hub_serves_it_trains_validates_and_generates(run, tmp_path):
    folder = write_repository(tmp_path / "set") / "main"
    keys = ["data.prompt_key=question", "data.answer_key=answer", "data.instruction=be brief"]
    keys.append("reward.custom_reward_function.path=null")
    run.train(f"data.train_files={folder}", f"data.val_files={folder}", *keys)
    expected = {(f"{problem['question']} be brief", problem["answer"]) for problem in problems("train", 4)}
    assert {(sample["input"], sample["gts"]) for sample in run.samples(1)} == expected
    assert "val-core/final_answer/acc/mean@1" in run.metrics[1]

    generate(load_config(run.overrides(*keys, "eval.n=1", f"eval.files={folder}", f"eval.output={tmp_path}/out.jsonl")))
    answered = [(line["question"], len(line["responses"])) for line in read_lines(tmp_path / "out.jsonl")]
    assert answered == [("test a", 1), ("test b", 1)]
