"""Decoder layers under `torch.compile`: their gradients, their graphs, and falling back to eager mode."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.models.test_lora import WITH_KL, assert_matches_peft
from tests.support import compiling, oracle, parity
from tests.support.matrices import more
from verl_like.algorithms import ClippedPolicy
from verl_like.cluster import Pool, WorkerGroup, broadcast
from verl_like.platforms import get_platform
from verl_like.platforms.attention import AttentionOptions
from verl_like.training.fsdp import compiler, opaque_attention

FALLBACK = "run without torch.compile"


@pytest.fixture
def build(local_pool, caplog):
    caplog.set_level(logging.INFO, "verl_like")
    return partial(parity.build, local_pool, use_torch_compile=True)


@pytest.fixture
def graphs(monkeypatch):
    return compiling.record_graphs(monkeypatch)


def assert_matches_hf(actor, path, directory, tolerance=1e-3):
    batch = parity.ragged_batch()
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), directory, tolerance)


class CausalAttention:
    """The `AttentionMetadata` of one sequence."""

    calls = 0
    positions = torch.arange(5)

    def attend(self, query, key, value, options):
        self.calls += 1
        heads = (each.transpose(0, 1) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1)


@pytest.mark.parametrize("reuses_memory", [False, True])
def test_the_attention_operator_runs_once_unless_its_inputs_were_overwritten(reuses_memory):
    leaves, metadata = [torch.randn(5, 2, 8, requires_grad=True) for _ in range(3)], CausalAttention()
    expected = torch.autograd.grad(CausalAttention().attend(*leaves, None).square().sum(), leaves)
    inputs, held = [leaf.clone() for leaf in leaves], len(opaque_attention._OBJECTS)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.clone() if reuses_memory and saved.ndim == 3 else saved.detach(), lambda saved: saved
    ):
        loss = opaque_attention.OpaqueAttention(metadata).attend(*inputs, AttentionOptions(1.0)).square().sum()
    for tensor in inputs if reuses_memory else ():
        tensor.data.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)
    assert metadata.calls == 1 + reuses_memory and len(opaque_attention._OBJECTS) == held


# A kind of dense layer has three graphs: without gradients, with them, and recomputed. An attention block has two.
@pytest.mark.exhaustive
@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "num_graphs"),
    [
        *[(family, 3) for family in ("llama", "qwen2", "qwen3", "granite", "gpt2")],
        *[("gemma2", 6), ("gemma3_text", 6), ("qwen3_moe", 2), ("deepseek_v3", 5), ("afmoe", 5)],
    ],
)
def test_gradients_match_hf_and_nothing_recompiles(build, model_path, graphs, tmp_path, caplog, family, num_graphs):
    path = model_path(family)
    actor = build(path, recompute="auto", ppo_max_token_len_per_gpu=70)
    assert graphs.count_calls("attention") == [1] * num_graphs
    actor.workers.set_recompute(1)
    assert_matches_hf(actor, path, tmp_path)
    for batch in compiling.batches_of_many_shapes():
        actor.log_probs(batch)
        actor.update(batch, ClippedPolicy())
    assert len(graphs) == num_graphs and FALLBACK not in caplog.text
    assert ("attention blocks of" in caplog.text) == (family in ("qwen3_moe", "deepseek_v3", "afmoe"))


@pytest.mark.exhaustive
def test_windowed_and_full_layers_keep_their_own_graphs_under_fsdp(build, model_path, graphs, tmp_path, caplog):
    path = model_path("gemma2", num_hidden_layers=4)
    actor = build(path, dtype="bfloat16", param_offload=True)
    build(model_path(), "other", use_torch_compile=False).log_probs(parity.ragged_batch())
    assert_matches_hf(actor, path, tmp_path, tolerance=0.05)
    assert len(graphs) == 4 and FALLBACK not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.contract
def test_lora_matches_peft(run, graphs, caplog):
    assert_matches_peft(run.train(*WITH_KL, "actor.use_torch_compile=true", "model.enable_gradient_checkpointing=true"))
    assert len(graphs) == 3 and FALLBACK not in caplog.text  # The third is the reference's, without the adapter.


@pytest.mark.exhaustive
@pytest.mark.contract
def test_lora_under_fsdp_has_the_eager_gradient(run, graphs, caplog):
    """In bfloat16 one worker goes through FSDP, and the first layer's input needs no gradient."""
    settings = [*WITH_KL, "model.dtype=bfloat16", "model.enable_gradient_checkpointing=false"]
    compiled, eager = (
        replace(run, directory=run.directory / choice).train(*settings, f"actor.use_torch_compile={choice}").metrics[1]
        for choice in ("true", "false")
    )
    assert compiled["actor/grad_norm"] == pytest.approx(eager["actor/grad_norm"], rel=0.02)
    assert eager["actor/grad_norm"] > 0 and len(graphs) == 3 and FALLBACK not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.triton
@pytest.mark.contract
def test_the_triton_kernels_stay_inside_the_graph(build, model_path, graphs, platform, caplog):
    if platform.kernels.traceable() is not platform.kernels:
        pytest.skip("needs Triton")
    path, batch = model_path("qwen3", num_hidden_layers=1), [*compiling.batches_of_many_shapes()][-1]
    compiled, eager = build(path), build(path, "eager", use_torch_compile=False)
    assert [graphs.count_calls(name)[0] for name in ("rms_norm", "swiglu", "rotate")] == [4, 1, 2]
    norms = [role.update(batch, ClippedPolicy())["grad_norm"] for role in (compiled, eager)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and len(graphs) == 2 and FALLBACK not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.contract
@pytest.mark.timeout(900)
def test_inductor_runs_attention_no_more_than_eager_mode_and_resumes_exactly(run, model_path, monkeypatch, caplog):
    run.model = model_path("qwen3")
    calls, record, backward = [], opaque_attention._record, opaque_attention.autograd_inside_operator
    monkeypatch.setattr(opaque_attention, "_record", lambda *given: calls.append("record") or record(*given))
    monkeypatch.setattr(opaque_attention, "autograd_inside_operator", lambda: calls.append("any") or backward())
    settings = ["data.train_batch_size=2", "rollout.n=3", "trainer.total_training_steps=2", "trainer.save_freq=1"]
    settings += ["actor.use_torch_compile=true", "actor.entropy_coeff=0.1"]
    unbroken = replace(run, directory=run.directory / "unbroken").train(*settings)
    # Only the check of the two layers under recomputation runs attention twice for one backward pass.
    num_backward = calls.count("any") - calls.count("record")
    assert calls.count("record") == num_backward + 2 > 6
    run.train(*settings, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={unbroken.role(1).parent}")
    torch.testing.assert_close(*(oracle.stored_tensors(each.role(2)) for each in (run, unbroken)), atol=0, rtol=0)
    assert FALLBACK not in caplog.text


def compile_wrongly(graph, inputs, options=None):
    return lambda *given: [output * 2 for output in graph(*given)]


def fail_to_compile(graph, inputs, options=None):
    raise OSError("no C compiler")


@pytest.mark.parametrize(("backend", "reason"), [(compile_wrongly, "off by"), more(fail_to_compile, "no C compiler")])
def test_a_failed_check_falls_back_to_eager_mode(build, model_path, tmp_path, monkeypatch, caplog, backend, reason):
    monkeypatch.setattr(compiler, "_BACKEND", backend)
    assert_matches_hf(build(model_path()), model_path(), tmp_path)
    assert caplog.text.count(FALLBACK) == 1 and reason in caplog.text and "Compiled" not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_later_failure_falls_back_in_the_middle_of_a_pass(
    build, local_pool, model_path, graphs, tmp_path, monkeypatch, caplog, family
):
    actor = build(model_path(family), recompute=True)
    # The second layer now needs a graph of its own, and is refused one.
    local_pool._ranks._rank._workers["actor"].engine._model.model.layers[1].self_attn.scaling *= 1 + 1e-9
    monkeypatch.setattr(compiler, "_MAX_GRAPHS", len(graphs))
    assert_matches_hf(actor, model_path(family), tmp_path)
    assert caplog.text.count(FALLBACK) == 1 and "Compiled" in caplog.text


class Recorder:
    """A worker that makes the roles that start after it record their graphs. Rank 1's compiler can be broken."""

    def __init__(self, platform):
        self._graphs, self._runs = compiling.GraphRecorder(), 0

    @broadcast
    def install(self, is_broken):
        def backend(graph, inputs, options=None):
            compiled = self._graphs(graph, inputs)

            def run(*given):
                self._runs += 1
                return compiled(*given)

            return run

        compiler._BACKEND = fail_to_compile if is_broken and torch.distributed.get_rank() else backend

    @broadcast
    def take_counts(self):
        counts, self._runs = (len(self._graphs), self._runs), 0
        return counts


@pytest.fixture(scope="module")
def two_workers():
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), 2) as pool:
        yield pool


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings", "is_broken"),
    [
        ("qwen3", {"context_parallel_size": 2, "recompute": True}, False),
        ("qwen3", {"context_parallel_size": 2, "context_parallel_mode": "ring"}, False),
        ("qwen3_moe", {"expert_parallel_size": 2, "recompute": True}, False),
        ("llama", {}, True),
    ],
    ids=["ulysses", "ring", "experts", "one rank fails"],
)
def test_two_workers_match_hf(two_workers, model_path, tmp_path, family, settings, is_broken):
    recorder = WorkerGroup(two_workers, "recorder", Recorder)
    recorder.install(is_broken)
    actor = parity.build(two_workers, model_path(family), use_torch_compile=True, **settings)
    at_start = recorder.take_counts()
    assert_matches_hf(actor, model_path(family), tmp_path)
    for (graphs_at_start, _), (num_graphs, num_runs) in zip(at_start, recorder.take_counts(), strict=True):
        assert num_graphs == graphs_at_start and bool(num_runs) != is_broken
    for workers in (actor.workers, recorder):
        workers.remove_workers()
