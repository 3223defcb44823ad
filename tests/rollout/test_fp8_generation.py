"""Generation with FP8 weights: what the engine computes, and the correction of its mismatch with the trainer."""

import sys

import pytest
import torch

from tests.support import engines, formulas, oracle
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT
from tests.support.weight_sync import TWO_STEPS
from verl_like import ConfigError, load_config
from verl_like.platforms import fp8
from verl_like.rollout.hf import weights

FP8 = "rollout.quantization=fp8"
ROLLOUT_IS = "algorithm.rollout_correction.rollout_is"
NOT_ROUNDED = ("embed", "lm_head", "router", ".gate.weight", "conv1d", "_bias")


def load_rounded(path):
    """Load a model, and give each linear weight the nearest e4m3 value, with its row's largest scaled to 448."""
    model = oracle.load(path)
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and not any(part in name for part in NOT_ROUNDED):
                scales = weight.abs().amax(-1, keepdim=True) / 448
                nearest = ((weight.abs() / scales)[..., None] - levels).abs().argmin(-1)
                weight.copy_(weight.sign() * levels[nearest] * scales)
    return model


def find_gap(run, step, model):
    samples = run.samples(step)
    drawn = torch.tensor([value for sample in samples for value in sample["rollout_log_probs"]])
    return (drawn - torch.cat(formulas.log_probs(model, samples))).abs().mean()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        more("qwen3_moe", []),
        more("qwen2", ["model.lora_rank=4"]),
        more("qwen2", ["model.lora_rank=4", "model.quantization=nf4"]),
        more("qwen3_next", []),
        more("llama", ["rollout.name=hf", f"rollout.python={sys.executable}"]),
    ],
)
def test_each_sync_rounds_the_new_weights(run, model_path, family, settings):
    run.model = model_path(family)
    run.train(FP8, *TWO_STEPS, *settings)
    updated = run.role(1) / "huggingface"
    assert find_gap(run, 2, load_rounded(updated)) < 1e-3 < find_gap(run, 2, oracle.load(updated)) / 10


@pytest.mark.exhaustive
def test_the_gradient_is_weighted_by_the_truncated_ratio_and_the_mismatch_is_logged(run):
    run.train(FP8, *KEEP_GRADIENT)
    model, samples = oracle.load(run.model), run.samples(1)
    terms, differences = [], []
    for sample, own in zip(samples, formulas.log_probs(model, samples), strict=True):
        drawn = torch.tensor(sample["rollout_log_probs"])
        weight = (own.detach() - drawn).exp().clamp(max=2)
        terms.append(-weight * torch.tensor(sample["advantages"]) * (own - own.detach()).exp())
        differences.append((own.exp() - drawn.exp()).abs())
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)
    logged = run.metrics[1]["training/rollout_probs_diff_mean"]
    assert logged > 1e-4 and logged == pytest.approx(torch.cat(differences).mean().item(), rel=1e-2)


@pytest.mark.contract
def test_it_learns(run):
    task = ["custom_reward_function.name=early_letters", "data.max_response_length=7", "rollout.n=8"]
    run.train(FP8, *task, "trainer.total_training_steps=10", "trainer.save_freq=-1")
    assert run.metrics[10]["critic/score/mean"] > run.metrics[1]["critic/score/mean"] + 0.25
    assert run.metrics[1]["actor/rollout_is_mean"] != 1


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ([], None),
        ([FP8], "token"),
        ([f"actor_rollout_ref.{FP8}"], "token"),
        ([FP8, f"{ROLLOUT_IS}=sequence"], "sequence"),
        ([FP8, f"{ROLLOUT_IS}=null"], None),
        ([FP8, "algorithm=spin"], None),
    ],
)
def test_the_correction_is_on_unless_the_user_chose(settings, level):
    assert load_config(["algorithm=grpo", *settings]).algorithm.rollout_correction.rollout_is == level


@pytest.mark.exhaustive
def test_a_device_with_fp8_units_holds_and_multiplies_in_fp8(run, model_path, monkeypatch):
    """The CPU's emulation of torch's FP8 matmul stands in for them."""
    operands, scaled_mm = set(), fp8.scaled_mm
    monkeypatch.setattr(weights, "has_fp8_matmul", lambda *arguments: not fp8.find_matmul_failure(*arguments))
    monkeypatch.setattr(
        fp8, "scaled_mm", lambda *each: operands.add((each[1].dtype, *each[1].shape)) or scaled_mm(*each)
    )
    run.model = model_path("qwen2")
    run.train(FP8, *TWO_STEPS)
    assert (torch.float8_e4m3fn, 32, 48) in operands

    model = load_rounded(run.role(1) / "huggingface")
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, inputs: fp8.round_rows(inputs[0]))
    assert find_gap(run, 2, model) < find_gap(run, 2, load_rounded(run.role(1) / "huggingface")) / 10


def test_a_wrong_fp8_matmul_is_not_used(monkeypatch):
    monkeypatch.setattr(fp8, "scaled_mm", lambda left, right, rows, *_: left.float() @ right.float() * rows)
    assert "off by" in fp8.find_matmul_failure(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("case", [engines.case("vllm", more=True)])
def test_vllm_quantizes_each_update_again(run, model_path, case):
    run.model = model_path("qwen3", **engines.WIDE)
    run.train(FP8, "model.dtype=bfloat16", *TWO_STEPS, *engines.settings(case[0]))
    updated = run.role(1) / "huggingface"
    gaps = [find_gap(run, 2, model) for model in (load_rounded(updated), oracle.load(updated), load_rounded(run.model))]
    assert gaps[0] < gaps[1] < gaps[2] / 5


def test_remote_servers_are_refused():
    with pytest.raises(ConfigError, match=r"rollout\.quantization cannot change the servers"):
        load_config([FP8, "rollout.remote.urls=[http://localhost:1]"])


@pytest.mark.parametrize("case", [engines.case("sglang", more=True)])
def test_an_engine_that_cannot_quantize_an_update_is_refused(run, case):
    with pytest.raises(ConfigError, match=r"cannot take new weights .* Remove rollout\.quantization"):
        run.train(FP8, *engines.settings(case[0]))
