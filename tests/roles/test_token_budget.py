"""The choice of token budget and activation recomputation on a device, and the memory available on its host."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from tests.support import parity
from tests.support.allocations import HostAllocations
from verl_like import Batch
from verl_like.algorithms import ClippedPolicy
from verl_like.platforms import CPU, host_memory

GIB = 2**30


@pytest.fixture
def build(local_pool, platform, monkeypatch):
    """Build roles as on an accelerator whose memory is scaled down to tiny models."""
    for name, value in {
        "max_activation_fraction": 1.0,
        "saturating_tokens": 16384,
        "min_training_tokens": 8192,
        "max_micro_batch_scale": 4,
    }.items():
        monkeypatch.setattr(platform, name, value)
    monkeypatch.setattr(platform, "memory", lambda: 2**27)
    return partial(parity.build, local_pool, recompute="auto")


@pytest.mark.parametrize("strategy", ["fsdp", "megatron"])
def test_a_role_that_comes_later_takes_room_from_the_activations(build, model_path, tmp_path, strategy):
    actor, batch = build(model_path(num_hidden_layers=4), strategy=strategy), parity.ragged_batch()

    def peak():
        with HostAllocations() as allocations:
            actor.update(batch.select_columns(batch.names), ClippedPolicy())
        return allocations.peak

    alone, kept = actor.runner.plan, peak()
    assert not alone.gradient_checkpointing and alone.token_budget >= 8192
    other = build(model_path(hidden_size=512, intermediate_size=1536), "other")
    assert peak() < 0.8 * kept and actor.runner.plan.gradient_checkpointing and actor.runner.token_budget >= 8192
    other.workers.remove_workers()
    assert peak() > 0.9 * kept and actor.runner.plan == alone


def count_passes(role, batch):
    """Count how often each layer of an FSDP role runs in an update."""
    layers = role.workers.pool._ranks._rank._workers[role.workers.name].engine._model.model.layers
    passes = Counter()
    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.mlp.register_forward_pre_hook(lambda *_, index=index: passes.update([index])))
        role.update(batch.select_columns(batch.names), ClippedPolicy())
    return list(passes.values())


def test_only_the_layers_that_memory_needs_are_recomputed(build, model_path, tmp_path):
    path, batch = model_path(num_hidden_layers=8), parity.ragged_batch()
    actor = build(path)
    plan, activations = actor.runner.plan, actor.runner.info.footprint.activations
    assert 0 < plan.recomputed_layers < 8 and f"in {plan.recomputed_layers} of 8 layers" in str(plan)
    with_one_fewer = activations.per_token(plan.recomputed_share) / activations.per_token(plan.recomputed_share - 1 / 8)
    assert plan.token_budget * with_one_fewer < 8192 <= plan.token_budget
    assert count_passes(actor, batch) == [2] * plan.recomputed_layers + [1] * (8 - plan.recomputed_layers)
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)


def test_every_layer_is_recomputed_when_one_sequence_runs_out_of_memory(build, model_path, tmp_path):
    path, batch = model_path(), Batch.from_token_ids([[5] * 1000], [[6] * 24])
    batch["advantages"] = torch.ones(1)
    actor, errors = build(path, ppo_max_token_len_per_gpu=1024), [torch.OutOfMemoryError("out of memory")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    assert not actor.runner.plan.recomputed_layers
    actor.workers.pool._ranks._rank._workers["actor"].engine._model.model.norm.register_forward_hook(fail_once)
    assert count_passes(actor, batch) == [1 + 2, 1 + 2] and not errors
    resumed = build(path, "resumed")
    resumed.checkpointer.load(tmp_path, actor.checkpointer.save(tmp_path))
    assert count_passes(resumed, parity.ragged_batch()) == [2, 2]


def test_a_checkpoint_keeps_its_larger_budget_by_recomputing_more(build, model_path, tmp_path):
    """Such as one from before layers were chosen, when all of them were recomputed."""
    actor = build(model_path(num_hidden_layers=8))
    fresh = actor.runner.plan
    actor.checkpointer.load(tmp_path, actor.checkpointer.save(tmp_path) | {"token_budget": 16384})
    actor.runner.fit_to_memory()
    assert fresh.token_budget < actor.runner.token_budget == 16384
    assert fresh.recomputed_layers < actor.runner.plan.recomputed_layers


def test_bfloat16_has_room_for_more_tokens(build, model_path, platform, monkeypatch):
    monkeypatch.setattr(platform, "min_training_tokens", 0)
    float32, bfloat16 = (build(model_path(num_hidden_layers=8), dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert 1.5 * float32.runner.token_budget < bfloat16.runner.token_budget < 16384


def test_recomputation_is_turned_on_to_fit_the_users_token_budget(build, model_path):
    small, large = (build(model_path(), ppo_max_token_len_per_gpu=budget) for budget in (2000, 60_000))
    assert (small.runner.plan.gradient_checkpointing, large.runner.plan.gradient_checkpointing) == (False, True)
    assert (small.runner.token_budget, large.runner.token_budget) == (2000, 60_000)


def test_a_checkpoints_budget_is_kept_unless_it_no_longer_fits(build, model_path, tmp_path):
    state = build(model_path()).checkpointer.save(tmp_path)
    for saved in (100, 10**6):
        actor = build(model_path())
        fitting = actor.runner.token_budget
        actor.checkpointer.load(tmp_path, state | {"token_budget": saved})
        build(model_path(), "other")
        actor.log_probs(parity.ragged_batch())
        assert actor.runner.token_budget == min(saved, fitting)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 3 * GIB, "memory.current": 2 * GIB, "memory.stat": f"anon 5\ninactive_file {GIB}"}),
        ("0::/", {"memory.max": 3 * GIB, "memory.current": GIB}),  # A sandbox with no memory.stat.
        (  # Slurm limits the job, and runs a task below it.
            "0::/job/step",
            {"job/step/memory.max": "max", "job/step/memory.current": 1, "job/step/memory.stat": "anon 1"}
            | {"job/memory.max": 3 * GIB, "job/memory.current": GIB, "job/memory.stat": "active_file 0"},
        ),
        (  # Version 1, in a container that sees its own cgroup as the root.
            "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f",
            {"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.usage_in_bytes": 3 * GIB}
            | {"memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}"},
        ),
    ],
)
def test_host_memory_is_within_the_cgroup_limit(tmp_path, monkeypatch, own, files):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    assert (host_memory.total(), host_memory.available(), CPU().memory()) == (3 * GIB, 2 * GIB, 3 * GIB)
