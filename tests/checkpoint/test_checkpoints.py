"""Checkpoint retention, asynchronous saving, corruption checks, and resuming with changed settings."""

import shutil
import threading
from dataclasses import replace

import pytest

from tests.support.matrices import more
from tests.support.runs import WORDS, row, write_lines
from tests.support.saved_runs import grpo_with, saved_steps
from verl_like import UserError
from verl_like.checkpoint import manifest
from verl_like.training import checkpoint_writer, digests, sharded_export


def test_the_last_every_kth_and_the_best_are_kept(run):
    settings = [
        "trainer.save_freq=1",
        "trainer.max_actor_ckpt_to_keep=2",
        "trainer.keep_every=4",
        "trainer.test_freq=1",
    ]
    run.train(*settings, "trainer.total_training_steps=10", f"data.val_files={run.directory}/data.jsonl")
    best = max(range(1, 11), key=lambda step: (run.metrics[step]["val-core/letters/acc/mean@1"], step))
    assert saved_steps(run) == sorted({4, 8, 9, 10, best})
    run.train(*settings, "trainer.total_training_steps=11", "trainer.keep_best=false")
    assert saved_steps(run) == [4, 8, 10, 11]


def test_training_goes_on_while_a_checkpoint_is_written(run, monkeypatch):
    step_3_began, export = threading.Event(), sharded_export.write_weight_files

    def slow_export(*arguments, **keywords):
        assert step_3_began.wait(60)
        return export(*arguments, **keywords)

    def note():
        assert not run.role(2).exists()
        step_3_began.set()

    monkeypatch.setattr(sharded_export, "write_weight_files", slow_export)
    run.train("trainer.total_training_steps=3", "trainer.save_freq=2", dataflow=grpo_with({3: note}))
    monkeypatch.setattr(checkpoint_writer.host_memory, "available", lambda: 0)
    waiting = replace(run, directory=run.directory / "waiting")
    waiting.train("trainer.total_training_steps=2", dataflow=grpo_with({}))
    for name in ("huggingface/model.safetensors", "state/__0_0.distcp"):
        assert (run.role(2) / name).read_bytes() == (waiting.role(2) / name).read_bytes()


@pytest.mark.parametrize("corruption", ["a flipped bit", more("cut off"), more("deleted"), "job.json"])
def test_a_corrupt_checkpoint_is_named_and_the_one_before_is_used(run, caplog, corruption):
    settings = ["trainer.total_training_steps=2", "trainer.save_freq=1"]
    whole = (run.train(*settings).role(2) / "huggingface/model.safetensors").read_bytes()
    file = run.directory / "global_step_2/job.json" if corruption == "job.json" else run.role(2) / "state/__0_0.distcp"
    content = file.read_bytes()
    file.unlink()
    if corruption != "deleted":
        flipped = content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]
        edited = content.replace(b'"position": 8', b'"position": 9')
        file.write_bytes({"a flipped bit": flipped, "cut off": content[:-1], "job.json": edited}[corruption])
    run.train(*settings)
    assert "global_step_2 is damaged" in caplog.text and file.name in caplog.text
    assert (run.role(2) / "huggingface/model.safetensors").read_bytes() == whole and list(run.metrics) == [1, 2]
    assert (run.directory / "previous_1/global_step_2").exists()


def test_with_no_intact_checkpoint_a_run_does_not_start_over_unasked(run):
    shutil.rmtree(run.train().role(1) / "state")
    with pytest.raises(UserError, match=r"global_step_1 is damaged.*resume_mode=disable"):
        run.train()


def test_a_large_checkpoint_is_checked_at_its_ends_and_between(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MAX_CHECKSUMMED_BYTES", 3 * 2**20)
    (tmp_path / "file").write_bytes(bytes(9 * 2**20))
    files = manifest.build_manifest(tmp_path)
    for place in (0, 4 * 2**20, 9 * 2**20 - 1):
        (tmp_path / "file").write_bytes(bytes(place) + b"x" + bytes(9 * 2**20 - 1 - place))
        assert manifest.find_corrupt_file(tmp_path, files) == "file has changed"


def test_a_changed_setting_is_reported_and_moved_files_are_recognised(run, tmp_path, caplog):
    run.train()
    run.model = shutil.copytree(run.model, tmp_path / "moved")
    data = shutil.copy(run.directory / "data.jsonl", tmp_path / "moved.jsonl")
    run.train(
        "trainer.total_training_steps=3", "actor.optim.lr=0.5", f"data.train_files={data}", "data.train_batch_size=2"
    )
    assert "actor.optim.lr: 0.01 -> 0.5" in caplog.text and run.metrics[2]["actor/lr"] == 0.5
    assert len({sample["input"] for step in (1, 2, 3) for sample in run.samples(step)}) == 8


def test_a_change_that_invalidates_the_saved_state_is_refused(run, model_path, tmp_path):
    run.train()
    other_data = f"data.train_files={write_lines(tmp_path / 'other.jsonl', (row(word + 's') for word in WORDS))}"
    for setting, message in (
        (f"model.path={model_path(seed=1)}", "is another model"),
        ("algorithm=sppo", "holds the state of algorithm.dataflow=ppo"),
        ("trainer.seed=1", "changes with trainer.seed"),
        (other_data, "changes with the prompts"),
    ):
        with pytest.raises(UserError, match=message):
            run.train(setting, "trainer.total_training_steps=2")
    explicit = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.directory}/global_step_1"]
    run.train(other_data, *explicit, "trainer.total_training_steps=2")
    fresh = replace(run, directory=tmp_path / "fresh").train(other_data)
    assert [sample["input"] for sample in run.samples(2)] == [sample["input"] for sample in fresh.samples(1)]
    # The data starts afresh, and the draws go on.
    assert {sample["group"] for sample in run.samples(2)} == {4, 5, 6, 7}
