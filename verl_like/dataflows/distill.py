"""On-policy distillation. In self-distillation the teacher is the actor as it was, and sees a demonstration."""

import torch
from torch import Tensor

from verl_like.algorithms import (
    actor_loss,
    advantage_estimator,
    build_teacher_batch,
    distillation_loss,
    estimate_reverse_kl,
)
from verl_like.batch import Batch
from verl_like.job import Job


def distill(job: Job) -> None:
    config, settings, estimate = job.config, job.config.algorithm.distill, advantage_estimator(job.config)
    teacher, actor = job.teacher(), job.actor()
    reference = job.reference() if config.actor.use_kl_loss else None
    is_exact = settings.over == "vocabulary"
    loss = distillation_loss(config) if is_exact else actor_loss(config)
    if is_exact:
        actor.distill_from(teacher, settings.beta)

    def hidden(batch: Batch) -> dict[str, Tensor]:
        return {"teacher_hidden": teacher.hidden_states(build_teacher_batch(batch))}

    def kl(batch: Batch) -> float:
        batch["teacher_log_probs"] = teacher.log_probs(build_teacher_batch(batch))
        return (estimate_reverse_kl(batch).sum() / batch.mask.sum()).item()

    def measure(batch: Batch) -> dict[str, float]:
        if is_exact:
            return actor.evaluate(batch, distillation_loss(config, divergence_only=True), hidden)
        batch["rollout_log_probs"] = actor.log_probs(batch)  # Validation may have sampled at another temperature.
        return dict.fromkeys(("loss", "divergence"), kl(batch))

    samples = job.rollout(actor).sample(greedy=config.algorithm.adv_estimator == "remax")
    for batch in job.steps(samples.measured_by(measure)):
        if settings.refresh_freq > 0 and job.step % settings.refresh_freq == 0:
            teacher.copy_from(actor)
            if is_exact:
                actor.distill_from(teacher, settings.beta)
        if reference:
            batch["ref_log_probs"] = reference.log_probs(batch)
        rewarded = batch.spread(estimate(batch)) if settings.reward_coef else torch.zeros_like(batch.mask).float()
        batch["advantages"] = settings.reward_coef * rewarded
        if is_exact:
            job.log({"train/divergence": actor.update(batch, loss, hidden).get("divergence")})
        else:
            job.log({"train/divergence": kl(batch)})
            batch["advantages"] = batch["advantages"] - settings.teacher_coef * estimate_reverse_kl(batch)
            actor.update(batch, loss)
