"""A Hub name, a folder, a run, a checkpoint or an adapter works wherever a model is asked for."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import oracle, tiny
from tests.support.adapters import load_adapted, save_adapter, update_json
from tests.support.faults import refusal
from tests.support.matrices import more
from tests.support.runs import Run, write_lines
from verl_like import UserError, load_config, train
from verl_like.checkpoint.model_names import resolve_adapter, resolve_model
from verl_like.checkpoint.model_resolver import ModelResolver, resolve_whole_model
from verl_like.cli.commands import run_check, run_export, run_host, show_plan

TOKENS = torch.tensor([[1, 7, 9, 8, 12, 10]])
FROZEN = "actor.optim.lr=0"
EACH_STEP = ["trainer.save_freq=1", "trainer.total_training_steps=2"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_path):
    return Run(tmp_path_factory.mktemp("trained") / "parent", model_path()).train(*EACH_STEP)


@pytest.fixture
def parent(trained, tmp_path):
    return replace(trained, directory=shutil.copytree(trained.directory, tmp_path / "parent"))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def assert_computes(folder, expected):
    torch.testing.assert_close(oracle.load(str(folder))(TOKENS).logits, expected(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_each_kind_of_name_gives_its_weights(parent):
    run, first = parent.directory, parent.role(1) / "huggingface"
    expected = {
        run: ("global_step_2", parent.role(2) / "huggingface"),
        run / "final_model": ("final_model", run / "final_model"),
        **dict.fromkeys((run / "global_step_1", parent.role(1), first), ("global_step_1", first)),
    }
    for name, (label, folder) in expected.items():
        model = resolve_model(str(name), "teacher.path")
        assert (model.label, model.path, model.adapter, model.run) == (label, str(folder), None, run)
    with pytest.raises(UserError, match=r"lora_adapter_path=\S+ was trained without LoRA"):
        resolve_adapter(str(run), "model.lora_adapter_path")
    for step in (1, 2):
        shutil.rmtree(run / f"global_step_{step}")
    assert resolve_model(str(run), "teacher.path").path == str(run / "final_model")
    shutil.rmtree(run / "final_model")
    with pytest.raises(UserError, match=r"teacher.path=\S+ is neither a checkpoint nor a run that has one"):
        resolve_model(str(run), "teacher.path")


@pytest.mark.cluster
def test_a_child_run_keeps_the_weights_that_it_began_from(run, parent, tmp_path, caplog):
    settings = ["actor.use_kl_loss=true", "actor.kl_loss_coef=1"]
    unbroken = Run(tmp_path / "unbroken", str(parent.role(2) / "huggingface")).train(*settings, *EACH_STEP)
    run.model = str(parent.directory)
    run.train(*settings)
    parent.train("trainer.total_training_steps=3")
    run.train(*settings, *EACH_STEP)
    assert weights(run.directory / "final_model") == weights(unbroken.directory / "final_model")
    assert "model.path:" not in caplog.text

    again = [f"trainer.default_local_dir={tmp_path / 'again'}"]
    train(load_config(again, str(run.directory / "config.yaml")))
    assert weights(tmp_path / "again/final_model") == weights(unbroken.directory / "final_model")

    shutil.rmtree(parent.directory / "global_step_2")
    with pytest.raises(UserError, match=r"began from global_step_2/actor/huggingface of model.path=\S+, and those w"):
        run.train(*settings, "trainer.total_training_steps=3")


def test_a_run_cannot_start_over_from_itself(parent):
    with pytest.raises(UserError, match="which this run would move away or replace"):
        replace(parent, model=str(parent.directory)).train("trainer.resume_mode=disable")
    assert parent.role(2).is_dir() and not list(parent.directory.glob("previous_*"))


def test_an_adapter_is_its_base_with_the_adapter_on_it(run, tmp_path, capsys):
    base, adapter = run.model, save_adapter(run.model, tmp_path / "adapter")
    tiny.tokenizer(f"a b {tiny.TEMPLATE}").save_pretrained(adapter)
    expected = load_adapted(base, adapter)
    run.model = str(adapter)
    for command in (run_check, show_plan):
        command(run.overrides())
    assert not (run.directory / "merged_models").exists()

    run.train(FROZEN)
    final = run.directory / "final_model"
    assert_computes(final, expected)
    assert (final / "chat_template.jinja").read_text().startswith("a b ") and not (final / "lora_adapter").exists()
    assert load_config([], str(run.directory / "config.yaml")).model.path == str(adapter)

    for settings in ([f"model.path={adapter}"], [f"model.path={base}", f"model.lora_adapter_path={adapter}"]):
        assert_computes(resolve_whole_model(load_config(settings), tmp_path / "served").model.path, expected)
    shutil.rmtree(adapter)
    assert 2 in run.train(FROZEN, *EACH_STEP).metrics


@pytest.mark.parametrize("kind", ["adapter", more("run")])
def test_a_frozen_role_takes_any_name(run, parent, tmp_path, kind):
    name = save_adapter(run.model, tmp_path / "adapter") if kind == "adapter" else parent.directory
    folder = parent.role(2) / "huggingface"
    if kind == "adapter":
        load_adapted(run.model, name).merge_and_unload().save_pretrained(folder := tmp_path / "merged")
        tiny.tokenizer().save_pretrained(folder)
    log_probs = []

    def dataflow(job):
        actor, models = job.actor(), [job.model("named", str(name)), job.model("plain", str(folder))]
        for batch in job.steps(job.rollout(actor).sample()):
            log_probs.extend(model.log_probs(batch) for model in (*models, actor))

    run.train(dataflow=dataflow)
    torch.testing.assert_close(log_probs[0], log_probs[1], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(log_probs[0], log_probs[2], atol=1e-2)


def test_an_adapter_whose_base_is_gone_is_refused(run, tmp_path):
    adapter = save_adapter(run.model, tmp_path / "adapter")
    update_json(adapter / "adapter_config.json", base_model_name_or_path="path/to/base")
    with pytest.raises(UserError, match=r"model.path=\S+ is an adapter whose base, path/to/base, is not found"):
        run.train(f"model.path={adapter}")


@pytest.mark.exhaustive
def test_an_adapter_on_the_hub_names_its_base_there(run, tmp_path, monkeypatch):
    commit, cache = "a" * 40, tmp_path / "hub"
    shutil.copytree(run.model, cache / "models--team--tiny/snapshots" / commit)
    adapter = save_adapter(run.model, cache / "models--team--adapter/snapshots" / commit, safe_serialization=False)
    expected = load_adapted(run.model, adapter)
    update_json(adapter / "adapter_config.json", base_model_name_or_path="team/tiny")
    for repository in cache.iterdir():
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = resolve_model("team/adapter", "model.path")
    assert (model.label, model.path, model.adapter) == ("adapter", "team/tiny", "team/adapter")
    assert_computes(run.train("model.path=team/adapter", FROZEN).directory / "final_model", expected)


@pytest.mark.exhaustive
def test_a_lora_run_stands_for_its_adapter_which_names_its_base(run, tmp_path):
    first = replace(run, directory=tmp_path / "first").train("model.lora_rank=2")
    run.train("model.path=null", f"model.lora_adapter_path={first.directory}", FROZEN)
    first.train("model.lora_rank=2", *EACH_STEP)
    run.train("model.path=null", f"model.lora_adapter_path={first.directory}", FROZEN, *EACH_STEP)
    began, ended = (each / "lora_adapter/adapter_model.safetensors" for each in (first.role(1), run.role(2)))
    torch.testing.assert_close(safetensors.torch.load_file(ended), safetensors.torch.load_file(began))


@pytest.mark.exhaustive
def test_a_critic_starts_from_the_critic_of_a_run(run, tmp_path):
    first = replace(run, directory=tmp_path / "first").train("algorithm=ppo", "critic.optim.lr=1e-2")
    run.train("algorithm=ppo", f"critic.model.path={first.directory}", "critic.optim.lr=0")
    assert weights(run.role(1, "critic") / "huggingface") == weights(first.role(1, "critic") / "huggingface")


@pytest.mark.exhaustive
def test_a_reward_model_may_be_a_run_or_its_adapter(run, tmp_path):
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "ox", "chosen": "cat", "rejected": "hen"}] * 4)
    trained = replace(run, directory=tmp_path / "rm").train(
        "algorithm=rm", "model.lora_rank=2", f"data.train_files={pairs}", "reward.custom_reward_function.path=null"
    )
    adapter = shutil.copytree(trained.role(1) / "lora_adapter", tmp_path / "adapter")
    transformers.AutoTokenizer.from_pretrained(trained.directory / "final_model").save_pretrained(adapter)
    scores = []
    for index, name in enumerate((trained.directory / "final_model", trained.directory, adapter)):
        scored = replace(run, directory=tmp_path / str(index)).train(
            f"reward.reward_model.model_path={name}", "reward.custom_reward_function.path=null"
        )
        scores.append([sample["score"] for sample in scored.samples(1)])
    assert scores[1] == scores[0] == pytest.approx(scores[2], abs=1e-4) and len(set(scores[0])) > 1


@pytest.mark.exhaustive
def test_a_host_keeps_the_weights_that_its_runs_began_from(run, parent, tmp_path):
    pytest.importorskip("peft")
    tenant = tmp_path / "host/one"
    tenant.mkdir(parents=True)
    settings = [f"model.path={parent.directory}", f"host.directory={tenant.parent}", "trainer.rollout_data_dir=null"]
    for steps in (1, 2):
        (tenant / "run.yaml").write_text(f"model: {{lora_rank: 2}}\ntrainer: {{total_training_steps: {steps}}}")
        run_host(run.overrides(*settings, "host.stay=false"))
        parent.train("trainer.total_training_steps=3")
    stored = json.loads((tenant / "global_step_2/actor/lora_adapter/adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == str(parent.role(2) / "huggingface")


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, model_path):
    """A LoRA run of two steps on its own copy of the base, with its adapter exported beside it."""
    folder = tmp_path_factory.mktemp("lora")
    run = Run(folder / "run", str(shutil.copytree(model_path(), folder / "base")))
    run.train("model.lora_rank=2", *EACH_STEP)
    run_export([f"export.checkpoint={run.directory}", "export.adapter=true", f"export.output={folder / 'adapter'}"])
    return run


def test_an_adapter_whose_base_was_replaced_is_refused_unless_the_base_is_named(lora_run, model_path, tmp_path):
    exported, file = lora_run.directory.with_name("adapter"), Path(lora_run.model, "model.safetensors")
    assert resolve_model(str(exported), "model.path").path == lora_run.model
    assert str(exported.parent) not in (exported / "lineage.json").read_text()
    original = file.read_bytes()
    file.write_bytes(weights(Path(model_path(seed=1))))
    try:
        adapters = (exported, lora_run.directory, lora_run.directory / "final_model")
        for setting in (f"model.path={exported}", *(f"model.lora_adapter_path={each}" for each in adapters)):
            with pytest.raises(UserError, match="now holds other weights than it was trained on"):
                ModelResolver(load_config([setting]), tmp_path)
        named = load_config([f"model.path={lora_run.model}", f"model.lora_adapter_path={exported}"])
        assert_computes(resolve_whole_model(named, tmp_path).model.path, load_adapted(lora_run.model, exported))
    finally:
        file.write_bytes(original)


@pytest.mark.parametrize(
    ("model", "adapter"),
    [("run", "run"), ("run/final_model", "run"), ("run", "adapter"), ("adapter", "run"), ("run", "run/global_step_1")],
)
def test_an_adapter_is_not_applied_to_a_model_that_has_it(run, lora_run, capsys, model, adapter):
    model, adapter = (lora_run.directory.parent / name for name in (model, adapter))
    settings = [f"model.path={model}", f"model.lora_adapter_path={adapter}"]
    assert "Remove model.path" in refusal(run_check, run.overrides(*settings), capsys)
    with pytest.raises(UserError, match="applied twice"):
        run.train(*settings)


@pytest.mark.exhaustive
def test_an_adapter_is_not_applied_to_the_run_that_continued_it(run, tmp_path):
    adapter = save_adapter(run.model, tmp_path / "adapter")
    run.train(f"model.lora_adapter_path={adapter}")
    with pytest.raises(UserError, match="applied twice"):
        ModelResolver(load_config([f"model.path={run.directory}"], str(run.directory / "config.yaml")), tmp_path)


@pytest.mark.exhaustive
def test_a_critics_adapter_is_not_applied_to_a_model_that_has_it(run, tmp_path):
    first = replace(run, directory=tmp_path / "first").train("algorithm=ppo", "critic.model.lora_rank=2")
    keys = (f"critic.model.{key}={first.directory}" for key in ("path", "lora_adapter_path"))
    with pytest.raises(UserError, match=r"Remove critic\.model\.path"):
        run.train("algorithm=ppo", *keys)


@pytest.mark.cluster
def test_a_run_and_its_copy_resume_once_their_adapter_is_gone(run, tmp_path, monkeypatch):
    adapter = save_adapter(run.model, tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    run.train("model.path=adapter", "model.lora_rank=2")
    shutil.rmtree(adapter)
    copy = replace(run, directory=shutil.copytree(run.directory, tmp_path / "elsewhere/copy"))
    train(load_config(EACH_STEP, str(run.directory / "config.yaml")))
    shutil.rmtree(run.directory / "merged_models")
    monkeypatch.chdir(copy.directory.parent)
    train(load_config(EACH_STEP, "copy/config.yaml"))
    assert 2 in copy.metrics and weights(copy.directory / "final_model") == weights(run.directory / "final_model")


def test_a_run_that_format_1_merged_in_bfloat16_is_its_base_with_its_adapter(format_1, model_path, tmp_path, caplog):
    role, base = format_1 / "half/global_step_1/actor", format_1 / "fsdp_model"
    expected = load_adapted(str(base), role / "lora_adapter").merge_and_unload().state_dict()
    (base / "chat_template.jinja").write_text("not the run's")
    for name in (format_1 / "half", role.parent, role, role / "lora_adapter"):
        merged = Path(resolve_whole_model(load_config([f"model.path={name}"]), tmp_path).model.path)
        torch.testing.assert_close(oracle.load(str(merged)).state_dict(), expected, atol=1e-7, rtol=0)
        assert (merged / "chat_template.jinja").read_text() == (role / "huggingface/chat_template.jinja").read_text()

    (base / "model.safetensors").write_bytes(weights(Path(model_path(seed=1))))
    for name in (role / "huggingface", format_1 / "half"):
        assert resolve_model(str(name), "model.path").path == str(role / "huggingface")
    assert caplog.text.count("rounds much of its adapter away") == 1


@pytest.mark.exhaustive
def test_a_run_from_a_bfloat16_merge_of_format_1_resumes_without_its_base(run, format_1):
    run.model = str(format_1 / "half")
    expected = load_adapted(str(format_1 / "fsdp_model"), format_1 / "half/global_step_1/actor/lora_adapter")
    run_check(run.overrides())
    run.train(FROZEN)
    shutil.rmtree(format_1 / "fsdp_model")
    assert_computes(run.train(FROZEN, *EACH_STEP).directory / "final_model", expected)
