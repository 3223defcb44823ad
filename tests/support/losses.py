"""Every loss, and a batch that holds all that any of them reads."""

import torch

from verl_like import LossOutputs
from verl_like.algorithms import (
    CISPO,
    DPO,
    GMPO,
    GSPO,
    KL,
    SAPO,
    SPPO,
    ClippedPolicy,
    ClippedValue,
    CustomLoss,
    Entropy,
    ImplicitReward,
    PolicyGradient,
    RolloutCorrection,
)


def own_loss(inputs):
    mean = (inputs.trainer_logprobs - inputs.inference_logprobs)[inputs.loss_mask].mean()
    return LossOutputs(mean.square() * inputs.advantages[0], {"mean": mean})


def every_loss(reduction):
    policies = [ClippedPolicy, GSPO, GMPO, CISPO, SAPO, PolicyGradient]
    return {
        **{policy.__name__: policy(reduction=reduction) for policy in policies},
        **{f"KL {name}": KL(name, reduction) for name in ("kl", "abs", "mse", "low_var_kl", "k3+")},
        "truncated": ClippedPolicy(reduction=reduction, correction=RolloutCorrection("token", 1.2)),
        "masked": GMPO(reduction=reduction, correction=RolloutCorrection("sequence", 3, 0.3)),
        "entropy": Entropy(reduction),
        "value": ClippedValue(0.2, reduction),
        "own": CustomLoss(own_loss, reduction=reduction),
        "DPO": DPO(),
        "SPPO": SPPO(),
        "implicit reward": ImplicitReward(),
        "sum": DPO() + 0.1 * KL(reduction=reduction) - 0.01 * Entropy(),
    }


def fill(batch, log_probs, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name in ("old_log_probs", "rollout_log_probs", "ref_log_probs", "values", "returns"):
        batch[name] = log_probs + 0.3 * torch.randn(batch.token_count, generator=generator)
    batch["advantages"], batch["acc"] = torch.randn(len(batch), generator=generator), torch.arange(len(batch)) % 3 / 2
    # Pairs whose rows are far apart, and may not even share a prompt.
    batch["pair"], batch["chosen"] = (
        torch.arange(len(batch)) % (len(batch) // 2),
        torch.arange(len(batch)) < len(batch) // 2,
    )
    return batch
