"""Hybrid models in the built-in engine: recurrent states beside the paged KV cache, against plain Transformers."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.rollout.test_prefix_cache import count_prefilled, run_episodes, text
from tests.support import oracle
from tests.support.generation import PROMPTS, assert_drawn_from, generate
from tests.support.matrices import only
from tests.support.paged_attention import paged_attention
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract

FAMILIES = ["qwen3_5_text", "qwen3_next", "granitemoehybrid", "nemotron_h", "lfm2", "falcon_h1", "jamba", "mamba2"]
LIMITS = {
    "roomy": {},
    "chunked": {"max_prefill_tokens": 11},
    "few blocks": {"max_blocks": 8},
    "few slots": {"max_state_slots": 4, "max_num_seqs": 2},
}
CASES = [(family, name) for family in FAMILIES for name in LIMITS]
LONG_REQUESTS = [(PROMPTS[seed % 3], SamplingParams(30, seed=seed)) for seed in range(5)]


@pytest.mark.parametrize(("family", "limits"), only([("qwen3_5_text", "chunked")], CASES))
def test_turns_and_branches_have_the_log_probs_of_transformers(engine, model_path, family, limits):
    running = engine(family, limits=LIMITS[limits])
    prompts = [text(0, 30)] * 2 + [(*text(0, 21), *text(2, 7)), text(1, 1)]
    requests, results = run_episodes(running, prompts, num_turns=3, reply_length=7, max_tokens=6)
    conversation = (*requests[-1][0], *results[-1].token_ids)
    branches = [(conversation[:length], SamplingParams(3)) for length in (17, len(conversation) - 1)]
    assert_drawn_from(oracle.load(model_path(family)), results + generate(running, branches), requests + branches)
    # The distinct prompts, and for each later turn the reply and the token before it.
    assert (count_prefilled(results) > 30 + 28 + 1 + 4 * 2 * 8 + 1) == limits.startswith("few")


@pytest.mark.parametrize("family", only(["lfm2"], FAMILIES))
def test_graphs_advance_each_state_once(engine, platform, model_path, monkeypatch, caplog, family):
    """The CPU's check a replay against the model, and CUDA's run the model several times as they capture."""
    running, eager_passes = engine(family), []
    running._model.get_input_embeddings().register_forward_hook(lambda *_: eager_passes.append(True))
    assert_drawn_from(oracle.load(model_path(family)), generate(running, LONG_REQUESTS), LONG_REQUESTS)
    if platform.is_cpu:
        assert len(eager_passes) < 12 and "without graphs" not in caplog.text


@pytest.mark.exhaustive
def test_a_capture_may_repeat_the_pass(engine, platform, model_path, monkeypatch):
    def capture(function, dry_run):
        with dry_run():
            assert function().equal(function())
        return function

    monkeypatch.setattr(platform, "create_graph_pool", lambda: SimpleNamespace(capture=capture))
    monkeypatch.setattr(platform.kernels, "paged_attention", paged_attention)
    results = generate(engine("qwen3_5_text"), LONG_REQUESTS)
    assert_drawn_from(oracle.load(model_path("qwen3_5_text")), results, LONG_REQUESTS)


@pytest.mark.exhaustive
def test_a_layer_that_refuses_a_graph_leaves_the_earlier_layers_states(engine, platform, model_path, monkeypatch):
    monkeypatch.setattr(platform.kernels, "paged_attention", lambda *_: None)
    assert_drawn_from(oracle.load(model_path("lfm2")), generate(engine("lfm2"), LONG_REQUESTS), LONG_REQUESTS)


@pytest.mark.exhaustive
def test_a_preempted_request_goes_on_as_it_would_have(engine, monkeypatch):
    requests = [(PROMPTS[seed % 3], SamplingParams(150, seed=seed)) for seed in range(6)]
    roomy, preempted = generate(engine("qwen3_5_text"), requests), []
    cramped = engine("qwen3_5_text", limits={"max_blocks": 36})
    preempt = cramped._scheduler._preempt_newest
    monkeypatch.setattr(cramped._scheduler, "_preempt_newest", lambda: preempted.append(True) or preempt())
    assert [each.token_ids for each in generate(cramped, requests)] == [each.token_ids for each in roomy]
    assert preempted


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_states_grow_on_demand_within_the_budget_and_go_in_sleep(engine, platform, model_path, monkeypatch, family):
    model, budget = oracle.load(model_path(family)), 150_000
    monkeypatch.setattr(platform, "memory", lambda: sum(each.nbytes for each in model.parameters()) + budget)
    running = engine(family, gpu_memory_utilization=1.0, max_model_len=64)

    def count_bytes():
        keys_and_values = [each for layer in running._runner.kv_cache.layers for each in layer]
        return sum(each.nbytes for each in (*keys_and_values, *running._runner.state_cache.states))

    generate(running, [(text(0, 5), SamplingParams(2))])
    assert 0 < count_bytes() < budget / 3
    requests, results = run_episodes(running, [text(seed, 9) for seed in range(24)], 2, 5, 8)
    assert_drawn_from(model, results, requests)
    assert budget / 2 < count_bytes() <= budget
    asyncio.run(running.sleep())
    assert count_bytes() == 0


@pytest.mark.exhaustive
def test_a_reset_an_abort_or_a_failed_step_leaves_no_trace(engine):
    running = engine("qwen3_5_text")
    first = generate(running, LONG_REQUESTS)
    run_episodes(running, [PROMPTS[2]], 2, 30, 5)
    asyncio.run(running.reset_prefix_cache())
    assert generate(running, LONG_REQUESTS) == first

    async def abort():
        tasks = [asyncio.create_task(running.generate(*request)) for request in LONG_REQUESTS]
        for _ in range(5):
            await asyncio.sleep(0)
        await running.abort()
        return await asyncio.gather(*tasks)

    assert {each.finish_reason for each in asyncio.run(abort())} == {"abort"}
    with running._model.base_model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generate(running, LONG_REQUESTS)
    assert generate(running, LONG_REQUESTS) == first


@pytest.mark.exhaustive
def test_speculation_is_turned_off_with_a_warning(engine, model_path, caplog):
    requests = [((5, 6, 7) * 6, SamplingParams(30, temperature=0))]
    results = generate(engine("lfm2", speculation=SpeculationConfig(True, 4, 0.0)), requests)
    assert_drawn_from(oracle.load(model_path("lfm2")), results, requests)
    assert results[0].drafted == 0 and "Speculative decoding is off" in caplog.text
