"""Learning from a teacher on the actor's own samples."""

from dataclasses import dataclass

from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.batch import Batch


@dataclass
class Divergence(Loss):
    """Over the whole vocabulary. Reads `teacher_hidden`, once the model has been told whom to `learn_from`."""

    reduction: Reduction = TOKEN_MEAN
    name = "divergence"
    outputs = ("divergence",)
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(outputs["divergence"])


def sampled_kl(batch: Batch) -> Tensor:
    """Per token, an estimate of KL(actor || teacher). As a negative advantage it gives that KL's gradient."""
    return batch.masked(batch["rollout_log_probs"] - batch["teacher_log_probs"])


def as_the_teacher_sees(batch: Batch) -> Batch:
    """The same responses, after prompts that hold the demonstration, if there is one."""
    seen = batch.only(["temperature"])
    seen["prompt_ids"] = batch.get("teacher_prompt_ids", batch["prompt_ids"])
    return seen
