"""Kahneman-Tversky optimization (KTO), on unpaired responses that are labeled desirable or undesirable."""

from torch import Tensor

from verl_like.algorithms import KTO
from verl_like.algorithms.supervised import compute_kto_baseline
from verl_like.batch import Batch
from verl_like.dataflows.supervised import run_supervised_loop
from verl_like.job import Job


def kto(job: Job) -> None:
    """Push a response's log-ratio to the reference model above a KL baseline if it is desirable, and below if not."""
    settings = job.config.algorithm.kto
    loss = KTO(
        beta=settings.beta, desirable_weight=settings.desirable_weight, undesirable_weight=settings.undesirable_weight
    )
    actor, reference = job.actor(), job.reference()

    def compute_log_ratios(batch: Batch) -> Tensor:
        """Return log(actor / reference) at each response token, `[num_tokens]`."""
        return actor.log_probs(batch) - reference.log_probs(batch)

    def prepare(batch: Batch) -> dict[str, Tensor]:
        """Estimate the KL baseline on this mini-batch, with the actor as it is now, and run the reference model."""
        kl_baseline = compute_kto_baseline(batch, compute_log_ratios)
        return {"ref_log_probs": reference.log_probs(batch), "kl_baseline": kl_baseline}

    run_supervised_loop(job, actor, loss, prepare)
