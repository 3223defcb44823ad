"""On-policy distillation: learning from a teacher on the actor's own responses."""

from dataclasses import dataclass

from torch import Tensor

from verl_like.algorithms.loss import Loss, Outputs, Terms
from verl_like.algorithms.reduction import TOKEN_MEAN, Reduction
from verl_like.batch import Batch


@dataclass
class Divergence(Loss):
    """The divergence between the actor's and the teacher's next-token distributions, over the full vocabulary.

    The LM head computes it from the `teacher_hidden` column, once `Model.distill_from` has named the teacher.
    """

    reduction: Reduction = TOKEN_MEAN
    name = "divergence"
    outputs = ("divergence",)
    unit = "token"
    uses_old_log_probs = False

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        return Terms(outputs["divergence"])


def estimate_reverse_kl(batch: Batch) -> Tensor:
    """Estimate KL(actor || teacher) at each sampled token, `[num_tokens]`.

    With its negative as the advantage, the policy gradient is the gradient of that KL.
    """
    return batch.masked(batch["rollout_log_probs"] - batch["teacher_log_probs"])


def build_teacher_batch(batch: Batch) -> Batch:
    """Build the teacher's input: the same responses, after `teacher_prompt_ids` if the batch has that column.

    In self-distillation those prompts hold the demonstration that only the teacher sees.
    """
    teacher_batch = batch.select_columns(["temperature"])
    teacher_batch["prompt_ids"] = batch.get("teacher_prompt_ids", batch["prompt_ids"])
    return teacher_batch
