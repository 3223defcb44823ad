"""On-policy distillation: learning from a teacher on the actor's own responses."""

from dataclasses import dataclass

from torch import Tensor

from verl_like.algorithms.kl import estimate_kl
from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.batch import Batch


@dataclass
class Divergence(Loss):
    """The divergence between the actor's and the teacher's next-token distributions, over the full vocabulary.

    The LM head computes it from the `teacher_hidden` column, once `Model.distill_from` has named the teacher.
    """

    reduction: Reduction = TOKEN_MEAN
    limit: float | None = None  # The most that one token's divergence counts for.
    name = "divergence"
    outputs = ("divergence",)
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(_clamp(outputs["divergence"], self.limit))


@dataclass
class SampledDivergence(Loss):
    """KL(actor || teacher), estimated at the sampled tokens and backpropagated. It reads `teacher_log_probs`."""

    estimator: str = "k3"
    reduction: Reduction = TOKEN_MEAN
    limit: float | None = None  # The most that one token's estimate counts for.
    name = "distillation_loss"
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(_clamp(estimate_kl(outputs["log_probs"], batch["teacher_log_probs"], self.estimator), self.limit))


def estimate_reverse_kl(batch: Batch, estimator: str = "k1", limit: float | None = None) -> Tensor:
    """Estimate KL(actor || teacher) at each sampled token, `[num_tokens]`, clamped to between -`limit` and `limit`.

    With the negative of k1 as the advantage, the policy gradient is the gradient of that KL. The actor's log-probs are
    the batch's `old_log_probs` if it has them, or else the rollout engine's.
    """
    log_probs = batch["old_log_probs" if "old_log_probs" in batch else "rollout_log_probs"]
    return batch.masked(_clamp(estimate_kl(log_probs, batch["teacher_log_probs"], estimator), limit))


def _clamp(divergence: Tensor, limit: float | None) -> Tensor:
    return divergence if limit is None else divergence.clamp(-limit, limit)


def build_teacher_batch(batch: Batch) -> Batch:
    """Build the teacher's input: the same responses, after `teacher_prompt_ids` if the batch has that column.

    In self-distillation those prompts hold the demonstration that only the teacher sees.
    """
    teacher_batch = batch.select_columns(["temperature"])
    teacher_batch["prompt_ids"] = batch.get("teacher_prompt_ids", batch["prompt_ids"])
    return teacher_batch
