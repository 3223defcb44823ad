"""LoRA against PEFT's own model, loaded from the files that a run writes."""

import json

import pytest
import torch

from tests.support import engines, formulas, oracle
from tests.support.runs import KEEP_GRADIENT, Run
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update
from verl_like import UserError, load_config
from verl_like.checkpoint.export import export
from verl_like.fleet.weight_sync import ColocatedWeightSync
from verl_like.models.lora.adapter import LoraAdapter, LoraDelta
from verl_like.preflight.plan import make_plan

peft = pytest.importorskip("peft")

LORA = ["model.lora_rank=4", "model.lora_alpha=12"]
PROBE = torch.tensor([[1, 7, 9, 20, 11, 5, 30]])


def load_peft_model(run, directory):
    return peft.PeftModel.from_pretrained(
        oracle.load(run.model), directory, is_trainable=True, torch_device="cpu"
    ).eval()


def assert_matches_peft(run):
    """Check the second step's samples and gradient, with the KL to a reference that has no adapter."""
    assert_follows_the_update(run)
    model, base = load_peft_model(run, run.role(1) / "lora_adapter"), oracle.load(run.model)
    merged = oracle.load(run.role(1) / "huggingface")
    torch.testing.assert_close(merged(PROBE).logits, model(PROBE).logits, atol=1e-4, rtol=1e-4)
    samples = run.samples(2)
    terms = [
        -torch.tensor(sample["advantages"]) * (own - own.detach()).exp() + 0.5 * (own - reference.detach()) ** 2 / 2
        for sample, own, reference in zip(
            samples, *(formulas.log_probs(m, samples) for m in (model, base)), strict=True
        )
    ]
    gradient = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    expected = {name.removeprefix("base_model.model."): value for name, value in gradient.items()}
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(2), expected), expected)
    assert run.metrics[2]["actor/kl_loss"] > 1e-4 and not run.role(2, "reference").exists()


WITH_KL = [
    *LORA,
    *TWO_STEPS,
    *KEEP_GRADIENT,
    "actor.use_kl_loss=true",
    "actor.kl_loss_coef=0.5",
    "actor.kl_loss_type=k2",
]


@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", ["model.enable_gradient_checkpointing=true"]),
        ("gpt2", ["rollout.merge_lora=true"]),
        ("qwen3_moe", []),
        ("deepseek_v3", ["model.target_modules=[o_proj,gate_proj,up_proj]", "rollout.merge_lora=true"]),
    ],
)
def test_training_matches_peft(run, model_path, family, more):
    run.model = model_path(family)
    assert_matches_peft(run.train(*WITH_KL, *more))
    names = oracle.gradient(model := load_peft_model(run, run.role(1) / "lora_adapter"), model(PROBE).logits.sum())
    assert any(".experts." in name for name in names) == (family in ("qwen3_moe", "deepseek_v3"))


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_training_on_two_workers_matches_peft(run, model_path):
    run.model = model_path("qwen3_moe")
    assert_matches_peft(
        run.train(*WITH_KL, "trainer.launcher=ray", "trainer.n_gpus_per_node=2", "rollout.n_gpus_per_node=1")
    )


@pytest.mark.parametrize("case", [engines.case("hf"), engines.case("vllm"), engines.case("sglang", more=True)])
def test_an_engine_is_sent_the_adapter_alone(run, model_path, monkeypatch, case):
    sent, send = [], ColocatedWeightSync.send
    monkeypatch.setattr(
        ColocatedWeightSync, "send", lambda self, version, part: (sent.append(part), send(self, version, part))
    )
    run.model = model_path("qwen3", **engines.WIDE)
    assert_follows_the_update(run.train(*LORA, *TWO_STEPS, *engines.settings(case[0])))
    assert set(sent) == {"adapter"}


def test_an_export_is_the_trained_policy_and_keeps_its_alpha(run, tmp_path):
    run.train(*LORA, *TWO_STEPS)
    for name, more in (("merged", []), ("adapter", ["export.adapter=true"])):
        export(load_config([f"export.checkpoint={run.role(1).parent}", f"export.output={tmp_path / name}", *more]))
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"]) == (4, 12) and not (tmp_path / "adapter/model.safetensors").exists()
    samples = run.samples(2)
    rollout_log_probs = torch.tensor([value for sample in samples for value in sample["rollout_log_probs"]])
    for model in (
        oracle.load(tmp_path / "merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        torch.testing.assert_close(torch.cat(formulas.log_probs(model, samples)), rollout_log_probs, atol=1e-4, rtol=0)

    continued = Run(tmp_path / "continued", run.model, run.device).train(
        f"model.lora_adapter_path={tmp_path / 'adapter'}"
    )
    samples = continued.samples(1)
    expected = torch.cat(formulas.log_probs(oracle.load(tmp_path / "merged"), samples)).tolist()
    assert [value for sample in samples for value in sample["rollout_log_probs"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "more",
    [
        ["algorithm=ppo", "critic.model.lora_rank=2", "critic.optim.lr=1e-2", "model.dtype=bfloat16"],
        pytest.param(["algorithm=spin", "algorithm.ref_update_freq=2"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_resumes_exactly_and_only_with_the_same_adapter(run, tmp_path, more):
    uninterrupted = Run(tmp_path / "uninterrupted", run.model, run.device).train(
        *LORA, *more, "trainer.total_training_steps=3"
    )
    run.train(*LORA, *more, "trainer.total_training_steps=2").train(*LORA, *more, "trainer.total_training_steps=3")
    ours, theirs = (
        (each.role(3) / "lora_adapter/adapter_model.safetensors").read_bytes() for each in (run, uninterrupted)
    )
    assert ours == theirs and run.metrics[3]["actor/grad_norm"] > 0
    with pytest.raises(UserError, match=r"trained with model.lora_alpha=12"):
        run.train(*LORA, *more, "model.lora_alpha=4")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.target_modules=[nothing]", "model.target_modules=.*does not fit"),
        ("model.target_modules=lm_head", "lm_head cannot be adapted"),
        ("model.target_modules=embed_tokens", "embed_tokens cannot be adapted"),
        ("model.lora_adapter_path=/no/such/adapter", "model.lora_adapter_path=/no/such/adapter"),
        ("actor.strategy=megatron", "FSDP only"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(run, setting, message):
    with pytest.raises(UserError, match=message):
        run.train(*LORA, setting)


@pytest.mark.parametrize(("init", "variance"), [("kaiming", 1 / 3 / 512), ("xavier", 2 / (512 + 64))])
def test_lora_a_has_the_variance_of_its_init_scheme(init, variance):
    name = "layer.lora_A.default.weight"
    deltas = {"layer.weight": LoraDelta(a_name=name, b_name="b", scaling=1)}
    adapter = LoraAdapter(peft_config={}, deltas=deltas, shapes={name: (64, 512)}, init=init)
    assert dict(adapter.add_initial_weights([]))[name].var().item() == pytest.approx(variance, rel=0.03)


def test_the_plan_counts_the_memory_that_lora_saves(run):
    whole, adapter = (make_plan(load_config(run.overrides("actor.use_kl_loss=true", *more))) for more in ([], LORA))
    assert "reference" in whole.roles and "reference" not in adapter.roles
    held = [
        next(phase for phase in plan.phases if phase.name == "generation").memory["actor"] for plan in (adapter, whole)
    ]
    assert held[0] < 0.7 * held[1]
