"""Supervised fine-tuning (SFT)."""

from verl_like.algorithms import sft_loss
from verl_like.dataflows.supervised import prepare_ref_log_probs, run_supervised_loop
from verl_like.job import Job


def sft(job: Job) -> None:
    """Minimize the cross-entropy of the assistant's tokens, with an optional KL loss to the reference model."""
    actor = job.actor()
    prepare = prepare_ref_log_probs(job.reference()) if job.config.actor.use_kl_loss else None
    run_supervised_loop(job, actor, sft_loss(job.config), prepare)
