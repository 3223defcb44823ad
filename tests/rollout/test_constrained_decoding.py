"""Constrained decoding and min-p on every engine."""

import asyncio
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support import constraints, engines, oracle, tiny
from tests.support.constraints import CHOICE, REGEX, SCHEMA, fits
from tests.support.generation import PROMPTS, generate
from verl_like.chat.constraints import ConstraintError, build_constraint
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.fleet.base import Fleet
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.hf.scheduler import Scheduler
from verl_like.rollout.process.engine import SubprocessEngine
from verl_like.rollout.process.replica_placement import ReplicaNode, ReplicaPlacement
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract

TOKENIZER = constraints.byte_level_tokenizer()
PARAMS = SamplingParams(64, stop_ids=frozenset({tiny.EOS, 4}))


def build_requests(constraint, count, **changes):
    return [(PROMPTS[seed % 4], replace(PARAMS, constraint=constraint, seed=seed, **changes)) for seed in range(count)]


def count_finished(requests, results):
    """Assert that each response fits its constraint or was cut off by length, and count the former."""
    for (_, params), result in zip(requests, results, strict=True):
        if result.finish_reason == "stop":
            assert result.token_ids[-1] in params.stop_ids
            assert fits(params.constraint, text := TOKENIZER.decode(result.token_ids[:-1])), text
        else:
            assert (result.finish_reason, len(result.token_ids)) == ("length", params.max_tokens)
    return sum(result.finish_reason == "stop" for result in results)


@pytest.fixture(
    scope="module",
    params=[
        engines.case("hf"),
        engines.case("hf-process", more=True),
        engines.case("vllm"),
        engines.case("sglang", more=True),
    ],
)
def started(request, platform, model_path, tmp_path_factory):
    [name] = request.param
    path = constraints.save_model(model_path, tmp_path_factory.mktemp(name) / "model", **engines.WIDE)
    spec, model = RolloutSpec(ModelSource(path), "float32", 64, 0.3, max_model_len=256), oracle.load(path)
    if name == "hf":
        engine = HFEngine(spec, platform)
    else:
        spec = replace(spec, engine=name.removesuffix("-process"), python=engines.python(name))
        engine = SubprocessEngine(spec, platform, ReplicaPlacement([ReplicaNode([platform.visible_device()])]))

    async def together(requests):
        return await asyncio.gather(*(engine.generate(*each) for each in requests), return_exceptions=True)

    with asyncio.Runner() as runner, closing(engine):
        if name != "hf":
            runner.run(engine.start())
        runner.run(engine.load_weights(weight_views(model).items(), 0))
        runner.run(engine.wake())
        yield SimpleNamespace(
            engine=engine, model=model, run=runner.run, generate=lambda requests: runner.run(together(requests))
        )


def test_200_samples_of_a_random_model_fit_their_schema_or_are_cut_off(started):
    requests = build_requests(SCHEMA, 200, max_tokens=48)
    results = started.generate(requests)
    assert 80 <= count_finished(requests, results) < 200
    assert len({tuple(result.token_ids) for result in results}) > 190


def test_each_request_of_a_batch_has_its_own_constraint_or_none(started):
    constrained = [
        *build_requests(REGEX, 16),
        *build_requests(CHOICE, 16, temperature=1.5, top_k=5, top_p=0.9, min_p=0.05),
        *build_requests(CHOICE, 4, temperature=0),
    ]
    free = build_requests(None, 4, max_tokens=8)
    results = started.generate([*free, *constrained])
    assert count_finished(constrained, results[4:]) > 30
    for (prompt, _), result in zip(free, results, strict=False):
        expected = oracle.log_probs(started.model, prompt, result.token_ids)
        assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_log_prob_is_among_the_allowed_tokens(started):
    requests = build_requests(build_constraint("regex", "[xq7]"), 8, temperature=0.7)
    allowed = TOKENIZER.convert_tokens_to_ids(list("xq7"))
    for (prompt, _), result in zip(requests, started.generate(requests), strict=True):
        expected = (oracle.logits(started.model, prompt, result.token_ids)[0, allowed] / 0.7).log_softmax(-1)
        assert result.log_probs[0] == pytest.approx(expected[allowed.index(result.token_ids[0])].item(), abs=1e-4)


def test_a_partial_rollout_goes_on_in_its_grammar(started):
    async def abort_after_five(prompt_ids, params):
        result = await started.engine.generate(prompt_ids, replace(params, max_tokens=min(params.max_tokens, 5)))
        return replace(result, finish_reason="abort") if result.finish_reason == "length" else result

    async def sample(requests):
        fleet = SimpleNamespace(generate_partial=lambda _, attempt, *request: attempt(*request))
        return await asyncio.gather(*(Fleet.generate(fleet, None, abort_after_five, *each) for each in requests))

    requests = build_requests(SCHEMA, 8)
    assert count_finished(requests, started.run(sample(requests))) >= 6


def test_a_grammar_that_fails_harms_no_other_request(started):
    good = build_requests(CHOICE, 4)
    [(prompt, params)] = build_requests(build_constraint("regex", "[xq]{2}7"), 1)
    dead_end = replace(params, stop_ids=frozenset({TOKENIZER.convert_tokens_to_ids("7")}))
    bad = [dead_end, replace(params, stop_ids=frozenset()), replace(params, constraint=build_constraint("regex", "("))]
    *results, stuck, endless, malformed = started.generate([*good, *((prompt, each) for each in bad)])
    assert count_finished(good, results) == 4
    for error, cause in ((stuck, "none of the model's tokens"), (endless, "no stop token"), (malformed, "unclosed")):
        assert isinstance(error, ConstraintError) and cause in str(error)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(-1, 1.0, 0.3), (-1, 0.5, 0.3), (3, 1.0, 0.05)])
def test_min_p_samples_as_transformers_does(started, top_k, top_p, min_p):
    prompt, temperature, count = PROMPTS[0], 0.6, 300
    logits = oracle.logits(started.model, prompt, [0]) / temperature
    warped = logits
    for warper in (TopKLogitsWarper(top_k if top_k > 0 else 10**6), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        warped = warper(None, warped)
    expected = warped[0].softmax(-1)
    assert 1 < expected.count_nonzero() < 20

    params = SamplingParams(1, temperature, top_p, top_k, min_p=min_p)
    results = started.generate([(prompt, replace(params, seed=seed)) for seed in range(count)])
    counts = Counter(result.token_ids[0] for result in results)
    assert counts.keys() == set(expected.nonzero()[:, 0].tolist())
    assert all(abs(counts[token] / count - expected[token]) < 0.1 for token in counts)
    untruncated = logits[0].log_softmax(-1)[[result.token_ids[0] for result in results]]
    torch.testing.assert_close(torch.tensor([each.log_probs[0] for each in results]), untruncated, atol=1e-4, rtol=0)


def build_engine(platform, path, limits=None, **settings):
    engine = HFEngine(RolloutSpec(ModelSource(path), "float32", **settings), platform)
    engine._scheduler = Scheduler(replace(engine._scheduler._config, **limits or {}))
    asyncio.run(engine.load_weights(weight_views(oracle.load(path)).items(), 0))
    return engine


def test_neither_drafts_nor_preemption_change_a_constrained_sample(platform, model_path, tmp_path):
    path, requests = constraints.save_model(model_path, tmp_path / "model"), build_requests(SCHEMA, 12)
    plain = generate(build_engine(platform, path), requests)
    expected = [result.token_ids for result in plain]

    hinted = [(prompt, replace(params, hints=tuple(map(tuple, expected[:4])))) for prompt, params in requests]
    drafted = generate(build_engine(platform, path, speculation=SpeculationConfig(True, 4, 0.0)), hinted)
    assert [result.token_ids for result in drafted] == expected
    assert 50 < sum(result.accepted for result in drafted) < sum(result.drafted for result in drafted)

    preempted = generate(build_engine(platform, path, {"max_blocks": 8}), requests)
    assert [result.token_ids for result in preempted] == expected
    assert sum(each.prefilled for each in preempted) > sum(each.prefilled for each in plain)


def test_the_unpacked_runner_is_constrained_too(platform, model_path, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ALL_FAMILIES, "bloom", {"n_head": 4})
    engine = build_engine(platform, constraints.save_model(model_path, tmp_path / "model", "bloom"))
    requests = build_requests(CHOICE, 8)
    assert type(engine._runner).__name__ == "UnpackedModelRunner"
    assert count_finished(requests, generate(engine, requests)) == 8
