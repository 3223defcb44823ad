"""Requests to a rollout engine, and checks of what it samples."""

import asyncio

import pytest

from tests.support import oracle
from verl_like.rollout.requests import SamplingParams

PROMPTS = [(1, 5, 6, 7, 8, 9, 10), (1, 2, 11), tuple(range(5, 30)), (9,)]
REQUESTS = [
    (prompt, SamplingParams(5 + 9 * seed, 0.7, stop_ids=frozenset({2, 20}), seed=2**62 + 10 * index + seed))
    for index, prompt in enumerate(PROMPTS)
    for seed in range(index + 2)
]


def generate(engine, requests=REQUESTS):
    """Submit the requests to the engine together, and return their generations."""

    async def together():
        return await asyncio.gather(*(engine.generate(*request) for request in requests))

    return asyncio.run(together())


def find_stop_length(tokenizer, token_ids, stops):
    """Return the length of the shortest prefix whose text has a stop string, or None, by decoding every prefix."""
    texts = (tokenizer.decode(token_ids[:end]) for end in range(len(token_ids) + 1))
    return next((end for end, text in enumerate(texts) if any(stop and stop in text for stop in stops)), None)


def assert_drawn_from(model, results, requests=REQUESTS, tolerance=1e-4):
    """Assert that each generation has the log-probs that Transformers computes with this model."""
    for (prompt, params), result in zip(requests, results, strict=True):
        expected = oracle.log_probs(model, prompt, result.token_ids, params.temperature or 1)
        assert result.log_probs == pytest.approx(expected.tolist(), abs=tolerance)
