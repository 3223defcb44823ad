"""Policy losses: PPO's dual-clip loss, GSPO, GMPO, CISPO, SAPO and the plain policy gradient.

Each reads `advantages`, `[num_tokens]` or `[num_seqs]`. In formulas, r is the probability ratio and A the advantage.
"""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN, Reduction
from verl_like.algorithms.rejection import Rejection
from verl_like.algorithms.rollout_correction import RolloutCorrection
from verl_like.batch import Batch

Surrogate = tuple[Tensor, dict[str, Tensor]]
"""The surrogate objective to maximize, and its metrics, each `[num_tokens]`."""


@dataclass
class PolicyLoss(Loss):
    """The base of the policy losses: the negative of a subclass's `surrogate`, under an optional rollout correction."""

    _: KW_ONLY
    reduction: Reduction = TOKEN_MEAN
    correction: RolloutCorrection | None = None
    rejection: Rejection | None = None
    anchor: str = "old_log_probs"  # The column of log-probs in the ratio's denominator.
    name = "pg_loss"

    def __post_init__(self) -> None:
        self.uses_old_log_probs = self.anchor == "old_log_probs"

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        """Compute the surrogate objective from tensors of shape `[num_tokens]`.

        It must be proportional to the advantage, since a sequence whose advantages are all 0 gets no backward pass.
        """
        raise NotImplementedError

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        log_ratio = (outputs["log_probs"] - batch[self.anchor]).clamp(-20, 20)
        objective, metrics = self.surrogate(outputs["log_probs"], log_ratio, batch.spread(batch["advantages"]), batch)
        terms = Terms(-objective, token_metrics={"ppo_kl": -log_ratio, **metrics})
        return self.correction(terms, outputs, batch) if self.correction else terms

    def has_zero_gradient(self, batch: Batch) -> Tensor:
        return batch.count_nonzero(batch["advantages"]) == 0


@dataclass
class _ClippedPolicyLoss(PolicyLoss):
    """A policy loss with a clip range. A `high` above `low` is DAPO's clip-higher (arXiv:2503.14476)."""

    low: float = 0.2
    high: float | None = None  # None means the same as `low`.

    @property
    def bounds(self) -> tuple[float, float]:
        """The clip range as signed offsets: (-low, high)."""
        return -self.low, self.low if self.high is None else self.high

    def clip(self, ratio: Tensor) -> Tensor:
        """Clamp a probability ratio to [1 - low, 1 + high]."""
        lower, upper = self.bounds
        return ratio.clamp(1 + lower, 1 + upper)


@dataclass
class ClippedPolicy(_ClippedPolicyLoss):
    """PPO's clipped surrogate loss (arXiv:1707.06347), min(r A, clip(r) A), with dual-clip (arXiv:1912.09729).

    Dual-clip bounds the objective from below, at `dual_clip` times A, where the advantage is negative.
    """

    dual_clip: float = 3.0

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        ratio = log_ratio.exp()
        unclipped = ratio * advantages
        clipped = self.clip(ratio) * advantages
        lower_bound = self.dual_clip * advantages
        objective = torch.minimum(unclipped, clipped)
        is_dual_clipped = (advantages < 0) & (objective < lower_bound)
        metrics = {"pg_clipfrac": clipped < unclipped, "pg_clipfrac_lower": is_dual_clipped}
        return torch.where(is_dual_clipped, lower_bound, objective), metrics


@dataclass
class GSPO(_ClippedPolicyLoss):
    """GSPO's loss (arXiv:2507.18071): PPO's clip on one ratio per sequence, the geometric mean of its token ratios."""

    _: KW_ONLY
    reduction: Reduction = SEQUENCE_MEAN

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        # The paper's GSPO-token: the sequence's ratio with each token's own gradient, so advantages may vary by token.
        sequence_log_ratio = batch.spread(batch.mean(log_ratio)).detach()
        ratio = (sequence_log_ratio + (log_probs - log_probs.detach())).clamp(max=10).exp()
        unclipped = ratio * advantages
        clipped = self.clip(ratio) * advantages
        return torch.minimum(unclipped, clipped), {"pg_clipfrac": clipped < unclipped}


@dataclass
class GMPO(_ClippedPolicyLoss):
    """GMPO's loss (arXiv:2507.20673): the advantage times the geometric mean of the token ratios.

    Each ratio is clipped in log space: from above where the advantage is positive, and from below where it is negative.
    """

    _: KW_ONLY
    reduction: Reduction = SEQUENCE_MEAN

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        lower, upper = self.bounds
        is_nonzero = advantages != 0
        clipped = torch.where(advantages > 0, log_ratio.clamp(max=upper), log_ratio.clamp(min=lower)) * is_nonzero
        objective = batch.mean(clipped).exp() * batch.mean(advantages)
        return batch.spread(objective), {"pg_clipfrac": (clipped != log_ratio) & is_nonzero}


@dataclass
class CISPO(_ClippedPolicyLoss):
    """CISPO's loss (arXiv:2506.13585): REINFORCE under a clipped importance weight with a stop-gradient.

    Unlike under PPO's clip, no token loses its gradient.
    """

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        ratio = log_ratio.detach().exp()
        weight = self.clip(ratio)
        return weight * advantages * log_probs, {"pg_clipfrac": weight != ratio}


@dataclass
class SAPO(PolicyLoss):
    """SAPO's loss (arXiv:2511.20347), with a smooth gate in place of the clip: 4 / tau * sigmoid(tau (r - 1)) A."""

    tau_pos: float = 1.0  # The gate's temperature where the advantage is positive.
    tau_neg: float = 1.05
    _: KW_ONLY
    reduction: Reduction = SEQUENCE_MEAN

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        tau = torch.full_like(log_ratio, self.tau_neg).masked_fill(advantages > 0, self.tau_pos)
        return 4 / tau * torch.sigmoid(tau * (log_ratio.exp() - 1)) * advantages, {}


@dataclass
class PolicyGradient(PolicyLoss):
    """The REINFORCE loss, A log p, with no ratio and no clip, as in GPG (arXiv:2504.02546)."""

    def __post_init__(self) -> None:
        self.uses_old_log_probs = self.correction is not None and not self.correction.use_current_policy

    @property
    def on_policy(self) -> bool:
        return self.correction is None

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        return advantages * log_probs, {}
