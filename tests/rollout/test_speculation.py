"""N-gram speculative decoding changes how many steps a response takes, and nothing else."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from tests.support import oracle
from tests.support.generation import REQUESTS, assert_drawn_from, generate
from tests.support.runs import Run
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.rollout.hf.ngram_proposer import verify_draft
from verl_like.rollout.requests import SamplingParams

ALWAYS, WHILE_IT_PAYS = SpeculationConfig(True, 4, 0.0), SpeculationConfig(True)
PROMPT = (1, 9, 20, 7)


def totals(results):
    return sum(each.drafted for each in results), sum(each.accepted for each in results)


@pytest.mark.contract
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_the_same_seeds_give_the_same_samples_and_log_probs(engine, model_path, family):
    requests = [((*prompt, 8, 9), replace(params, max_tokens=20)) for prompt, params in REQUESTS]
    plain = generate(engine(family), requests)
    spoilt = [[5 if at % 7 == 6 else token for at, token in enumerate(each.token_ids)] for each in plain]
    hinted = [(prompt, replace(params, hints=tuple(map(tuple, spoilt)))) for prompt, params in requests]
    results = generate(engine(family, speculation=ALWAYS, max_num_seqs=5), hinted)
    assert [each.token_ids for each in results] == [each.token_ids for each in plain]
    assert_drawn_from(oracle.load(model_path(family)), results, requests)
    assert totals(results)[0] > totals(results)[1] > 20


def chi_square(running, model):
    """Compare responses of three top-3 tokens with Transformers' distribution. The hint is the greedy response."""
    logits = lambda response: oracle.logits(model, PROMPT, [*response, 0])[-1].detach()  # noqa: E731
    probs = {(): 1.0}
    for _ in range(3):
        top = {response: logits(response).topk(3) for response in probs}
        probs = {
            (*response, token): probs[response] * share
            for response in probs
            for token, share in zip(
                top[response].indices.tolist(), top[response].values.softmax(0).tolist(), strict=True
            )
        }
    params = SamplingParams(3, top_k=3, hints=(next(iter(probs)),))
    requests = [(PROMPT, params.with_derived_seed(number)) for number in range(3000)]
    # In batches that start together, drafts come from the hint. A draft from another sample would hide a bias.
    results = [each for start in range(0, 3000, 250) for each in generate(running, requests[start : start + 250])]
    seen = Counter(tuple(each.token_ids) for each in results)
    assert totals(results)[0] > 500 and seen.keys() <= probs.keys()
    return sum((seen[response] - 3000 * prob) ** 2 / (3000 * prob) for response, prob in probs.items())


def test_a_statistical_test_passes_our_verifier_and_catches_a_biased_one(engine, model_path, monkeypatch):
    limit, model = 54.05, oracle.load(model_path())  # At p = 0.001, with 26 degrees of freedom.
    assert chi_square(engine(speculation=ALWAYS), model) < limit

    calls = iter(range(10**6))

    def lenient(draft, drawn):
        """One time in five, it takes the first drafted token whatever was drawn."""
        return verify_draft(draft, [draft[0], *drawn[1:]] if draft and next(calls) % 5 == 0 else drawn)

    monkeypatch.setattr("verl_like.rollout.hf.scheduler.verify_draft", lenient)
    assert chi_square(engine(speculation=ALWAYS), model) > limit


def test_it_drafts_from_the_prompt_and_the_group_and_stops_where_that_does_not_pay(engine):
    greedy, hot = SamplingParams(40, 0), [(PROMPT, SamplingParams(60, 3, top_k=3, seed=seed)) for seed in range(16)]
    running = engine(speculation=WHILE_IT_PAYS)

    async def one_behind_the_other():
        first = asyncio.create_task(running.generate(PROMPT, SamplingParams(60, 0)))
        for _ in range(30):
            await asyncio.sleep(0)
        return await asyncio.gather(first, running.generate(PROMPT, greedy))

    assert asyncio.run(one_behind_the_other())[1].accepted > 15
    forced, chosen = totals(generate(engine(speculation=ALWAYS), hot)), totals(generate(running, hot))
    assert chosen[0] < forced[0] / 10 and totals(generate(running, hot)) == chosen


def test_the_last_epochs_responses_are_drafts_and_survive_a_resume(run, tmp_path):
    settings = ["rollout.speculation.enable=true", "rollout.temperature=0.1", "actor.optim.lr=1e-5"]
    settings += ["data.train_batch_size=12", "rollout.n=2", "data.max_response_length=16"]
    unbroken = Run(tmp_path / "unbroken", run.model, run.device).train(*settings, "trainer.total_training_steps=2")
    run.train(*settings).train(*settings, "trainer.total_training_steps=2")
    accepted = [line.get("speculation/accepted", 0) for line in run.metrics.values()]
    assert accepted[1] == unbroken.metrics[2]["speculation/accepted"] > accepted[0] + 30
    assert run.samples(2) == unbroken.samples(2)
