"""On-policy distillation, and on-policy self-distillation (OPSD).

In self-distillation the teacher is an earlier copy of the actor, and its prompt also holds a demonstration.
"""

import torch

from verl_like.algorithms import (
    actor_loss,
    advantage_estimator,
    build_teacher_batch,
    distillation_loss,
    estimate_reverse_kl,
)
from verl_like.batch import Batch
from verl_like.batch.references import Rows
from verl_like.job import Job


def distill(job: Job) -> None:
    """Sample from the actor, and move it towards the teacher on those samples, optionally beside a task reward.

    With `algorithm.distill.over=vocabulary`, the loss is the generalized Jensen-Shannon divergence between the two
    models' full distributions (GKD). Otherwise the reverse KL at each sampled token is subtracted from its advantage,
    or without `use_policy_gradient` is itself the loss.
    """
    config, settings = job.config, job.config.algorithm.distill
    full_vocab = settings.over == "vocabulary"
    in_advantages = not full_vocab and settings.use_policy_gradient
    compute_advantages = advantage_estimator(config)

    teacher, actor = job.teacher(), job.actor()
    reference = job.reference() if config.actor.use_kl_loss else None
    loss = actor_loss(config) if in_advantages else distillation_loss(config)
    if full_vocab:  # The actor gets the teacher's LM head, so that only hidden states travel, and never logits.
        actor.distill_from(teacher, settings.beta, settings.top_k, settings.min_log_prob)

    def prepare_teacher_hidden(batch: Batch) -> dict[str, list[Rows]]:
        """Compute the teacher's last hidden states for one mini-batch. Only handles to them come here."""
        return {"teacher_hidden": teacher.hidden_states(build_teacher_batch(batch))}

    def score_with_teacher(batch: Batch) -> float:
        """Add `teacher_log_probs` to the batch, and return the mean reverse KL over its sampled tokens."""
        batch["teacher_log_probs"] = teacher.log_probs(build_teacher_batch(batch))
        return (estimate_reverse_kl(batch).sum() / batch.mask.sum()).item()

    def validate(batch: Batch) -> dict[str, float]:
        """Measure the divergence from the teacher on validation samples."""
        if full_vocab:
            return actor.evaluate(batch, distillation_loss(config, divergence_only=True), prepare_teacher_hidden)
        batch["rollout_log_probs"] = actor.log_probs(batch)  # Validation may have sampled at another temperature.
        divergence = score_with_teacher(batch)
        return {"loss": divergence, "divergence": divergence}

    samples = job.rollout(actor).sample(greedy=config.algorithm.adv_estimator == "remax")
    for batch in job.steps(samples.measured_by(validate)):
        if settings.refresh_freq > 0 and job.step % settings.refresh_freq == 0:
            teacher.copy_from(actor)
            if full_vocab:
                actor.distill_from(teacher, settings.beta, settings.top_k, settings.min_log_prob)
        if reference:
            batch["ref_log_probs"] = reference.log_probs(batch)
        if settings.reward_coef:
            batch["advantages"] = settings.reward_coef * batch.spread(compute_advantages(batch))
        else:
            batch["advantages"] = torch.zeros_like(batch.mask).float()

        if full_vocab:
            metrics = actor.update(batch, loss, prepare_teacher_hidden)
            job.log({"train/divergence": metrics.get("divergence")})
        else:
            if config.rollout.quantization:  # The engine's log-probs are then not the actor's.
                batch["old_log_probs"] = actor.log_probs(batch)
            job.log({"train/divergence": score_with_teacher(batch)})
            if in_advantages:
                divergence = estimate_reverse_kl(batch, settings.kl_type, settings.max_divergence)
                batch["advantages"] = batch["advantages"] - settings.teacher_coef * divergence
            actor.update(batch, loss)
