"""Muon under FSDP, against its formula on the singular values and against `torch.optim.Muon`."""

import asyncio
import math
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import oracle, parity
from tests.support.matrices import more, only
from verl_like import ConfigError, UserError, load_config
from verl_like.cluster import Pool
from verl_like.config.role_overrides import role_overrides
from verl_like.config.sections.training import OptimConfig
from verl_like.training.fsdp import muon
from verl_like.training.hidden_matrices import find_hidden_matrices

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
# With a smaller epsilon, AdamW would turn a gradient that is only rounding into a whole step.
MUON = OptimConfig(optimizer="muon", lr=3e-3, weight_decay=0.5, clip_grad=0.3, eps=1e-4)
NOT_HIDDEN = ("embed", "lm_head", "norm", "bias", "conv", "A_log")


def orthogonalize(matrix):
    """Apply the quintic polynomials to the singular values themselves, in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp_min(1e-7)
    for a, b, c in QUINTIC:
        values = a * values + b * values**3 + c * values**5
    return (left * values[..., None, :] @ right).float()


def train_by_formula(path, batches):
    """Train a Transformers model as `MUON` says, and return its weights."""
    model = oracle.load(path)
    hidden = [p for name, p in model.named_parameters() if p.ndim > 1 and not any(word in name for word in NOT_HIDDEN)]
    others = [p for p in model.parameters() if all(p is not each for each in hidden)]
    adamw = torch.optim.AdamW(others, MUON.lr, eps=MUON.eps, weight_decay=MUON.weight_decay)
    momenta = [torch.zeros_like(p) for p in hidden]
    for batch in batches:
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        parity.hf_loss(model, batch).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), MUON.clip_grad) > MUON.clip_grad
        adamw.step()
        for p, momentum in zip(hidden, momenta, strict=True):
            momentum.mul_(0.95).add_(p.grad, alpha=0.05)
            update = torch.stack([orthogonalize(each) for each in momentum.view(-1, *p.shape[-2:])]).view_as(p)
            p.data -= MUON.lr * (MUON.weight_decay * p.data + math.sqrt(max(p.shape[-2:])) * update)
    return model.state_dict()


def assert_has_weights(role, expected, directory):
    role.checkpointer.export(directory)
    actual = oracle.load(directory / "huggingface").state_dict()
    torch.testing.assert_close(actual, expected, atol=MUON.lr / 50, rtol=0)


@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "offload"),
    [("qwen3_moe", True), *(more(name, False) for name in ("qwen2", "deepseek_v3", "gpt_oss", "qwen3_next", "mamba"))],
)
def test_updates_follow_the_formula_with_each_expert_apart(local_pool, model_path, tmp_path, family, offload):
    path, batches = model_path(family), [parity.ragged_batch(2, seed) for seed in range(2)]
    actor = parity.build(local_pool, path, optim=MUON, optimizer_offload=offload)
    for batch in batches:
        actor.update(batch.select_columns(batch.names), parity.grpo_loss())
    assert_has_weights(actor, train_by_formula(path, batches), tmp_path)


@pytest.mark.parametrize(
    ("num_workers", "family", "settings"),
    [
        more(2, "qwen3_moe", {}),
        more(2, "qwen3_moe", {"expert_parallel_size": 2, "optimizer_offload": True}),
        more(3, "deepseek_v3", {}),  # Uneven shards.
        more(4, "qwen3_moe", {"expert_parallel_size": 2}),  # An expert's rows are sharded too.
        more(4, "qwen3_moe", {"fsdp_size": 2}),
    ],
)
@pytest.mark.cluster
def test_sharded_updates_follow_the_formula_and_reshard(platform, model_path, tmp_path, num_workers, family, settings):
    path, batches = model_path(family), [parity.ragged_batch(2, seed) for seed in range(3)]
    with asyncio.Runner() as runner:
        with Pool(platform, runner.get_loop(), num_workers) as pool:
            actor = parity.build(pool, path, optim=MUON, **settings)
            for batch in batches[:2]:
                actor.update(batch.select_columns(batch.names), parity.grpo_loss())
            state = actor.checkpointer.save(tmp_path / "saved")
        with Pool(platform, runner.get_loop(), launcher="local") as pool:
            actor = parity.build(pool, path, optim=MUON)
            actor.checkpointer.load(tmp_path / "saved", state)
            actor.update(batches[2].select_columns(batches[2].names), parity.grpo_loss())
            assert_has_weights(actor, train_by_formula(path, batches), tmp_path)


@pytest.mark.parametrize(
    ("adjust_lr_fn", "settings"),
    [
        ("original", {"muon_scale_mode": "shape_scaling", "muon_nesterov": True}),
        ("match_rms_adamw", {"muon_extra_scale_factor": 0.2}),
        ("match_rms_adamw", {"muon_match_adamw_update_rms": True, "betas": [12 / 13, 0.999]}),
    ],
)
def test_the_keys_give_the_updates_of_torchs_muon(monkeypatch, adjust_lr_fn, settings):
    monkeypatch.setattr(muon, "_MAX_BATCH_NUMEL", 1)
    config = replace(MUON, muon_coefficient_type="simple", muon_momentum=0.8, **settings)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*fans, bias=False) for fans in ((8, 32), (32, 8), (8, 32))))
    model.get_output_embeddings = lambda: None
    before = [p.detach().clone() for p in model.parameters()]
    expected = [p.clone() for p in before]
    theirs = torch.optim.Muon(expected, config.lr, 0.5, 0.8, config.muon_nesterov, adjust_lr_fn=adjust_lr_fn)
    ours = muon.Muon(find_hidden_matrices(model), config, torch.float32)
    momenta = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    for _ in range(3):
        grads = {name: torch.randn_like(momentum) for name, momentum in momenta.items()}
        for p, (name, grad) in zip(expected, grads.items(), strict=True):
            p.grad = grad.clone()
            ours.update_momentum(momenta[name], grad)
        theirs.step()
        ours.update_weights(grads, config.lr)
    for actual, wanted, start in zip(model.parameters(), expected, before, strict=True):
        assert (actual - wanted).norm() < 0.04 * (wanted - start).norm()  # Torch's iterations are in bfloat16.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("coefficients", "steps", "error"), [("quintic", 5, 0.06), ("polar_express", 9, 0.02)])
def test_newton_schulz_brings_singular_values_to_one_and_keeps_zero(dtype, coefficients, steps, error):
    matrices = torch.randn(3, 96, 24, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e6, 1e-6, 0])[:, None, None]
    result = muon.newton_schulz(matrices, coefficients, steps, dtype).float()
    left, _, right = torch.linalg.svd(matrices[:2], full_matrices=False)
    assert torch.linalg.matrix_norm(result[:2] - left @ right, 2).max() < error + 8 * torch.finfo(dtype).eps
    assert not result[2].any()


@pytest.mark.parametrize(
    ("family", "name", "fans"),
    [
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj", lambda c: (2 * c.intermediate_size, c.hidden_size)),
        ("qwen3_moe", "model.layers.0.mlp.experts.down_proj", lambda c: (c.hidden_size, c.moe_intermediate_size)),
        ("gpt2", "transformer.h.0.attn.c_attn.weight", lambda c: (3 * c.hidden_size, c.hidden_size)),
    ],
)
def test_fans_are_read_whichever_way_a_matrix_is_stored(model_path, family, name, fans):
    model = oracle.load(model_path(family))
    assert find_hidden_matrices(model)[name][1:3] == fans(model.config)


@pytest.mark.exhaustive
def test_lora_on_stacked_experts_takes_each_expert_apart(model_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=["layers.0.mlp.experts.gate_up_proj"])
    model = peft.inject_adapter_in_model(lora, oracle.load(model_path("qwen3_moe")))
    matrices = {name: each for name, each in find_hidden_matrices(model).items() if each.weight.requires_grad}
    grads = {name: torch.randn_like(each.weight) for name, each in matrices.items()}
    for each in matrices.values():
        each.weight.data.zero_()
    muon.Muon(matrices, MUON, torch.float32).update_weights({name: grad.clone() for name, grad in grads.items()}, 1)
    (a, b), (a_grad, b_grad) = (each.weight for each in matrices.values()), grads.values()
    for expert in range(4):
        for weight, grad in ((a.chunk(4)[expert], a_grad.chunk(4)[expert]), (b[:, expert::4], b_grad[:, expert::4])):
            expected = -math.sqrt(max(grad.shape)) * orthogonalize(grad)
            torch.testing.assert_close(weight, expected, atol=1e-3, rtol=0)


def test_a_value_head_and_per_head_norms_are_left_to_adamw():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.device("meta"):
        critic = transformers.Qwen2ForTokenClassification(transformers.Qwen2Config(**shape))
        cohere = transformers.CohereForCausalLM(transformers.CohereConfig(use_qk_norm=True, **shape))
    for model in (critic, cohere):
        projections = {name for name, _ in model.named_parameters() if name.endswith("_proj.weight")}
        assert find_hidden_matrices(model).keys() == projections


def test_the_name_takes_any_letter_case():
    config = load_config(
        ["actor.optim.optimizer=Muon", "critic.optim.optimizer=ADAMW", "+roles.a.optim.optimizer=MUON"]
    )
    assert (config.actor.optim.optimizer, config.critic.optim.optimizer) == ("muon", "adamw")
    assert role_overrides(config, "a") == {"optim.optimizer": "muon"}
    with pytest.raises(ConfigError, match=r"critic\.optim\.optimizer=muon runs on FSDP only"):
        load_config(["critic.optim.optimizer=muon", "actor.strategy=megatron"])


@pytest.mark.parametrize(("saved", "resumed"), only([("muon", "adamw")], [("muon", "adamw"), ("adamw", "muon")]))
def test_a_resume_with_another_optimizer_is_refused(run, saved, resumed):
    run.train("trainer.save_freq=1", f"actor.optim.optimizer={saved}")
    with pytest.raises(UserError, match=rf"holds the state of actor\.optim\.optimizer={saved}.*Set it back"):
        run.train("trainer.total_training_steps=2", f"actor.optim.optimizer={resumed}")
