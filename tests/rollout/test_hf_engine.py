"""The built-in engine: every model family, the scheduler, the paged KV cache, CUDA graphs and the sampler."""

import asyncio
import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support import oracle, tiny
from tests.support.generation import PROMPTS, REQUESTS, assert_drawn_from, generate
from tests.support.paged_attention import paged_attention
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.models.weights.names import weight_views
from verl_like.rollout.hf.sampler import _apply_top_k_top_p, sample
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probs_are_those_of_transformers(engine, model_path, precision, family):
    changes = precision.changes_to(family)
    results = generate(engine(family, precision.dtype, changes, max_num_seqs=5))
    assert_drawn_from(oracle.load(model_path(family, **changes)), results, tolerance=precision.log_prob)


def test_bfloat16_is_close(engine, model_path):
    assert_drawn_from(oracle.load(model_path()), generate(engine(dtype="bfloat16")), tolerance=0.5)


def test_a_sample_does_not_depend_on_the_size_of_the_kv_cache(engine):
    together = [result.token_ids for result in generate(engine())]
    assert len({tuple(ids) for ids in together}) == len(together)
    for cramped in (engine(max_num_seqs=3), engine(gpu_memory_utilization=1e-9)):
        assert [result.token_ids for result in generate(cramped, REQUESTS[::-1])][::-1] == together


@pytest.mark.parametrize("speculation", [None, SpeculationConfig(True, 4, 0.0)])
def test_a_preempted_request_goes_on_as_it_would_have(engine, platform, monkeypatch, speculation):
    requests = [(PROMPTS[seed % 3], SamplingParams(150, seed=seed)) for seed in range(6)]
    roomy, preempted = generate(engine(), requests), []
    cramped = engine(speculation=speculation, limits={"max_blocks": 36})
    preempt = cramped._scheduler._preempt_newest
    monkeypatch.setattr(cramped._scheduler, "_preempt_newest", lambda: preempted.append(True) or preempt())
    assert [each.token_ids for each in generate(cramped, requests)] == [each.token_ids for each in roomy]
    assert preempted and cramped._runner.kv_cache.num_blocks == 36
    assert cramped._scheduler._block_manager.num_used_blocks == 1


def test_a_platform_with_no_paged_kernel_gathers_the_keys(engine, platform, model_path, monkeypatch):
    monkeypatch.setattr(platform.kernels, "paged_attention", lambda *_: None)
    monkeypatch.setattr(platform, "create_graph_pool", lambda: None)
    running = engine("gemma2", speculation=SpeculationConfig(True, 4, 0.0))
    assert_drawn_from(oracle.load(model_path("gemma2")), generate(running))


def test_cuda_graphs_have_padded_sizes_and_new_weights_reset_them(engine, platform, model_path, monkeypatch):
    """On a platform without them, a function stands in for its graph."""
    sizes, real = [], platform.create_graph_pool

    def graph_pool():
        capture = pool.capture if (pool := real()) else lambda function, _: function
        return SimpleNamespace(capture=lambda run, dry_run: sizes.append(run.args[0].shape[1]) or capture(run, dry_run))

    monkeypatch.setattr(platform, "create_graph_pool", graph_pool)
    if not real():
        monkeypatch.setattr(platform.kernels, "paged_attention", paged_attention)
    running = engine()
    for seed in (1, 2):
        model = oracle.load(model_path(seed=seed))
        asyncio.run(running.load_weights(weight_views(model).items(), seed))
        assert_drawn_from(model, generate(running))
    assert sizes == 2 * ([16, 12, 8, 4] if platform.is_cpu else [16, 8])


def test_continuous_batching_admits_requests_while_others_run(engine, model_path):
    async def staggered(running):
        tasks = []
        for request in REQUESTS:
            tasks.append(asyncio.create_task(running.generate(*request)))
            for _ in range(3):
                await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    assert_drawn_from(oracle.load(model_path("gemma2")), asyncio.run(staggered(engine("gemma2"))))


def test_a_group_shares_one_prefill(engine, platform, monkeypatch):
    monkeypatch.setattr(platform, "create_graph_pool", lambda: None)  # A graph pads its batch, and replays no hook.
    running, seen = engine(), []
    running._model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    generate(running, [(PROMPTS[2], SamplingParams(3, seed=seed)) for seed in range(6)])
    assert seen == [len(PROMPTS[2]), 6, 6]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_p": 0.75}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 3 / 7, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_their_proportions(platform, settings, expected):
    tokens, draws = [599, 3, 256, 255], 2000
    logits = torch.full((draws, 600), -torch.inf, device=platform.device)
    logits[:, tokens] = torch.tensor([0.4, 0.3, 0.2, 0.1], device=platform.device).log()
    drawn = Counter(sample(logits, [SamplingParams(1, **settings)] * draws, [n / draws for n in range(draws)])[0])
    assert set(drawn) <= set(tokens)
    assert [drawn[token] / draws for token in tokens] == pytest.approx(expected, abs=2e-3)


def test_top_k_and_top_p_keep_what_transformers_keeps(platform):
    """From rows whose nucleus is a few tokens to those in which it is most of them."""
    torch.manual_seed(0)
    settings = list(itertools.product([0.5, 3.0, 9.0], [5, 300, 5000], [0.3, 0.95, 1.0]))
    logits = torch.stack([torch.randn(5000, dtype=torch.double) * spread for spread, _, _ in settings])
    top_k = torch.tensor([[k] for _, k, _ in settings], device=platform.device)
    top_p = torch.tensor([[p if p < 1 else torch.inf] for *_, p in settings], device=platform.device)
    kept = _apply_top_k_top_p(logits.softmax(-1).to(platform.device), top_k, top_p, 5000).cpu() > 0
    for row, found, (_, k, p) in zip(logits, kept, settings, strict=True):
        expected = transformers.TopKLogitsWarper(k)(None, row[None])
        expected = transformers.TopPLogitsWarper(p)(None, expected) if p < 1 else expected
        assert torch.equal(found, expected[0].isfinite())


@pytest.mark.parametrize("matmul", ["ours", "oneDNN's"])
def test_a_cpu_replays_decode_passes_to_the_same_bits(engine, platform, monkeypatch, caplog, matmul):
    if not platform.is_cpu:
        pytest.skip("these are the CPU's graphs")
    if matmul != "ours":
        monkeypatch.setattr("verl_like.platforms.cpu.gemm.select_library", lambda *_: None)
    requests = [(PROMPTS[seed % 3], SamplingParams(40, seed=seed)) for seed in range(4)]
    running, eager_passes = engine("qwen3"), []
    running._model.get_input_embeddings().register_forward_hook(lambda *_: eager_passes.append(True))
    replayed = generate(running, requests)
    assert len(eager_passes) < 10 and not caplog.text
    monkeypatch.setattr(platform, "create_graph_pool", lambda: None)
    assert replayed == generate(engine("qwen3"), requests)
