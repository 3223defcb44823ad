"""The built-in engine returns the experts of plain Transformers, however it came to compute a token."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from tests.support import oracle, routing
from tests.support.generation import PROMPTS, REQUESTS, generate
from tests.support.matrices import only
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.models.wrapper import HFModelWrapper
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.hf import engine as engine_module
from verl_like.rollout.hf.unpacked import probe
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract

FAMILIES = [family for family in routing.GATES if family != "deepseek_v2"]


@pytest.fixture
def recording(platform, model_path, monkeypatch):
    def build(family, limits=None, **settings):
        scheduler = engine_module.Scheduler
        monkeypatch.setattr(
            engine_module, "Scheduler", lambda config, hook: scheduler(replace(config, **limits or {}), hook)
        )
        model = oracle.load(path := model_path(family))
        engine = HFEngine(RolloutSpec(ModelSource(path), "float32", returns_routed_experts=True, **settings), platform)
        asyncio.run(engine.load_weights(weight_views(model).items(), 0))
        return engine, model

    return build


def generate_and_check(engine, model, requests, start=0):
    results = generate(engine, [(prompt, replace(params, routed_experts_start=start)) for prompt, params in requests])
    for (prompt, _), result in zip(requests, results, strict=True):
        expected = routing.own_experts(model, [*prompt, *result.token_ids[:-1]])[start:]
        np.testing.assert_array_equal(np.concatenate(result.routed_experts), expected, strict=True)
    return results


@pytest.mark.parametrize("family", only(["deepseek_v3"], FAMILIES))
def test_groups_chunked_prefills_graphs_and_cache_hits(recording, family):
    engine, model = recording(family, {"max_prefill_tokens": 20}, max_num_seqs=5)
    results = generate_and_check(engine, model, REQUESTS)
    turns = [
        ((*prompt, *first.token_ids, 7, 8), params) for (prompt, params), first in zip(REQUESTS, results, strict=True)
    ]
    for start in (0, 2):
        prefilled = sum(each.prefilled for each in generate_and_check(engine, model, turns, start))
        assert prefilled < sum(len(prompt) for prompt, _ in turns) / 2
    assert not any(each.routed_experts for each in generate(engine, REQUESTS[:2]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_cache", [True, False])
def test_a_model_that_cannot_be_packed(recording, monkeypatch, has_cache):
    monkeypatch.setattr(HFModelWrapper, "_try_packing", lambda _: "the test says so")
    if not has_cache:
        monkeypatch.setattr(probe, "_CANDIDATES", ())
    generate_and_check(*recording("qwen3_moe", max_num_seqs=5), REQUESTS)


@pytest.mark.exhaustive
def test_preemption_and_speculation(recording):
    engine, model = recording("qwen3_moe", {"max_blocks": 36}, speculation=SpeculationConfig(True, 4, 0.0))
    requests = [(PROMPTS[seed % 3], SamplingParams(150, 0.5, seed=seed)) for seed in range(6)]
    results = generate_and_check(engine, model, requests)
    assert any(len(each.routed_experts) > 1 for each in results)  # It left the scheduler more than once.
    assert 0 < sum(each.accepted for each in results) < sum(each.drafted for each in results)
