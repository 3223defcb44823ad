"""SPPO: self-play preference optimization (arXiv:2405.00675)."""

from verl_like.algorithms import SPPO, add_regularizers, sppo_advantages
from verl_like.job import Job


def sppo(job: Job) -> None:
    """Regress each response's log-ratio to the sampling policy on its reward minus the batch's log-mean-exp reward."""
    eta = job.config.algorithm.sppo_eta
    loss = add_regularizers(SPPO(eta), job.config)
    actor = job.actor()
    reference = job.reference() if job.config.actor.use_kl_loss else None

    for batch in job.steps(job.rollout(actor).sample()):
        if reference:
            batch["ref_log_probs"] = reference.log_probs(batch)
        batch["advantages"] = sppo_advantages(batch, eta)
        actor.update(batch, loss)
