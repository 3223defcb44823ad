"""The run directory: no user's file is lost, and the history says what trained the weights."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from tests.support import oracle
from tests.support.faults import files_with, refusal
from tests.support.runs import WORDS, Run, read_lines, row, write_lines
from tests.support.saved_runs import grpo_with, read_history, saved_steps
from verl_like import UserError, load_config, train
from verl_like.cli.commands import run_doctor, run_export, run_generate, run_report

KEEP_ONE = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_path):
    run = Run(tmp_path_factory.mktemp("trained"), model_path())
    return run.train("trainer.total_training_steps=2", "trainer.save_freq=1")


@pytest.fixture
def finished(trained, tmp_path):
    """A copy of a finished run of two steps, each saved."""
    return replace(trained, directory=shutil.copytree(trained.directory, tmp_path / "finished"))


def test_a_first_run_loses_none_of_the_users_files(run):
    names = ["tracking/notes.csv", "tracking/id", "report.html", "metrics.jsonl", "samples/1.jsonl", "history.json"]
    names += ["final_model/mine.txt", "images_in_use/mine.png", "weights_in_transit/mine", "profile/step_1.json.gz"]
    for name in names:
        (run.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (run.directory / name).write_text(f"my own {name}")
    (run.directory / "config.yaml").write_text("# my own config.yaml\nrollout: {top_k: 9}\n")
    overrides = run.overrides("trainer.profile_steps=[1]", "rollout.weight_transport=files")
    train(load_config(overrides, str(run.directory / "config.yaml")))
    assert [name for name in (*names, "config.yaml") if not files_with(run.directory, f"my own {name}".encode())] == []
    assert (run.directory / "tracking/notes.csv").exists() and len(run.samples(1)) == 16


def test_starting_over_keeps_all_that_the_earlier_run_wrote(finished, tmp_path):
    before = {path: path.read_bytes() for path in finished.directory.rglob("*") if path.is_file()}
    finished.train("trainer.resume_mode=disable", "trainer.seed=1")
    after = {path.read_bytes() for path in finished.directory.rglob("*") if path.is_file()}
    assert [path for path, content in before.items() if content not in after and path.name != "driver.log"] == []
    assert os.listdir(finished.directory / "samples") == ["1.jsonl"]


def test_another_runs_samples_are_set_aside_in_a_directory_that_they_share(run, tmp_path):
    for name in ("one", "other"):
        replace(run, directory=tmp_path / name).train(
            f"trainer.rollout_data_dir={tmp_path}/dump", f"rollout.n={len(name)}"
        )
    assert [len(read_lines(tmp_path / "dump" / name)) for name in ("previous_1/1.jsonl", "1.jsonl")] == [12, 20]


def test_a_command_that_trains_nothing_changes_no_record_and_keeps_an_edit(finished):
    (card := finished.directory / "final_model/README.md").write_text(card.read_text() + "My notes.")
    config = (finished.directory / "config.yaml").read_text()
    finished.train("trainer.total_training_steps=2", "actor.optim.lr=0.5")
    assert (finished.directory / "config.yaml").read_text() == config
    assert card.read_text().endswith("My notes.") and "`0.01`" in card.read_text()

    finished.train("trainer.total_training_steps=3", "actor.optim.lr=0.5")
    assert "`0.01, then 0.5 from step 3`" in card.read_text() and files_with(finished.directory, b"My notes.")
    rates = [(each["first_step"], each["settings"]["actor.optim.lr"]) for each in read_history(finished)["periods"]]
    assert rates == [(1, 0.01), (3, 0.5)] and "rollout.n" not in read_history(finished)["periods"][1]["settings"]
    assert yaml.safe_load((finished.directory / "config.yaml").read_text())["actor"]["optim"]["lr"] == 0.5


def test_a_resumed_run_replaces_its_own_files(finished):
    finished.train("trainer.total_training_steps=3")
    assert (
        not list(finished.directory.rglob("previous_*"))
        and "3 steps" in (finished.directory / "final_model/README.md").read_text()
    )


@pytest.mark.parametrize("mode", ["auto", "disable"])
def test_a_run_never_moves_its_own_base_model(finished, mode):
    before = sorted(finished.directory.rglob("*"))
    with pytest.raises(UserError, match=r"model\.path names .*final_model, which this run would move"):
        finished.train(f"model.path={finished.directory}/final_model", f"trainer.resume_mode={mode}")
    assert sorted(finished.directory.rglob("*")) == before


@pytest.mark.parametrize("changed", ["system message", "ground truth"])
def test_a_change_to_any_part_of_the_rows_is_refused_unless_asked_for(run, tmp_path, changed):
    def data(system, truth):
        rows = [row(word, reward_model={"ground_truth": truth}, extra_info={"a": None}) for word in WORDS]
        rows = [each | {"prompt": [{"role": "system", "content": system}, *each["prompt"]]} for each in rows]
        return f"data.train_files={write_lines(tmp_path / 'rows.jsonl', rows)}"

    run.train(data("be kind", "a"))
    other = data("be rude", "a") if changed == "system message" else data("be kind", "b")
    with pytest.raises(UserError, match=r"changes with the rows of data\.train_files.*resume_mode=resume_path"):
        run.train(other, "trainer.total_training_steps=2")
    asked = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.directory}/global_step_1"]
    assert "rows" in read_history(run.train(other, *asked, "trainer.total_training_steps=2"))["periods"][1]["inputs"]


def test_the_same_rows_in_another_format_resume(finished, tmp_path):
    import pandas

    pandas.read_json(finished.directory / "data.jsonl", lines=True).to_parquet(tmp_path / "rows.parquet")
    assert list(
        finished.train("trainer.total_training_steps=3", f"data.train_files={tmp_path}/rows.parquet").metrics
    ) == [1, 2, 3]


def test_an_export_is_its_own_copy_with_the_users_umask(run, tmp_path):
    before = os.umask(0o027)
    try:
        run.train()
        unsaved = replace(run, directory=tmp_path / "unsaved").train("trainer.save_freq=-1")
        for name, options in (("copy", []), ("cast", ["export.dtype=bfloat16"])):
            run_export([f"export.checkpoint={run.directory}", f"export.output={tmp_path / name}", *options])
    finally:
        os.umask(before)
    for model in (
        tmp_path / "copy",
        tmp_path / "cast",
        run.directory / "final_model",
        unsaved.directory / "final_model",
    ):
        assert {(each.stat().st_mode & 0o777, each.stat().st_nlink) for each in model.iterdir()} == {(0o640, 1)}
        assert model.stat().st_mode & 0o777 == 0o750


def test_a_checkpoint_that_is_linked_or_read_only_is_named_and_left(finished, tmp_path, caplog):
    (linked := finished.directory / "global_step_1").rename(tmp_path / "elsewhere")
    linked.symlink_to(tmp_path / "elsewhere")
    subprocess.run(["chmod", "-R", "a-w", finished.directory / "global_step_2"], check=True)
    try:
        finished.train(*KEEP_ONE, "trainer.total_training_steps=4")
        run_export([f"export.checkpoint={finished.directory}/global_step_2", f"export.output={tmp_path}/out"])
    finally:
        subprocess.run(["chmod", "-R", "u+w", finished.directory], check=True)
    assert saved_steps(finished) == [1, 2, 4] and finished.metrics[4]["recovery/failed_saves"] == 0
    assert caplog.text.count("global_step_1 is not pruned: it is a symbolic link") == 1
    assert caplog.text.count("global_step_2 is not pruned: it is read-only") == 1
    assert (tmp_path / "out/README.md").stat().st_mode & 0o200 and oracle.load(tmp_path / "out")


def test_pruning_keeps_a_users_file_in_a_checkpoint(finished):
    (finished.role(1) / "notes.txt").write_text("my own notes")
    assert saved_steps(finished.train(*KEEP_ONE, "trainer.total_training_steps=3")) == [3]
    assert files_with(finished.directory, b"my own notes")


@pytest.mark.parametrize("left", [["format_version"], ["format_version", "progress", "models"]])
def test_a_checkpoint_that_lacks_a_field_is_corrupt(finished, caplog, left):
    state = json.loads((file := finished.directory / "global_step_2/job.json").read_text())
    file.write_text(json.dumps({name: state[name] for name in left}))
    with caplog.at_level("INFO"):
        finished.train("trainer.total_training_steps=2")
    assert "global_step_2 is damaged: its job.json lacks" in caplog.text and "global_step_1\n" in caplog.text


def test_the_same_command_resumes_though_the_checkpoint_that_it_names_is_pruned(finished):
    named = [
        *KEEP_ONE,
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={finished.directory}/global_step_2",
    ]
    finished.train(*named, "trainer.total_training_steps=3").train(*named, "trainer.total_training_steps=4")
    assert saved_steps(finished) == [4] and list(finished.metrics) == [1, 2, 3, 4]
    with pytest.raises(UserError, match="global_step_9 does not exist"):
        finished.train(*named[:-1], f"trainer.resume_from_path={finished.directory}/global_step_9")


def test_an_adapter_is_known_by_its_content(run, tmp_path):
    first = replace(run, directory=tmp_path / "first").train(
        "model.lora_rank=2", "trainer.total_training_steps=2", "trainer.save_freq=1"
    )
    start = shutil.copytree(first.role(2) / "lora_adapter", tmp_path / "start")
    run.train(f"model.lora_adapter_path={start}")
    run.train(f"model.lora_adapter_path={start.rename(tmp_path / 'moved')}", "trainer.total_training_steps=2")
    with pytest.raises(UserError, match=r"was trained with model\.lora_adapter_path"):
        run.train(f"model.lora_adapter_path={first.role(1)}/lora_adapter", "trainer.total_training_steps=3")


def test_what_a_killed_command_left_is_cleaned_up(trained, tmp_path):
    commands = {
        "model": (run_export, [f"export.checkpoint={trained.directory}", f"export.output={tmp_path}/model"]),
        "rows": (
            run_generate,
            [
                f"eval.checkpoint={trained.directory}",
                f"eval.files={trained.directory}/data.jsonl",
                f"eval.output={tmp_path}/rows",
            ],
        ),
    }
    killed = "import os, pathlib, sys; from verl_like import output\n"
    killed += "with output.atomic_write(pathlib.Path(sys.argv[1]), output.never_replace) as new:"
    killed += " new.write_text('half'); os._exit(1)"
    for name, (command, arguments) in commands.items():
        subprocess.run([sys.executable, "-c", killed, tmp_path / name])
        assert any(each.endswith(".partial") for each in os.listdir(tmp_path))
        command(arguments)
    assert sorted(os.listdir(tmp_path)) == ["model", "rows"]


def test_report_and_doctor_replace_only_their_own_kind_of_file(trained, tmp_path, capsys):
    (mine := tmp_path / "mine").write_text("my own")
    assert "--output" in refusal(run_report, [trained.directory, "--output", mine], capsys)
    assert "doctor.output" in refusal(run_doctor, [f"doctor.output={mine}"], capsys) and mine.read_text() == "my own"
    for _ in range(2):
        run_report([str(trained.directory), "--output", str(tmp_path / "page.html")])


def test_a_run_follows_its_directory_when_that_is_renamed(run, tmp_path):
    settings = ["trainer.total_training_steps=3", "trainer.rollout_data_dir=null"]
    run.train(*settings, dataflow=grpo_with({2: lambda: run.directory.rename(tmp_path / "renamed")}))
    renamed = replace(run, directory=tmp_path / "renamed")
    assert saved_steps(renamed) == [3] and list(renamed.metrics) == [1, 2, 3] and not run.directory.exists()
