"""The training loop that SFT, DPO, KTO and reward modeling share."""

from verl_like.algorithms import Loss
from verl_like.job import Job
from verl_like.roles import Model, Prepare


def run_supervised_loop(job: Job, model: Model, loss: Loss, prepare: Prepare | None = None) -> None:
    """Minimize `loss` on the job's supervised data, and measure the same loss on its validation data.

    `prepare` computes further columns for each mini-batch, in training and in validation.
    """
    examples = job.examples(model).measured_by(lambda val_batch: model.evaluate(val_batch, loss, prepare))
    for batch in job.steps(examples):
        metrics = model.update(batch, loss, prepare)
        job.log({f"train/{name}": value for name, value in metrics.items()})


def prepare_ref_log_probs(reference: Model) -> Prepare:
    """Return a `prepare` function that adds the reference model's log-probs, `[num_tokens]`, to a mini-batch."""
    return lambda batch: {"ref_log_probs": reference.log_probs(batch)}
