"""An instance of every loss, the batch columns that they read, and their evaluation without a model."""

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
from verl_like.algorithms.loss import Objective


def custom_loss(inputs):
    mean = (inputs.trainer_logprobs - inputs.inference_logprobs)[inputs.loss_mask].mean()
    return LossOutputs(mean.square() * inputs.advantages[0], {"mean": mean})


def every_loss(reduction):
    """Build one instance of each loss, by name."""
    policies = [ClippedPolicy, GSPO, GMPO, CISPO, SAPO, PolicyGradient]
    return {
        **{policy.__name__: policy(reduction=reduction) for policy in policies},
        **{f"KL {name}": KL(name, reduction) for name in ("kl", "abs", "mse", "low_var_kl", "k3+")},
        "truncated": ClippedPolicy(reduction=reduction, correction=RolloutCorrection(level="token", high=1.2)),
        "masked": GMPO(reduction=reduction, correction=RolloutCorrection(level="sequence", high=3, low=0.3)),
        "entropy": Entropy(reduction),
        "value": ClippedValue(0.2, reduction),
        "own": CustomLoss(custom_loss, reduction=reduction),
        "DPO": DPO(),
        "SPPO": SPPO(),
        "implicit reward": ImplicitReward(),
        "sum": DPO() + 0.1 * KL(reduction=reduction) - 0.01 * Entropy(),
    }


def fill(batch, log_probs, seed=0):
    """Add every column that a loss reads, with random values around `log_probs`."""
    generator = torch.Generator().manual_seed(seed)
    for name in ("old_log_probs", "rollout_log_probs", "ref_log_probs", "values", "returns"):
        batch[name] = log_probs + 0.3 * torch.randn(batch.token_count, generator=generator)
    batch["advantages"] = torch.randn(len(batch), generator=generator)
    batch["acc"] = torch.arange(len(batch)) % 3 / 2
    # Pairs whose rows are far apart, and may not even share a prompt.
    batch["pair"] = torch.arange(len(batch)) % (len(batch) // 2)
    batch["chosen"] = torch.arange(len(batch)) < len(batch) // 2
    return batch


def loss_and_gradient(loss, batch, output_name, output):
    """Compute a loss from one model output, and its gradient with respect to that output."""
    objective = Objective(loss.parts())
    objective.add_token_weights(batch)
    output = output.clone().requires_grad_()
    total, _ = objective.reduce({output_name: output}, batch)
    return total.item(), torch.autograd.grad(total, output)[0]
