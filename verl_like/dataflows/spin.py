"""SPIN: self-play fine-tuning (arXiv:2401.01335), as online DPO."""

from verl_like.algorithms import DPO, add_regularizers, spin_advantages
from verl_like.job import Job


def spin(job: Job) -> None:
    """Prefer each group's best response to its worst, against a reference that is refreshed from the actor."""
    algorithm = job.config.algorithm
    loss = add_regularizers(DPO(algorithm.dpo_beta), job.config)
    refreshes_reference = algorithm.ref_update_freq > 0
    actor, reference = job.actor(), job.reference(own_weights=refreshes_reference)

    for batch in job.steps(job.rollout(actor).sample()):
        if refreshes_reference and job.step % algorithm.ref_update_freq == 0:
            reference.copy_from(actor)
        batch["advantages"] = spin_advantages(batch)
        preference = batch.mean(batch["advantages"])  # [num_seqs]: 1 for the best, -1 for the worst, and otherwise 0.
        batch["pair"] = batch["group"]
        batch["chosen"] = preference > 0
        # A pair is two sequences, so a trajectory that has several branches gives only its first.
        pairs = batch.select((preference != 0) & (batch["branch"] == 0))
        pairs["ref_log_probs"] = reference.log_probs(pairs)
        actor.update(pairs, loss)
