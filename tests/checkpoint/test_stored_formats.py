"""Checkpoints of earlier formats resume and export in this release."""

import json
import zlib
from pathlib import Path

import pytest
import torch

from tests.support import oracle
from tests.support.runs import read_lines
from verl_like import UserError, load_config, train
from verl_like.cli.commands import run_export
from verl_like.dataflows.ppo import ppo


@pytest.mark.parametrize("name", ["fsdp", "megatron", "lora", "ppo"])
def test_a_run_of_format_1_exports_and_ends_as_it_did_then(format_1, monkeypatch, caplog, name):
    """It resumes from its own config.yaml, on one worker where it may have had two."""
    pytest.importorskip({"megatron": "megatron.core", "lora": "peft"}.get(name, "torch"))
    monkeypatch.chdir(format_1)
    for role in ("actor", "critic") if name == "ppo" else ("actor",):
        run_export([f"export.checkpoint={name}", f"export.role={role}", f"export.output={role}"])
        weights = (Path(place, "model.safetensors") for place in (role, f"{name}/global_step_2/{role}/huggingface"))
        assert len({file.read_bytes() for file in weights}) == 1 and "2 steps" in Path(role, "README.md").read_text()

    layout = ["actor.megatron.tensor_model_parallel_size=1", "actor.expert_parallel_size=1"]
    alone = ["trainer.launcher=local", "trainer.n_gpus_per_node=1", "actor.optimizer_offload=true", *layout]
    with caplog.at_level("INFO"):
        train(load_config(alone, f"{name}/config.yaml"))
    assert "Resuming from" in caplog.text and "afresh" not in caplog.text
    ended, then = (oracle.load(path).state_dict() for path in (f"{name}/final_model", f"{name}_at_step_3"))
    torch.testing.assert_close(ended, then, atol=2e-5, rtol=0)
    versions = [json.loads((format_1 / name / f"global_step_{step}/job.json").read_text()) for step in (2, 3)]
    assert [state["format_version"] for state in versions] == [1, 5]


def test_sft_of_format_1_keeps_its_epochs_and_its_schedule(format_1, monkeypatch):
    """As if it had been made with batches of 5, of which its 12 rows fill two."""
    monkeypatch.chdir(format_1)
    state = json.loads((file := Path("fsdp/global_step_2/job.json")).read_text())
    del state["checksum"]
    state["identity"]["epoch_size"] = state["progress"]["position"] = 10
    file.write_text(json.dumps({**state, "checksum": zlib.crc32(json.dumps(state).encode())}))
    settings = [
        "data.train_batch_size=5",
        "trainer.launcher=local",
        "trainer.n_gpus_per_node=1",
        "trainer.total_epochs=3",
    ]
    train(load_config([*settings, "trainer.total_training_steps=3"], "fsdp/config.yaml"))
    train(
        load_config(
            [*settings, "trainer.total_training_steps=null", "actor.optim.lr_scheduler_type=cosine"], "fsdp/config.yaml"
        )
    )
    rates = [line["actor/lr"] for line in read_lines(Path("fsdp/metrics.jsonl"))]
    assert len(rates) == 6 and rates[3] == pytest.approx(0.01 / 2)


def test_a_large_dataset_of_format_1_resumes_without_its_long_rows(format_1, monkeypatch, caplog):
    pytest.importorskip("peft")
    monkeypatch.chdir(format_1)
    with caplog.at_level("INFO"):
        train(load_config(["trainer.total_training_steps=2"], "many/config.yaml"))
    assert "Dropped 101 of 10020" in caplog.text and "this epoch begins again" in caplog.text
    train(load_config(["trainer.total_training_steps=3"], "many/config.yaml"))
    assert json.loads(Path("many/global_step_3/job.json").read_text())["streams"]["actor"]["position"] == 8


def test_supervised_data_of_which_format_1_kept_other_rows_begins_its_epoch_again(format_1, monkeypatch, caplog):
    """As if that release had found 16 of the same file's rows usable, where this one finds 12."""
    monkeypatch.chdir(format_1)
    state = json.loads((file := Path("fsdp/global_step_2/job.json")).read_text())
    del state["checksum"]
    state["identity"]["data"][0] = state["identity"]["epoch_size"] = 16
    file.write_text(json.dumps({**state, "checksum": zlib.crc32(json.dumps(state).encode())}))
    alone = ["trainer.launcher=local", "trainer.n_gpus_per_node=1"]
    with pytest.raises(UserError, match="in one order"):
        train(load_config([*alone, "data.max_length=999"], "fsdp/config.yaml"))
    with caplog.at_level("INFO"):
        train(load_config(alone, "fsdp/config.yaml"))
    assert "12 rows are now usable, and not 16" in caplog.text
    assert json.loads(Path("fsdp/global_step_3/job.json").read_text())["streams"]["actor"]["position"] == 4


def test_every_stream_of_format_1_goes_on_from_the_runs_one_position(format_1, monkeypatch):
    def with_an_unused_stream(job):
        job.rollout(job.model("other"))
        ppo(job)

    monkeypatch.chdir(format_1)
    train(load_config([], "ppo/config.yaml"), with_an_unused_stream)
    ended, then = (oracle.load(path).state_dict() for path in ("ppo/final_model", "ppo_at_step_3"))
    torch.testing.assert_close(ended, then, atol=2e-5, rtol=0)
    assert json.loads(Path("ppo/global_step_3/job.json").read_text())["streams"].keys() == {"actor", "other"}
