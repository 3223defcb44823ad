"""Policy-gradient losses. Each reads `advantages`, per token or per sequence."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import SEQUENCE_MEAN, TOKEN_MEAN, Reduction
from verl_like.algorithms.rollout_correction import RolloutCorrection
from verl_like.batch import Batch

Surrogate = tuple[Tensor, dict[str, Tensor]]
"""The objective to maximise at each token, and metrics per token."""


@dataclass
class PolicyLoss(Loss):
    """What they share. A subclass gives the surrogate objective, which must be proportional to the advantage."""

    _: KW_ONLY
    reduction: Reduction = TOKEN_MEAN
    correction: RolloutCorrection | None = None
    anchor: str = "old_log_probs"  # The column that the ratio compares with.
    name = "pg_loss"

    def __post_init__(self) -> None:
        self.uses_old_log_probs = self.anchor == "old_log_probs"

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        raise NotImplementedError

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        log_ratio = (outputs["log_probs"] - batch[self.anchor]).clamp(-20, 20)
        objective, metrics = self.surrogate(outputs["log_probs"], log_ratio, batch.spread(batch["advantages"]), batch)
        terms = Terms(-objective, {"ppo_kl": -log_ratio, **metrics})
        return self.correction(terms, outputs, batch) if self.correction else terms

    def idle(self, batch: Batch) -> Tensor:
        return batch.sum(batch["advantages"].abs()) == 0


@dataclass
class _Clipping(PolicyLoss):
    low: float = 0.2
    high: float | None = None  # None is the same as low

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.low, self.low if self.high is None else self.high

    def clip(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 + self.bounds[0], 1 + self.bounds[1])


@dataclass
class ClippedPolicy(_Clipping):
    """PPO: min(r A, clip(r) A), and under a negative advantage no less than `dual_clip` times A."""

    dual_clip: float = 3.0

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        ratio = log_ratio.exp()
        plain, clipped, floor = ratio * advantages, self.clip(ratio) * advantages, self.dual_clip * advantages
        objective = torch.minimum(plain, clipped)
        floored = (advantages < 0) & (objective < floor)
        return torch.where(floored, floor, objective), {"pg_clipfrac": clipped < plain, "pg_clipfrac_lower": floored}


@dataclass
class GSPO(_Clipping):
    """PPO's clip on one ratio per sequence: the geometric mean of its tokens' ratios."""

    _: KW_ONLY
    reduction: Reduction = SEQUENCE_MEAN

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        # The paper's GSPO-token: the sequence's value with each token's own gradient, so advantages may vary within it.
        sequence_log_ratio = batch.spread(batch.mean(log_ratio)).detach()
        ratio = (sequence_log_ratio + (log_probs - log_probs.detach())).clamp(max=10).exp()
        plain, clipped = ratio * advantages, self.clip(ratio) * advantages
        return torch.minimum(plain, clipped), {"pg_clipfrac": clipped < plain}


@dataclass
class GMPO(_Clipping):
    """The geometric mean of the tokens' ratios, each clipped in log space on the side that its advantage favours."""

    _: KW_ONLY
    reduction: Reduction = SEQUENCE_MEAN

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        low, high = self.bounds
        clipped = torch.where(advantages > 0, log_ratio.clamp(max=high), log_ratio.clamp(min=low)) * (advantages != 0)
        objective = batch.mean(clipped).exp() * batch.mean(advantages)
        return batch.spread(objective), {"pg_clipfrac": (clipped != log_ratio) & (advantages != 0)}


@dataclass
class CISPO(_Clipping):
    """REINFORCE under a clipped, constant importance weight, so that no token loses its gradient."""

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        ratio = log_ratio.detach().exp()
        weight = self.clip(ratio)
        return weight * advantages * log_probs, {"pg_clipfrac": weight != ratio}


@dataclass
class SAPO(PolicyLoss):
    """A smooth gate in place of the clip: 4 / tau * sigmoid(tau (r - 1)) A."""

    tau_pos: float = 1.0
    tau_neg: float = 1.05
    _: KW_ONLY
    reduction: Reduction = SEQUENCE_MEAN

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        tau = torch.full_like(log_ratio, self.tau_neg).masked_fill(advantages > 0, self.tau_pos)
        return 4 / tau * torch.sigmoid(tau * (log_ratio.exp() - 1)) * advantages, {}


@dataclass
class PolicyGradient(PolicyLoss):
    """A log p, with no ratio and no clip, as in GPG."""

    def __post_init__(self) -> None:
        self.uses_old_log_probs = self.correction is not None and not self.correction.of_current

    @property
    def on_policy(self) -> bool:
        return self.correction is None

    def surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Surrogate:
        return advantages * log_probs, {}


@dataclass
class Entropy(Loss):
    """The entropy of the next-token distribution. Subtract it for a bonus."""

    reduction: Reduction = TOKEN_MEAN
    name = "entropy_loss"
    outputs = ("entropy",)
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(outputs["entropy"])
