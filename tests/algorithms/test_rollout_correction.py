"""An update under truncated importance sampling and in bypass mode matches its formula on plain Transformers."""

import pytest
import torch

from tests.support import oracle, parity
from verl_like import load_config
from verl_like.algorithms import actor_loss


@pytest.mark.parametrize(
    "case",
    [
        "rollout_is=token rollout_is_batch_normalize=true",
        "rollout_is=token bypass_mode=true",
        "rollout_is=sequence rollout_is_batch_normalize=true bypass_mode=true loss_type=reinforce",
    ],
)
def test_the_gradient_matches_the_formula(local_pool, model_path, tmp_path, case):
    model, batch = oracle.load(path := model_path("llama")), parity.ragged_batch()
    noise = torch.Generator()
    rollout_log_probs, terms, weights = [], [], []
    for row in (batch.select([index]) for index in range(len(batch))):
        new = oracle.log_probs(model, row["prompt_ids"][0], row["response_ids"].tolist(), parity.TEMPERATURE)
        rollout_log_probs.append(new.detach() + 0.4 * torch.randn(len(new), generator=noise))
        ratio, advantage = (new - rollout_log_probs[-1]).exp()[row.mask], row["advantages"]
        if case.endswith("bypass_mode=true"):
            clipped = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            terms.append(-(clipped.clamp(min=3 * advantage) if advantage < 0 else clipped))
        else:
            weight = (ratio.prod()[None][: len(ratio)] if "sequence" in case else ratio).detach().clamp(max=2)
            weights.append(weight)
            terms.append(-weight * advantage * new[row.mask])
    loss = oracle.aggregate(terms, "token-mean") / (torch.cat(weights).mean() if weights else 1)

    batch["rollout_log_probs"] = torch.cat(rollout_log_probs)
    config = load_config([f"algorithm.rollout_correction.{setting}" for setting in case.split()])
    actor = parity.build(local_pool, path, ppo_max_token_len_per_gpu=30)
    parity.assert_gradient(oracle.gradient(model, loss), actor, batch, actor_loss(config), tmp_path)
