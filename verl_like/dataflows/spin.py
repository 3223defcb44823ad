"""SPIN, as online DPO: prefer each group's best answer to its worst, against a reference that trails the actor."""

from verl_like.algorithms import DPO, add_regularizers, spin_advantages
from verl_like.job import Job


def spin(job: Job) -> None:
    algorithm = job.config.algorithm
    loss = add_regularizers(DPO(algorithm.dpo_beta), job.config)
    actor, reference = job.actor(), job.reference(own_weights=algorithm.ref_update_freq > 0)

    for batch in job.steps(job.rollout(actor).sample()):
        if algorithm.ref_update_freq > 0 and job.step % algorithm.ref_update_freq == 0:
            reference.copy_from(actor)
        batch["advantages"] = spin_advantages(batch)
        preference = batch.mean(batch["advantages"])
        batch["pair"], batch["chosen"] = batch["group"], preference > 0
        pairs = batch.select((preference != 0) & (batch["branch"] == 0))
        pairs["ref_log_probs"] = reference.log_probs(pairs)
        actor.update(pairs, loss)
