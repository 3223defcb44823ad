"""A model on the Hub is read at one commit, which the run records and keeps. The Hub is a local cache here."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.support import tiny
from tests.support.adapters import save_adapter, update_json
from verl_like import UserError

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(run, model_path, tmp_path, monkeypatch):
    """The cache of `team/tiny`. Its new commit has other weights, another template and another stop token."""
    cache = tmp_path / "hub/models--team--tiny"
    shutil.copytree(model_path(), cache / "snapshots" / OLD)
    shutil.copytree(model_path(seed=1, template=f"a b {tiny.TEMPLATE}"), cache / "snapshots" / NEW)
    update_json(cache / "snapshots" / NEW / "generation_config.json", eos_token_id=list(range(2, 20)))
    (cache / "refs").mkdir()
    for name in ("main", "v1"):
        (cache / "refs" / name).write_text(OLD)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run.model = "team/tiny"
    return cache


def assert_same_model(run, other):
    for name in ("model.safetensors", "generation_config.json", "chat_template.jinja"):
        assert len({(each.directory / "final_model" / name).read_bytes() for each in (run, other)}) == 1, name


def test_a_resumed_run_keeps_its_commit(run, hub, model_path, tmp_path):
    settings = ["actor.use_kl_loss=true", "trainer.total_training_steps=2"]
    unbroken = replace(run, directory=tmp_path / "unbroken", model=model_path()).train(*settings)
    run.train(settings[0])
    (hub / "refs/main").write_text(NEW)
    with pytest.raises(UserError, match=f"Set model.revision={OLD}"):
        run.train(*settings, f"model.revision={NEW}")
    assert run.train(*settings).metrics[2]["actor/kl_loss"] == unbroken.metrics[2]["actor/kl_loss"]
    assert_same_model(run, unbroken)
    for record in ("history.json", "global_step_2/job.json", "final_model/README.md"):
        assert OLD in (run.directory / record).read_text()


@pytest.mark.exhaustive
def test_a_revision_reaches_every_role_and_file(run, hub, model_path, tmp_path):
    (hub / "refs/main").write_text(NEW)
    pytest.importorskip("peft")
    settings = ["algorithm=ppo", "actor.use_kl_loss=true", "model.lora_rank=2", "trainer.total_training_steps=2"]
    local = replace(run, directory=tmp_path / "local", model=model_path()).train(*settings)
    assert_same_model(run.train(*settings, "model.revision=v1"), local)
    assert run.metrics[2]["critic/grad_norm"] == local.metrics[2]["critic/grad_norm"]
    assert json.loads((run.directory / "final_model/lora_adapter/adapter_config.json").read_text())["revision"] == OLD


@pytest.mark.exhaustive
def test_a_resume_is_refused_once_its_initial_adapter_has_changed_on_the_hub(run, hub, model_path):
    cache = hub.with_name("models--team--adapter")
    for commit in (OLD, NEW):
        save_adapter(model_path(), cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(OLD)
    run.train("model.lora_adapter_path=team/adapter")
    (cache / "refs/main").write_text(NEW)
    with pytest.raises(UserError, match=f"began from commit {OLD} of model.lora_adapter_path"):
        run.train("model.lora_adapter_path=team/adapter", "trainer.total_training_steps=2")
