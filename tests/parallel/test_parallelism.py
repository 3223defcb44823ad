"""Each combination of FSDP, HSDP, TP, PP, CP and EP, on real workers, has the gradient of plain Transformers."""

import asyncio
import re
from contextlib import ExitStack
from datetime import timedelta
from functools import cache, partial
from itertools import count, product

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from tests.support import by_reference, oracle, parity, routing
from tests.support.allocations import CheckpointMemoryMeter
from tests.support.matrices import more, only
from tests.support.megatron_models import save_variant
from tests.support.memory_faults import MemoryFaults
from verl_like import Batch, ConfigError, load_config
from verl_like.algorithms import ClippedValue, CrossEntropy, Loss, Terms
from verl_like.cluster import Pool, WorkerGroup, broadcast
from verl_like.config.sections.training import OptimConfig
from verl_like.errors import WorkerError
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import get_platform

pytestmark = pytest.mark.cluster

NAMES = (f"role_{number}" for number in count())
MEGATRON = {"strategy": "megatron"}
TENSOR, PIPELINE = MEGATRON | {"tensor_model_parallel_size": 2}, MEGATRON | {"pipeline_model_parallel_size": 2}
EXPERTS, ULYSSES = {"expert_parallel_size": 2}, {"context_parallel_size": 2}
RING = ULYSSES | {"context_parallel_mode": "ring"}
DEEP = {"num_hidden_layers": 5}
# Between them they have every kind of parallelism, and all take the pool of four.
IN_CI = {
    *("ring of four with a window", "sharded experts with ulysses", "hsdp with experts"),
    *("megatron tensor x ring", "megatron tensor x pipeline x experts", "megatron pp4 x vpp2"),
}


@pytest.fixture(scope="module")
def pools():
    with asyncio.Runner() as runner, ExitStack() as stack:
        yield cache(lambda world_size: stack.enter_context(Pool(get_platform("cpu"), runner.get_loop(), world_size)))


@pytest.fixture
def build(pools):
    """Build a role on a pool of two or of four workers."""
    roles = []

    def make(world_size, path, **settings):
        roles.append(parity.build(pools(world_size), path, next(NAMES), **settings))
        return roles[-1]

    yield make
    for role in roles:
        role.workers.remove_workers()
    for pool in {role.workers.pool for role in roles}:
        WorkerGroup(pool, "cleaner", parity.ProcessGroupCleaner).remove_workers()


def case(name, world_size, family, settings, **shape):
    return (pytest.param if name in IN_CI else more)(world_size, family, shape, settings, id=name)


@pytest.mark.parametrize(
    ("world_size", "family", "shape", "settings"),
    [
        case("ulysses", 2, "gemma2", ULYSSES),
        case("ulysses with fewer KV heads than ranks", 4, "qwen3", {"context_parallel_size": 4, "recompute": True}),
        case("ring", 2, "deepseek_v3", RING),
        case("ring of four with a window", 4, "gemma2", RING | {"context_parallel_size": 4, "recompute": True}),
        case("ring x dp", 4, "gemma3_text", RING),
        case("experts", 2, "qwen3_moe", EXPERTS),
        case("sharded experts with ulysses", 4, "deepseek_v3", EXPERTS | ULYSSES | {"recompute": True}),
        case("hsdp", 4, "llama", {"fsdp_size": 2}),
        case("hsdp with experts", 4, "afmoe", EXPERTS | {"fsdp_size": 2}),
        case("replicated", 2, "llama", {"fsdp_size": 1}),
        case("offloads", 2, "qwen3_moe", {"param_offload": True, "optimizer_offload": True}),
        case("megatron data", 2, "llama3", MEGATRON | {"param_offload": True, "optimizer_offload": True}),
        case("megatron tensor", 2, "qwen2", TENSOR),
        case("megatron tensor without sequence parallelism", 2, "qwen3", TENSOR | {"sequence_parallel": False}),
        case("megatron tensor mla", 2, "deepseek_v3", TENSOR | {"expert_tensor_parallel_size": 2}),
        case("megatron tensor with unsplit experts", 2, "qwen3_moe", TENSOR),
        case("megatron pipeline", 2, "llama", PIPELINE, **DEEP),
        case("megatron virtual", 2, "qwen3", PIPELINE | {"virtual_pipeline_model_parallel_size": 2}, **DEEP),
        case("megatron experts", 2, "qwen3_moe", MEGATRON | EXPERTS),
        case("megatron ulysses", 2, "llama3", MEGATRON | ULYSSES),
        case("megatron ulysses mla", 2, "deepseek_v3", MEGATRON | ULYSSES),
        case("megatron tensor x ring", 4, "qwen3", TENSOR | RING | {"recompute": True}),
        case("megatron tensor x pipeline", 4, "qwen2", TENSOR | PIPELINE),
        case("megatron tensor x pipeline x experts", 4, "deepseek_v3", TENSOR | PIPELINE | EXPERTS, **DEEP),
        case(
            "megatron pp4 x vpp2",
            4,
            "llama",
            MEGATRON | {"pipeline_model_parallel_size": 4, "virtual_pipeline_model_parallel_size": 2},
            num_hidden_layers=9,
        ),
    ],
)
def test_the_gradient_and_update_are_those_of_transformers(
    build, model_path, tmp_path, world_size, family, shape, settings
):
    path, batch = model_path(family, **shape), parity.ragged_batch()
    actor = build(world_size, path, ppo_max_token_len_per_gpu=30, **settings)
    one_token = batch.select([1])  # Most ranks have nothing.
    expected = oracle.log_probs(
        oracle.load(path), one_token["prompt_ids"][0], one_token["response_ids"].tolist(), parity.TEMPERATURE
    )
    torch.testing.assert_close(actor.log_probs(one_token), expected, atol=1e-4, rtol=0)
    if settings.get("param_offload"):
        build(world_size, path)  # Takes the device.
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)

    # Groups so small that none is split: each runs its prompt once, and all but the last token of two responses.
    groups = Batch.from_token_ids([[3 + row // 2, 4, 5] for row in range(18)], [[6, 7], [8, 9]] * 9)
    before = actor.runner.computed_tokens
    actor.evaluate(groups, CrossEntropy())
    assert actor.runner.computed_tokens - before == 9 * (3 + 2 * 1)


SHORT_OF_MEMORY = [
    pytest.param("deepseek_v3", EXPERTS | ULYSSES | {"recompute": True}, True, id="sharded experts with ulysses"),
    pytest.param("qwen3_moe", TENSOR | PIPELINE | EXPERTS, False, id="megatron tensor x pipeline x experts"),
    more("llama", {}, False, id="unsharded"),
    more("llama", {"fsdp_size": 2}, True, id="hsdp"),
    more("qwen3_moe", EXPERTS | {"fsdp_size": 2}, False, id="unsharded hsdp with experts"),
    more("llama", RING, True, id="ring x dp"),
    more("llama", MEGATRON, False, id="megatron data"),
    more("llama", TENSOR | RING | {"recompute": True}, False, id="megatron tensor x ring"),
    more("qwen3_moe", TENSOR | {"expert_tensor_parallel_size": 2}, False, id="megatron split experts x data"),
    more("llama", PIPELINE | {"virtual_pipeline_model_parallel_size": 2}, False, id="megatron virtual x data"),
]


@pytest.mark.parametrize(("family", "settings", "reshards"), SHORT_OF_MEMORY)
def test_a_pass_in_which_a_rank_runs_out_of_memory_is_run_again_in_place(
    request, pools, build, model_path, tmp_path, family, settings, reshards
):
    faults = WorkerGroup(pools(4), "faults", MemoryFaults, reshards)
    request.addfinalizer(faults.remove_workers)
    layers = 4 if "virtual_pipeline_model_parallel_size" in settings else 2
    path, batch, loss = model_path(family, num_hidden_layers=layers), parity.ragged_batch(3), parity.grpo_loss()
    actor = build(4, path, ppo_max_token_len_per_gpu=30, **settings)
    expected, pids, recoveries = parity.hf_gradient(path, batch), faults.pid(), actor.runner._recoveries

    def update(allocations):
        recoveries.token_budgets.clear()
        faults.arm(actor.workers, allocations)
        metrics = actor.update(batch.select_columns(batch.names), loss)
        assert actor.runner.token_budget == (15 if any(allocations.values()) else 30)
        assert metrics["grad_norm"] == pytest.approx(oracle.norm(expected), rel=1e-3), allocations
        return metrics

    faults.arm(actor.workers, {1: 400})  # In the first pass of all, from which Megatron's DDP learns its buckets.
    first = parity.assert_gradient(expected, actor, batch, loss, tmp_path)
    assert actor.runner.token_budget == 15 and recoveries.counts["out_of_memory"] == 1
    if request.config.getoption("exhaustive"):
        update(dict.fromkeys(range(4), 0))
        totals = faults.count()
        for rank, share in zip((0, 3, 2, 1, 0), (0.0, 0.3, 0.6, 0.9, 1.0), strict=True):
            metrics = update({rank: max(int(share * totals[rank]), 1)})
            assert metrics | {"lr": 0} == pytest.approx(first | {"lr": 0}, rel=1e-3, abs=1e-5)
        recoveries.token_budgets.clear()
        faults.arm(actor.workers, {0: int(0.8 * totals[0]), 3: int(0.8 * totals[3])})
        parity.assert_gradient(expected, actor, batch, loss, tmp_path)
        log_probs = actor.log_probs(batch)
        faults.arm(actor.workers, {2: 50}, "forward")
        torch.testing.assert_close(actor.log_probs(batch), log_probs, atol=1e-4, rtol=0)
        assert recoveries.counts["out_of_memory"] == 8
    assert faults.pid() == pids and actor.workers.pool.is_healthy


LAYOUTS = {
    "tensor": (2, TENSOR),
    "pipeline": (2, PIPELINE),
    "virtual": (2, PIPELINE | {"virtual_pipeline_model_parallel_size": 2}),
    "experts": (2, MEGATRON | EXPERTS),
    "all three": (4, TENSOR | PIPELINE | EXPERTS | {"recompute": True}),
    "split experts": (2, TENSOR | {"expert_tensor_parallel_size": 2}),
    "no sequence parallelism": (2, TENSOR | {"sequence_parallel": False}),
    "ulysses": (2, MEGATRON | ULYSSES),
    "tensor x ring": (4, TENSOR | RING),
}
KINDS_IN_LAYOUTS = [
    *product(
        ["glm4_moe", "glm4_moe with every option", "deepseek_v3", "deepseek_v3 with every option", "gpt_oss"],
        ["tensor", "pipeline", "experts", "all three"],
    ),
    *product(["qwen3_5_moe"], ["tensor", "pipeline", "experts", "all three", "split experts"]),
    *product(["qwen3_5_text"], ["tensor", "pipeline", "virtual", "no sequence parallelism"]),
    *product(["gpt_oss", "qwen3_next"], ["ulysses", "tensor x ring"]),
    ("glm4_moe with every option", "split experts"),
]


@pytest.mark.parametrize(("variant", "layout"), only([("glm4_moe with every option", "all three")], KINDS_IN_LAYOUTS))
def test_megatron_splits_every_kind_of_layer(build, tmp_path, variant, layout):
    path, batch, (world_size, settings) = (
        save_variant(tmp_path / "model", variant),
        parity.ragged_batch(3),
        LAYOUTS[layout],
    )
    actor = build(world_size, path, ppo_max_token_len_per_gpu=60, **settings)
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["glm4_moe with every option", "gpt_oss", "qwen3_5_text", "qwen3_5_moe"])
def test_megatron_resumes_every_kind_of_layer_in_another_layout(build, tmp_path, variant):
    first, optim = TENSOR if variant == "qwen3_5_text" else TENSOR | EXPERTS, OptimConfig(lr=1e-3, eps=1e-4)
    original = build(2, save_variant(tmp_path / "0", variant), optim=optim, **first)
    resumed = build(2, save_variant(tmp_path / "1", variant, seed=1), optim=optim, **PIPELINE)
    original.update(parity.ragged_batch(2), parity.grpo_loss())
    resumed.checkpointer.load(tmp_path, original.checkpointer.save(tmp_path))
    weights = []
    for name, role in (("original", original), ("resumed", resumed)):
        role.update(parity.ragged_batch(2, seed=1), parity.grpo_loss())
        role.checkpointer.save(tmp_path / name)
        weights.append(safetensors.torch.load_file(tmp_path / name / "huggingface/model.safetensors"))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize("layout", only([], ["pipeline", "all three", "tensor x ring"]))
def test_megatron_replays_the_recorded_experts_in_any_layout(build, tmp_path, layout):
    model = oracle.load(path := save_variant(tmp_path / "model", "glm4_moe with every option"))
    batch, (world_size, settings) = routing.build_batch(model), LAYOUTS[layout]
    actor = build(world_size, path, routed_experts="replay", ppo_max_token_len_per_gpu=60, **settings)
    parity.assert_gradient(routing.hf_gradient(model, batch), actor, batch, parity.grpo_loss(), tmp_path)


@pytest.mark.parametrize("layout", only([], ["tensor", "ulysses"]))
def test_megatron_counts_the_routing_mismatch_as_fsdp_does(build, model_path, layout):
    batch = routing.build_batch(oracle.load(path := model_path("qwen3_moe")))
    roles = (build(2, path, routed_experts="compare", **settings) for settings in (LAYOUTS[layout][1], {}))
    actual, expected = (role.evaluate(batch, parity.grpo_loss()) for role in roles)
    assert 0.5 < actual["router/layer_mismatch_share"] < actual["router/mismatch_share"] < 1
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("world_size", "own", "teachers"), [(4, TENSOR, {}), more(2, ULYSSES, PIPELINE)])
def test_hidden_states_and_experts_travel_by_reference(build, model_path, tmp_path, world_size, own, teachers):
    student = build(world_size, path := model_path("qwen3_moe"), routed_experts="replay", **own)
    by_reference.assert_routed_experts_go_round_the_driver(student, path, tmp_path)
    paths = [model_path("llama", seed=1, hidden_size=size, head_dim=8) for size in (32, 2048)]
    roles = [(build(world_size, each, **teachers), each) for each in paths]
    by_reference.assert_hidden_states_go_round_the_driver(student, path, roles, tmp_path)


class OpenCollectives:
    """A worker that tells which of a Megatron worker's buckets are being reduced and gathered."""

    def __init__(self, platform):
        pass

    @broadcast
    def read(self, worker):
        modules = worker.engine._optimizer.ddp.modules
        groups = [group for each in modules for group in each.bucket_groups + each.expert_parallel_bucket_groups]
        return [(bool(group.grad_reduce_handle), bool(group.param_gather_handle)) for group in groups]


@pytest.mark.parametrize(
    ("world_size", "family", "settings"),
    [
        (4, "qwen3_moe", MEGATRON | EXPERTS),
        more(2, "qwen2", MEGATRON | {"recompute": True, "param_offload": True, "optimizer_offload": True}),
        more(4, "qwen2", PIPELINE),
        more(4, "qwen3", PIPELINE | {"virtual_pipeline_model_parallel_size": 2}),
        more(4, "deepseek_v3", TENSOR),
        more(4, "qwen2", MEGATRON | ULYSSES),
        more(4, "llama", TENSOR | RING),
    ],
)
def test_megatrons_overlapped_collectives_change_no_gradient(build, model_path, tmp_path, world_size, family, settings):
    path, batch = (
        model_path(family, **DEEP if "pipeline_model_parallel_size" in settings else {}),
        parity.ragged_batch(2),
    )
    actor = build(world_size, path, ppo_max_token_len_per_gpu=30, **settings)
    actor.update(batch.select([1]), parity.grpo_loss())  # Megatron learns from the first when a bucket is full.
    probe, objective = WorkerGroup(actor.workers.pool, "probe", OpenCollectives), parity.grpo_loss()
    objective.add_token_weights(weighted := batch.select_columns(batch.names))

    actor.runner.forward_backward(weighted.select([1]), objective)  # Most ranks have nothing.
    buckets = probe.read(actor.workers)
    assert len(buckets[0]) > 1 and {state for rank in buckets for state in rank} == {(True, False)}
    actor.runner.forward_backward(weighted.select([0, *range(2, len(batch))]), objective)
    expected = parity.hf_gradient(path, batch)
    assert actor.workers.step(0.0)[0][0] == pytest.approx(oracle.norm(expected), rel=1e-3)
    assert {state for rank in probe.read(actor.workers) for state in rank} == {(False, True)}
    probe.remove_workers()
    assert actor.workers.step(0.0)[0][0] == 0
    parity.assert_gradient(expected, actor, batch, parity.grpo_loss(), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("head", ["lm", "value"])
def test_a_forward_pass_after_a_megatron_step_has_every_updated_weight(build, model_path, head):
    batch, loss = parity.ragged_batch(), parity.grpo_loss() if head == "lm" else ClippedValue(1e6)
    batch["returns"], batch["values"] = batch["ref_log_probs"], torch.zeros(batch.token_count)
    optim = OptimConfig(lr=1e-2, eps=1e-3)
    roles = [build(2, model_path("llama"), head=head, optim=optim, **settings) for settings in (MEGATRON, {})]
    for _ in range(3):
        for role in roles:
            role.update(batch.select_columns(batch.names), loss)
        torch.testing.assert_close(*(role.forward(batch) for role in roles), atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_megatron_resumes_to_the_same_bits_though_its_first_step_overlaps_nothing(build, model_path, tmp_path):
    settings = MEGATRON | {"dtype": "bfloat16", "optim": OptimConfig(lr=1e-2), "param_offload": True}
    original, resumed = (build(2, model_path("qwen3_moe", seed=seed), **settings) for seed in (0, 1))
    original.update(parity.ragged_batch(2), parity.grpo_loss())
    resumed.checkpointer.load(tmp_path, original.checkpointer.save(tmp_path))
    for role in (original, resumed):
        assert role.update(parity.ragged_batch(2, seed=1), parity.grpo_loss())["grad_norm"] > 0
    batch = parity.ragged_batch(2, seed=2)
    assert torch.equal(original.log_probs(batch), resumed.log_probs(batch))


class FailsOnOneRank(Loss):
    def __call__(self, outputs, batch):
        if dist.get_rank() == 1:
            raise ValueError("a mistake in the loss")
        return Terms(outputs["log_probs"])


@pytest.mark.exhaustive
def test_megatron_goes_on_after_a_pass_that_raised_on_one_rank(build, model_path, tmp_path):
    path, batch = model_path("llama"), parity.ragged_batch()
    actor = build(2, path, **MEGATRON)
    for _ in range(2):  # Before and after the first whole step.
        with pytest.raises(WorkerError, match="a mistake in the loss"):
            actor.update(batch.select_columns(batch.names), FailsOnOneRank())
        actor.workers.reset_after_error()
        parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)


@pytest.mark.parametrize(
    "settings", [TENSOR | PIPELINE | {"recompute": True}, more(MEGATRON | RING)], ids=["stages", "ring"]
)
def test_the_router_z_loss_has_the_gradient_of_transformers(build, model_path, tmp_path, settings):
    parity.assert_z_loss_matches_hf(partial(build, 4, **settings), model_path("qwen3_moe"), tmp_path)


@pytest.mark.parametrize("settings", [TENSOR | PIPELINE, more(RING)], ids=["megatron", "ring"])
def test_a_critic_has_the_gradient_of_transformers(build, model_path, tmp_path, settings):
    parity.assert_critic_matches_hf(partial(build, 4, **settings), model_path("qwen2"), tmp_path)


@pytest.mark.parametrize("settings", [ULYSSES, more(RING)], ids=["ulysses", "ring"])
def test_a_reward_model_gives_the_scores_of_transformers(build, model_path, tmp_path, settings):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model_path("qwen2"), num_labels=1)
    classifier.save_pretrained(tmp_path)
    prompts = list(dict.fromkeys(parity.ragged_batch()["prompt_ids"]))
    scorer = build(4, str(tmp_path), head="score", **settings)
    with torch.no_grad():
        expected = torch.cat([classifier(torch.tensor([prompt])).logits[0] for prompt in prompts])
    scores = scorer.values(Batch.from_token_ids(prompts, [[0]] * len(prompts)))
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("world_size", "family", "first", "second"),
    [
        (4, "qwen2", TENSOR | {"optimizer_offload": True}, PIPELINE),
        (4, "qwen3_moe", EXPERTS | {"optimizer_offload": True}, {"fsdp_size": 2, "optimizer_offload": True}),
        more(4, "deepseek_v3", MEGATRON | EXPERTS | ULYSSES, TENSOR | {"expert_tensor_parallel_size": 2}),
        more(2, "qwen2", TENSOR, PIPELINE),
        more(2, "deepseek_v3", TENSOR | EXPERTS, PIPELINE),
        more(2, "deepseek_v3", MEGATRON, MEGATRON | EXPERTS),
        more(2, "qwen3_moe", EXPERTS, {"fsdp_size": 1}),
    ],
)
def test_a_checkpoint_is_resharded_to_other_parallel_dims(
    build, model_path, tmp_path, world_size, family, first, second
):
    batch, optim = parity.ragged_batch(), OptimConfig(lr=1e-3, eps=1e-4)
    original = build(world_size, model_path(family), optim=optim, **first)
    resumed = build(world_size, model_path(family, seed=1), optim=optim, **second)
    original.update(batch.select_columns(batch.names), parity.grpo_loss())
    resumed.checkpointer.load(tmp_path, original.checkpointer.save(tmp_path))
    for name, role in (("original", original), ("resumed", resumed)):
        for seed in (1, 2):
            role.update(parity.ragged_batch(seed=seed), parity.grpo_loss())
        role.checkpointer.save(tmp_path / name)
    weights = [oracle.load(tmp_path / name / "huggingface").state_dict() for name in ("resumed", "original")]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("backend", "world_size", "settings"),
    [
        ("megatron", 4, MEGATRON | EXPERTS | {"pipeline_model_parallel_size": 2, "optimizer_offload": True}),
        more("megatron", 4, MEGATRON),
        more("megatron", 4, TENSOR | {"expert_tensor_parallel_size": 2}),
        more("megatron", 2, TENSOR | EXPERTS),
        more("fsdp", 4, {"fsdp_size": 2, "optimizer_offload": True}),
    ],
)
def test_format_1_loads_completely_with_any_parallel_dims(build, format_1, tmp_path, backend, world_size, settings):
    old, actor = (
        format_1 / backend / "global_step_2/actor",
        build(world_size, str(format_1 / f"{backend}_model"), **settings),
    )
    actor.checkpointer.load(old, {"has_weights": True, "version": 2, "token_budget": 99, "backend": backend})
    actor.checkpointer.save(tmp_path)
    expected = oracle.stored_tensors(old)
    assert sum("exp_avg_sq" in name for name in expected) > 10
    torch.testing.assert_close(oracle.stored_tensors(tmp_path), expected, atol=0, rtol=0)


@pytest.mark.parametrize("settings", [MEGATRON, more(MEGATRON | {"optimizer_offload": True}), more({})])
def test_a_rank_saves_and_loads_with_no_copy_of_the_state(build, model_path, tmp_path, settings):
    actor = build(4, model_path("llama", **DEEP), **settings)
    actor.update(parity.ragged_batch(), parity.grpo_loss())
    meters = WorkerGroup(actor.workers.pool, "meter", CheckpointMemoryMeter)
    peaks = meters.save_and_load(actor.workers, tmp_path)
    meters.remove_workers()
    # The whole state is 12 bytes a parameter, and a rank's share 3.
    assert max(map(max, peaks)) < actor.workers.info()[0].parameters


class Timeouts:
    """A worker that reads the timeouts of another worker's process groups."""

    def __init__(self, platform):
        pass

    @broadcast
    def read(self, worker):
        groups = [worker.engine._wrapper.context_parallel.group]
        groups += [group for value in worker.engine._model.parameters() for group in value.device_mesh.get_all_groups()]
        assert any(group.size() < dist.get_world_size() for group in groups)
        return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}


def test_every_process_group_has_the_timeout_of_its_pool(build, model_path):
    actor = build(4, model_path("qwen3_moe"), fsdp_size=2, **EXPERTS | ULYSSES)
    timeouts = WorkerGroup(actor.workers.pool, "timeouts", Timeouts)
    assert timeouts.read(actor.workers) == [{timedelta(seconds=actor.workers.pool.timeout + 60)}] * 4
    timeouts.remove_workers()


def test_weights_pass_between_backends_and_parallel_dims(build, model_path):
    batch, source = parity.ragged_batch(), build(4, model_path("deepseek_v3"), **TENSOR | PIPELINE | EXPERTS)
    sharded, pipelined = (build(4, model_path("deepseek_v3", seed=1), **settings) for settings in (EXPERTS, PIPELINE))
    sharded.copy_from(source)
    pipelined.copy_from(sharded)
    torch.testing.assert_close(pipelined.log_probs(batch), source.log_probs(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "world_size", "overrides", "message"),
    [
        (
            "llama",
            3,
            "context_parallel_size=3",
            "must divide the model's 4 attention heads (actor.context_parallel_mode",
        ),
        ("llama", 3, "context_parallel_size=2", "actor.context_parallel_size=2 must divide the 3 workers"),
        ("llama", 4, "fsdp_size=3", "actor.fsdp_size=3 must divide the 4 workers"),
        ("llama", 2, "expert_parallel_size=2", "the model has no experts"),
        ("qwen3_moe", 3, "expert_parallel_size=3", "must divide the model's 4 experts"),
        ("gemma2", 1, "strategy=megatron", "it is a gemma2, not one of llama"),
        ("llama", 4, "strategy=megatron megatron.tensor_model_parallel_size=4", "the model's 2 KV heads"),
        ("llama", 4, "strategy=megatron megatron.pipeline_model_parallel_size=4", "4 stages for 2 layers"),
        (
            "qwen3_moe",
            1,
            "strategy=megatron megatron.override_transformer_config={moe_z_loss_coeff:0.1,recompute_modules:[moe]}",
            "Take moe from recompute_modules",
        ),
        (
            "llama",
            2,
            "strategy=megatron megatron.tensor_model_parallel_size=2 megatron.context_parallel_size=2",
            "the 2 workers",
        ),
    ],
)
def test_parallel_dims_that_cannot_work_name_their_key(model_path, family, world_size, overrides, message):
    config = load_config([f"actor.{override}" for override in overrides.split()])
    with pytest.raises(ConfigError, match=re.escape(message)):
        ParallelDims.from_config("actor", config.actor, world_size).check(
            transformers.AutoConfig.from_pretrained(model_path(family))
        )
