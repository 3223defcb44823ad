"""An export is cast from the float32 master weights, and an evaluation scores the model that it names."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import oracle
from tests.support.faults import refusal
from tests.support.matrices import more
from tests.support.runs import WORDS, Run, read_lines, row, write_lines
from tests.support.saved_runs import same_weights
from verl_like import ConfigError
from verl_like.cli.commands import run_eval, run_export

BFLOAT16 = "model.dtype=bfloat16"


def load_weights(model):
    return safetensors.torch.load_file(model / "model.safetensors")


def export_to(checkpoint, output, *settings):
    run_export([f"export.checkpoint={checkpoint}", f"export.output={output}", *settings])
    return output


def assert_rounds_to(float32, rounded):
    float32, rounded = load_weights(float32), load_weights(rounded)
    assert float32.keys() == rounded.keys() and {each.dtype for each in float32.values()} == {torch.float32}
    assert all(torch.equal(float32[name].to(rounded[name].dtype), rounded[name]) for name in float32)
    finer = [name for name in float32 if not torch.equal(float32[name], rounded[name].float())]
    assert len(finer) > 0.7 * len(float32)


@pytest.mark.parametrize(
    ("strategy", "family"),
    [
        ("fsdp", "qwen3_moe"),
        ("megatron", "qwen3_moe"),
        ("megatron", "deepseek_v3"),
        more("megatron", "qwen2"),
        more("fsdp", "gpt2"),
    ],
)
def test_a_float32_export_of_a_bfloat16_run_has_the_master_weights(run, model_path, tmp_path, strategy, family):
    run.model = model_path(family)
    run.train(BFLOAT16, f"actor.strategy={strategy}", "actor.optim.lr=1e-4", "data.max_response_length=3")
    float32 = export_to(run.directory, tmp_path / "float32", "export.dtype=float32")
    assert_rounds_to(float32, run.role(1) / "huggingface")
    assert oracle.load(float32).config.dtype == torch.float32 and (float32 / "tokenizer.json").exists()


def test_a_float32_critic_final_model_and_best_model_have_the_master_weights(run, tmp_path):
    settings = [BFLOAT16, "algorithm=ppo", "export.dtype=float32", "data.max_response_length=3"]
    run.train(*settings, f"data.val_files={run.directory / 'data.jsonl'}", "trainer.val_before_train=false")
    for name in ("final_model", "best_model"):
        assert_rounds_to(run.directory / name, run.role(1) / "huggingface")
    float32 = export_to(run.directory, tmp_path / "critic", "export.role=critic", "export.dtype=float32")
    assert torch.equal(
        load_weights(float32)["score.weight"].bfloat16(),
        load_weights(run.role(1, "critic") / "huggingface")["score.weight"],
    )
    assert "Held out" not in (float32 / "README.md").read_text()


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, model_path):
    run = Run(tmp_path_factory.mktemp("adapted") / "run", model_path())
    return run.train(BFLOAT16, "model.lora_rank=4", "actor.optim.lr=1e-3", "data.max_response_length=4")


def assert_is_pefts_merge(model, run):
    from peft import PeftModel

    merged = PeftModel.from_pretrained(oracle.load(run.model), run.role(1) / "lora_adapter").merge_and_unload()
    assert json.loads((model / "config.json").read_text())["dtype"] == "float32"
    torch.testing.assert_close(oracle.load(model).state_dict(), merged.state_dict(), atol=1e-7, rtol=0)
    assert not same_weights(model, run.model)


def test_a_merged_adapter_is_float32_unless_a_dtype_is_given(lora_run, tmp_path):
    for model in (lora_run.directory / "final_model", export_to(lora_run.directory, tmp_path / "usual")):
        assert_is_pefts_merge(model, lora_run)
    small = load_weights(export_to(lora_run.directory, tmp_path / "small", "export.dtype=bfloat16"))
    assert all(torch.equal(each, load_weights(tmp_path / "usual")[name].to(each.dtype)) for name, each in small.items())
    assert small["model.embed_tokens.weight"].dtype == torch.bfloat16


def test_an_adapter_that_format_1_merged_in_bfloat16_is_merged_anew(format_1, tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    monkeypatch.chdir(format_1)
    run = Run(format_1 / "half", "fsdp_model")
    assert_is_pefts_merge(export_to("half", tmp_path / "merged"), run)
    run.model = shutil.move("fsdp_model", "moved")
    assert "Name that with model.path" in refusal(run_export, ["export.checkpoint=half", "export.output=x"], capsys)
    assert_is_pefts_merge(export_to("half", tmp_path / "again", "model.path=moved"), run)
    assert (
        load_weights(export_to("half", tmp_path / "stored", "export.dtype=bfloat16")).keys()
        == load_weights(tmp_path / "again").keys()
    )


def test_the_base_that_a_run_is_compared_with_has_no_adapter(run, tmp_path):
    first = Run(tmp_path / "first", run.model).train("model.lora_rank=4", "actor.optim.lr=0.1")
    run.train(f"model.lora_adapter_path={first.role(1) / 'lora_adapter'}")
    asked = [f"eval.files={write_lines(tmp_path / 'rows.jsonl', map(row, WORDS))}", "eval.n=1", "eval.temperature=0"]

    def evaluate(name, *settings):
        run_eval([*settings, *asked, f"eval.output={tmp_path / name}"])
        result = read_lines(tmp_path / name / "results.jsonl")[0]
        return result["name"], [
            line["samples"][0]["output"] for line in read_lines(tmp_path / name / result["samples"])
        ]

    plain = evaluate("plain", *run.overrides())
    assert evaluate("against", f"eval.checkpoint={run.directory}", f"eval.against={run.model}") == plain
    name, outputs = evaluate("adapted", "--config-name", str(run.directory / "config.yaml"))
    assert outputs != plain[1] and name == f"{plain[0]}+lora_adapter"


def test_megatron_starts_from_the_distributed_checkpoint_that_is_named(run, model_path, tmp_path):
    other = Run(tmp_path / "other", model_path("qwen3_moe", seed=1)).train("actor.strategy=megatron")
    run.model, key = model_path("qwen3_moe"), "actor_rollout_ref.actor.megatron"
    settings = ["actor.strategy=megatron", "actor.optim.lr=0", f"{key}.use_dist_checkpointing=True"]
    with pytest.raises(ConfigError, match="is no distributed checkpoint"):
        run.train(*settings, f"{key}.dist_checkpointing_path={run.model}")
    run.train(*settings, f"{key}.dist_checkpointing_path={other.role(1) / 'state'}")
    assert same_weights(run.directory / "final_model", other.directory / "final_model")
