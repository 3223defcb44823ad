"""Estimators of the KL divergence from sampled tokens (k1, k2, k3), and the KL penalty in the reward."""

from collections.abc import Callable

from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.sections.algorithm import KLControlConfig


def _k1(log_ratio: Tensor) -> Tensor:
    return log_ratio


def _k2(log_ratio: Tensor) -> Tensor:
    return log_ratio.square() / 2


def _k3(log_ratio: Tensor) -> Tensor:
    clamped = log_ratio.clamp(-20, 20)
    return ((-clamped).expm1() + clamped).clamp(max=10)


_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": _k1,
    "kl": _k1,
    "abs": Tensor.abs,
    "k2": _k2,
    "mse": _k2,
    "k3": _k3,
    "low_var_kl": _k3,
}


def estimate_kl(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    """Estimate KL(policy || reference) at tokens sampled from the policy. All three tensors are `[num_tokens]`.

    An estimator whose name ends in + is straight-through: it keeps its value, and takes the unbiased gradient of k2.
    """
    log_ratio = log_probs - ref_log_probs
    estimate = _ESTIMATORS[estimator.removesuffix("+")](log_ratio)
    if estimator.endswith("+"):
        k2 = _k2(log_ratio)
        return estimate.detach() + (k2 - k2.detach())
    return estimate


class KLPenalty:
    """The KL penalty in the token-level reward, with a fixed or an adaptive KL controller (Ziegler et al., 2019)."""

    def __init__(self, estimator: str, control: KLControlConfig) -> None:
        self.estimator = estimator
        self.control = control
        self.coefficient = control.kl_coef

    def __call__(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        """Compute token rewards, `[num_tokens]`, from `old_log_probs` and `ref_log_probs`, and the metrics to log.

        An adaptive controller then moves the coefficient towards the target KL, for the next call.
        """
        kl = batch.masked(estimate_kl(batch["old_log_probs"], batch["ref_log_probs"], self.estimator))
        mean_kl = batch.mean(kl).mean().item()
        coefficient = self.coefficient
        if self.control.type == "adaptive":
            proportional_error = min(max(mean_kl / self.control.target_kl - 1, -0.2), 0.2)
            self.coefficient *= max(1 + proportional_error * len(batch) / self.control.horizon, 0.0)
        return -coefficient * kl, {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}

    def state_dict(self) -> dict[str, float]:
        """Return the current coefficient, for a checkpoint."""
        return {"coefficient": self.coefficient}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Restore an adaptive coefficient. A fixed one always comes from the config."""
        if self.control.type == "adaptive":
            self.coefficient = state["coefficient"]
