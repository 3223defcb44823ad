"""The contract of a TrainEngine on one worker, through the Model role."""

import gc
import weakref
from functools import partial

import pytest
import torch

from tests.support import oracle, parity, tiny
from tests.support.matrices import more, only
from verl_like import UserError
from verl_like.algorithms import ClippedPolicy
from verl_like.algorithms.loss import Objective
from verl_like.algorithms.schedules import compute_learning_rate
from verl_like.config.sections.training import AGGREGATIONS, OptimConfig
from verl_like.roles.worker import ModelWorker
from verl_like.training.engine import AUX_LOSS_WEIGHTS

pytestmark = pytest.mark.contract

MEGATRON_FAMILIES = ["llama", "llama3", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"]
# Tied and untied heads, biases, soft caps and windows, experts, MLA, learned positions, and a model without packing.
IN_CI = ["qwen2", "qwen3", "gemma2", "qwen3_moe", "deepseek_v3", "gpt2", "minimax"]


@pytest.fixture(params=["fsdp", "megatron"])
def build(request, local_pool):
    return partial(parity.build, local_pool, strategy=request.param)


@pytest.mark.parametrize(
    ("strategy", "family"),
    [
        *(("fsdp", name) if name in IN_CI else more("fsdp", name) for name in (*tiny.FAMILIES, "minimax")),
        *(("megatron", name) if name in IN_CI else more("megatron", name) for name in MEGATRON_FAMILIES),
    ],
)
def test_the_gradient_is_that_of_transformers_at_any_budget(
    local_pool, model_path, tmp_path, caplog, precision, strategy, family
):
    batch, path = parity.ragged_batch(), model_path(family, **precision.changes_to(family))
    expected = parity.hf_gradient(path, batch)
    for recompute, budget in ((False, 1), (True, 40), (False, 10_000)):
        settings = {"recompute": recompute, "strategy": strategy, "ppo_max_token_len_per_gpu": budget}
        actor = parity.build(local_pool, path, dtype=precision.dtype, **settings)
        metrics = parity.assert_gradient(expected, actor, batch, parity.grpo_loss(), tmp_path, precision.gradient)
        assert metrics["ppo_kl"] == metrics["pg_clipfrac"] == 0
    assert ("padded batches" in caplog.text) == (family == "minimax")
    assert ("router/max_load" in metrics) == (family in ("qwen3_moe", "deepseek_v3", "afmoe", "minimax"))
    actor.checkpointer.save(tmp_path / "saved")
    exported, original = (oracle.load(place).state_dict() for place in (tmp_path / "saved/huggingface", path))
    torch.testing.assert_close(exported, original, rtol=precision.rounding, atol=0)


@pytest.mark.parametrize(
    ("build", "mode"),
    [
        *(("fsdp", mode) for mode in AGGREGATIONS),
        *only([("megatron", "seq-mean-token-mean")], [("megatron", mode) for mode in AGGREGATIONS]),
    ],
    indirect=["build"],
)
def test_each_aggregation_is_its_formula(build, model_path, tmp_path, precision, mode):
    batch, actor = parity.ragged_batch(), build(model_path(), dtype=precision.dtype, ppo_max_token_len_per_gpu=25)
    expected = parity.hf_gradient(model_path(), batch, mode=mode)
    parity.assert_gradient(expected, actor, batch, parity.grpo_loss(mode), tmp_path, precision.gradient)


def test_a_value_head_starts_at_zero_and_then_has_the_gradient_of_transformers(build, model_path, tmp_path):
    batch = parity.ragged_batch()
    assert not build(model_path("qwen2"), head="value").values(batch).any()
    parity.assert_critic_matches_hf(build, model_path("qwen2"), tmp_path)


def test_bfloat16_is_close(build, model_path, tmp_path):
    batch, actor = parity.ragged_batch(), build(model_path(), dtype="bfloat16")
    parity.assert_gradient(parity.hf_gradient(model_path(), batch), actor, batch, parity.grpo_loss(), tmp_path, 0.1)
    actor.checkpointer.save(tmp_path)
    assert '"dtype": "bfloat16"' in (tmp_path / "huggingface/config.json").read_text()


@pytest.mark.parametrize("offload", [None, "param_offload", "optimizer_offload"])
def test_mini_batches_and_epochs_are_plain_ppo_with_adamw(build, model_path, tmp_path, offload):
    batch, model = parity.ragged_batch(), oracle.load(model_path())
    settings = {"ppo_mini_batch_size": 2, "ppo_epochs": 2} | ({offload: True} if offload else {})
    actor = build(model_path(), optim=OptimConfig(lr=3e-3, clip_grad=0.5), **settings)
    other = build(model_path(seed=1), "other")  # It takes the device, before the update and after.
    metrics = actor.update(batch, ClippedPolicy(0.2, dual_clip=100))
    other.copy_from(actor)
    other.checkpointer.save(tmp_path / "copy")
    actor.checkpointer.save(tmp_path)

    rows = [batch.select([at]) for at in range(len(batch))]

    def log_probs(row):
        return oracle.log_probs(model, row["prompt_ids"][0], row["response_ids"].tolist(), parity.TEMPERATURE)[row.mask]

    old, optimizer = [log_probs(row).detach() for row in rows], torch.optim.AdamW(model.parameters(), 3e-3)
    for start in [0, 8, 16] * 2:
        ratios = [
            ((log_probs(row) - then).exp(), row["advantages"])
            for row, then in [*zip(rows, old, strict=True)][start:][:8]
        ]
        optimizer.zero_grad()
        oracle.aggregate([-torch.min(r * a, r.clamp(0.8, 1.2) * a) for r, a in ratios], "token-mean").backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
    assert metrics["pg_clipfrac"] > 0
    torch.testing.assert_close(batch["old_log_probs"][batch.mask], torch.cat(old), atol=1e-4, rtol=0)
    for saved in (tmp_path, tmp_path / "copy"):
        torch.testing.assert_close(
            oracle.load(saved / "huggingface").state_dict(), model.state_dict(), atol=2e-4, rtol=0
        )


def test_offloaded_tensors_take_no_device_memory(build, local_pool, model_path, tmp_path):
    def device_bytes(worker):
        engine = worker.engine
        if hasattr(engine, "_stages"):
            tensors = [
                *engine._stages[0].parameters(),
                *engine._optimizer.ddp.grad_buffers(),
                *engine._optimizer._offloadable_tensors(),
            ]
        else:
            moments = [value for by_name in engine._optimizer._moments.values() for value in by_name.values()]
            tensors = [getattr(value, "_local_tensor", value) for value in (*engine._model.parameters(), *moments)]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    batch, workers = parity.ragged_batch(), local_pool._ranks._rank._workers
    actor = build(model_path(), dtype="bfloat16", param_offload=True, optimizer_offload=True)
    before = actor.log_probs(batch)
    actor.update(batch, ClippedPolicy())
    build(model_path(), "other")
    assert device_bytes(workers["actor"]) == 0 < device_bytes(workers["other"])
    assert torch.equal(actor.log_probs(batch), before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_engine_trains_like_the_one_that_saved(build, model_path, tmp_path, dtype):
    batch, optim = parity.ragged_batch(), OptimConfig(lr=1e-3)
    first = build(model_path("deepseek_v3"), dtype=dtype, optim=optim)
    second = build(model_path("deepseek_v3", seed=1), "second", dtype=dtype, optim=optim, optimizer_offload=True)
    first.update(batch.select_columns(batch.names), parity.grpo_loss())
    second.checkpointer.load(tmp_path, first.checkpointer.save(tmp_path))
    for role in (first, second) * 2:
        role.update(batch.select_columns(batch.names), parity.grpo_loss())
    tolerance = 1e-4 if dtype == "float32" else 0.02  # A GPU adds in any order.
    assert (second.log_probs(batch) - first.log_probs(batch)).abs().mean() < tolerance


def test_groups_with_zero_gradient_skip_the_backward_pass(build, model_path, tmp_path, monkeypatch):
    rows = {"forward": [], "forward_backward": []}
    for name, seen in rows.items():
        original = getattr(ModelWorker, name)

        def counting(self, micro, *others, original=original, seen=seen):
            seen.append(sum(map(len, micro)))
            return original(self, micro, *others)

        counting.dispatch_mode = original.dispatch_mode
        monkeypatch.setattr(ModelWorker, name, counting)
    batch, actor = parity.ragged_batch(), build(model_path())
    batch["advantages"][4:13] = 0
    expected = parity.hf_gradient(model_path(), batch, kl=0, bonus=0)
    parity.assert_gradient(expected, actor, batch, ClippedPolicy(), tmp_path)
    assert rows == {"forward": [8], "forward_backward": [12]}
    actor.update(batch, parity.grpo_loss())  # A KL term moves every row.
    assert rows == {"forward": [8], "forward_backward": [12, 20]}


def test_the_optimizer_steps_when_no_row_has_a_gradient(build, model_path, tmp_path):
    batch, actor = parity.ragged_batch(), build(model_path(), optim=OptimConfig(lr=1.0))
    batch["advantages"] *= 0
    assert actor.update(batch, ClippedPolicy())["grad_norm"] == 0
    actor.checkpointer.save(tmp_path)
    decayed = {name: 0.99 * value for name, value in oracle.load(model_path()).state_dict().items()}
    torch.testing.assert_close(oracle.load(tmp_path / "huggingface").state_dict(), decayed)


def test_a_gradient_that_is_not_finite_is_skipped_and_then_stops_the_run(build, model_path):
    batch, actor = parity.ragged_batch(), build(model_path(), optim=OptimConfig(lr=0.1))
    before, bad = actor.log_probs(batch), batch.select_columns(batch.names)
    bad["advantages"] = torch.full([len(batch)], torch.inf)
    assert actor.update(bad, ClippedPolicy())["skipped_steps"] == 1
    assert torch.equal(actor.log_probs(batch), before)
    assert actor.update(batch, ClippedPolicy())["skipped_steps"] == 0
    assert not torch.equal(actor.log_probs(batch), before)
    with pytest.raises(UserError, match="not finite 3 times in a row"):
        for _ in range(3):
            actor.update(bad, ClippedPolicy())


def test_router_load_counts_the_choices_of_transformers(build, model_path):
    batch, model, chosen = parity.ragged_batch().select([0]), oracle.load(model_path("qwen3_moe")), []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(
            lambda _, __, routed: chosen.append(routed[2].flatten().bincount(minlength=4))
        )
    model(torch.tensor([[*batch["prompt_ids"][0], *batch["response_ids"][:-1]]]))
    busiest = [(counts.max() / counts.float().mean()).item() for counts in chosen]
    metrics = build(model_path("qwen3_moe"), recompute=True).update(batch, parity.grpo_loss())
    assert (metrics["router/max_load"], metrics["router/max_load_mean"]) == pytest.approx(
        (max(busiest), sum(busiest) / 2)
    )


def test_a_megatron_moe_model_is_freed_when_its_pool_closes(local_pool, model_path):
    actor = parity.build(local_pool, model_path("qwen3_moe"), strategy="megatron")
    actor.update(parity.ragged_batch().select([0]), parity.grpo_loss())
    model = weakref.ref(local_pool._ranks._rank._workers["actor"].engine._stages[0])
    local_pool.close()
    while gc.collect():
        pass
    assert model() is None


def test_an_objective_writes_the_column_that_weighs_the_router_z_loss():
    batch, objective = parity.ragged_batch(), Objective(ClippedPolicy().parts())
    objective.add_token_weights(batch)
    torch.testing.assert_close(batch[AUX_LOSS_WEIGHTS], batch.mask / batch.mask.sum())


def test_memory_decides_the_token_budget_and_activation_recomputation(build, model_path, platform, monkeypatch):
    def plan(memory):
        monkeypatch.setattr(platform, "memory", lambda: memory)
        return build(model_path(), recompute="auto").runner.plan

    roomy, tight = plan(2**36), plan(2**21)
    assert (roomy.gradient_checkpointing, tight.gradient_checkpointing) == (False, True)
    assert 1 < tight.token_budget < roomy.token_budget


def test_megatron_has_an_rms_norm_at_the_end_where_apex_is_installed(local_pool, model_path, monkeypatch):
    specs = pytest.importorskip("megatron.core.models.gpt.gpt_layer_specs")
    if not hasattr(specs, "LNImpl"):
        pytest.skip("only Megatron-Core 0.16 chooses the final norm by this name")
    monkeypatch.setattr(specs, "LNImpl", pytest.importorskip("megatron.core.fusions.fused_layer_norm").FusedLayerNorm)
    batch = parity.ragged_batch()
    fsdp, megatron = (parity.build(local_pool, model_path(), strategy=each) for each in ("fsdp", "megatron"))
    torch.testing.assert_close(megatron.log_probs(batch), fsdp.log_probs(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_an_out_of_memory_error_in_bfloat16_leaves_no_stale_fsdp_state(local_pool, model_path, tmp_path, when):
    """Only in bfloat16 does one rank go through FSDP, whose state the error leaves halfway."""
    if when == "backward" and local_pool.platform.device.type == "sim":
        pytest.skip("an error in a backward pass aborts the simulated device")
    batch, errors = parity.ragged_batch(), [torch.OutOfMemoryError("out of memory")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    build = partial(parity.build, local_pool, model_path(), dtype="bfloat16", recompute=True)
    actor, control = build(ppo_max_token_len_per_gpu=80), build("control", ppo_max_token_len_per_gpu=40)
    layer = local_pool._ranks._rank._workers["actor"].engine._model.model.layers[0].mlp
    (layer.register_forward_hook if when == "forward" else layer.register_full_backward_hook)(fail_once)
    for number in range(2):
        found, expected = (
            parity.gradient_of_update(role, batch, parity.grpo_loss(), tmp_path / f"{role.name}{number}")[0]
            for role in (actor, control)
        )
        oracle.assert_same_gradient(found, expected, 0.02)
    assert not errors and actor.runner.token_budget == 40


def test_learning_rate_schedules():
    def rates(**settings):
        return [compute_learning_rate(OptimConfig(lr=2.0, **settings), done, 6) for done in range(7)]

    assert rates() == [2] * 7
    assert rates(lr_warmup_steps=2) == rates(lr_warmup_steps_ratio=0.4) == [0, 1, 2, 2, 2, 2, 2]
    cosine = rates(lr_scheduler_type="cosine", lr_warmup_steps=2, min_lr_ratio=0.5)
    assert cosine == pytest.approx([1, 1.5, 2, 1.5 + 0.5**1.5, 1.5, 1.5 - 0.5**1.5, 1])
