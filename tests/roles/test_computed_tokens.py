"""`actor/computed_tokens`, against the tokens that reach the model's embedding."""

import pytest
from torch import nn

from tests.support import parity
from verl_like.algorithms import ClippedPolicy


@pytest.mark.parametrize(("budget", "epochs"), [(10_000, 1), (30, 2)])
def test_it_counts_the_tokens_that_were_embedded(local_pool, model_path, monkeypatch, budget, epochs):
    actor = parity.build(local_pool, model_path(), recompute=True, ppo_max_token_len_per_gpu=budget, ppo_epochs=epochs)
    batch, embedded, forward = parity.ragged_batch(), [], nn.Embedding.forward
    batch["advantages"][4:8] = 0  # This group runs forward only.
    actor.log_probs(batch)  # No part of the update.
    monkeypatch.setattr(nn.Embedding, "forward", lambda self, ids: embedded.append(ids.numel()) or forward(self, ids))
    for _ in range(2):
        actor.update(batch, ClippedPolicy())
    assert actor._metrics.take()["actor/computed_tokens"] == sum(embedded)


def test_a_padded_model_counts_each_rows_prompt_and_no_padding(local_pool, model_path):
    actor, batch = parity.build(local_pool, model_path("minimax")), parity.ragged_batch(2)
    actor.update(batch, ClippedPolicy())
    expected = sum(len(row["prompt_ids"]) + len(row["response_ids"][:-1]) for row in batch.to_dicts())
    assert actor._metrics.take()["actor/computed_tokens"] == expected
