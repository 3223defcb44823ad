"""Direct preference optimization (DPO), with its IPO and robust variants."""

from verl_like.algorithms import DPO
from verl_like.dataflows.supervised import prepare_ref_log_probs, run_supervised_loop
from verl_like.job import Job


def dpo(job: Job) -> None:
    """Raise each chosen response's log-ratio to the reference model above that of the rejected response."""
    algorithm = job.config.algorithm
    loss = DPO(
        beta=algorithm.dpo_beta, loss_type=algorithm.dpo.loss_type, label_smoothing=algorithm.dpo.label_smoothing
    )
    actor, reference = job.actor(), job.reference()
    run_supervised_loop(job, actor, loss, prepare_ref_log_probs(reference))
