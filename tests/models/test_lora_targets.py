"""LoRA's default targets train on every kind of layer, and a run that began with other defaults keeps them."""

import json

import pytest
import torch
from transformers import FalconMambaConfig
from transformers.models.falcon.modeling_falcon import FalconLinear

from tests.support import formulas, oracle, tiny
from tests.support.adapters import load_adapted
from tests.support.matrices import only
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update
from verl_like import UserError
from verl_like.checkpoint import manager
from verl_like.checkpoint.history import StartRules
from verl_like.config.sections.model import LoraSettings
from verl_like.models.layer_kinds import is_irregular_linear
from verl_like.models.loading import ModelSource
from verl_like.models.lora.peft import resolve_lora_adapter

pytest.importorskip("peft")

LORA = ["model.lora_rank=4", "model.lora_alpha=12"]


def find_targets(path, screens_targets=True, **keys):
    settings = LoraSettings(lora_rank=4, **keys)
    return set(
        resolve_lora_adapter(ModelSource(path), "lm", settings, "actor", 0, screens_targets=screens_targets).deltas
    )


@pytest.mark.parametrize("family", only(["llama4_text"], list(tiny.ALL_FAMILIES)))
def test_every_default_target_trains_syncs_and_exports(run, model_path, family):
    # With larger weights the tiny Mamba is all but deterministic, and one step would hardly move it.
    run.model = model_path(family, **({"initializer_range": 0.05} if family == "mamba" else {}))
    assert_follows_the_update(run.train(*LORA, *TWO_STEPS))
    adapted, samples = load_adapted(run.model, run.role(1) / "lora_adapter"), run.samples(2)
    merged = oracle.load(run.role(1) / "huggingface")
    ours, theirs = (torch.cat(formulas.log_probs(model, samples)) for model in (merged, adapted))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    moved = {name: bool(weight.any()) for name, weight in adapted.named_parameters() if ".lora_B." in name}
    assert all(moved.values()), moved


@pytest.mark.parametrize(
    ("family", "left_out"),
    [
        ("llama", set()),
        ("qwen3_moe", {"gate.weight"}),
        ("afmoe", {"router.gate.weight"}),
        ("deepseek_v32", {"gate.weight", "wq_b.weight", "wk.weight", "weights_proj.weight"}),
    ],
)
def test_only_routers_and_indexers_are_left_out(model_path, family, left_out):
    screened, of_peft = (find_targets(model_path(family), screens) for screens in (True, False))
    assert screened <= of_peft
    assert of_peft - screened == {name for name in of_peft if name.endswith(tuple(f".{end}" for end in left_out))}
    assert bool(of_peft - screened) == bool(left_out)


@pytest.mark.parametrize("excluded", [["in_proj"], r".*\.in_proj"])
def test_a_users_exclusions_add_to_the_defaults(model_path, excluded):
    leaves = {name.split(".")[-2] for name in find_targets(model_path("nemotron_h"), exclude_modules=excluded)}
    assert "q_proj" in leaves and not leaves & {"in_proj", "out_proj", "gate"}


def test_a_subclass_of_linear_is_irregular_only_if_its_outputs_differ():
    assert not is_irregular_linear(FalconLinear(8, 6, device="meta"))

    class Grouped(torch.nn.Linear):
        def forward(self, inputs):
            return torch.einsum("...gi,goi->...go", inputs, self.weight.view(3, 2, 8))

    assert is_irregular_linear(Grouped(8, 6, device="meta"))


def test_what_peft_refuses_is_left_out(tmp_path):
    FalconMambaConfig(hidden_size=16, num_hidden_layers=1, vocab_size=32).save_pretrained(tmp_path)
    leaves = {name.split(".")[-2] for name in find_targets(str(tmp_path))}
    assert "in_proj" in leaves and "out_proj" not in leaves


def test_a_router_that_returns_its_choice_is_refused_as_a_target(model_path):
    with pytest.raises(UserError, match="router cannot be adapted"):
        find_targets(model_path("llama4_text"), target_modules=["router"])


@pytest.mark.exhaustive
def test_a_run_that_began_with_an_adapted_router_resumes_with_it(run, model_path, monkeypatch):
    run.model = model_path("qwen3_moe")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(manager, "StartRules", lambda: StartRules(screens_lora_targets=False))
        run.train(*LORA)
    run.train(*LORA, "trainer.total_training_steps=2")
    config = json.loads((run.role(2) / "lora_adapter/adapter_config.json").read_text())
    assert "gate.weight" in config["target_parameters"]
