"""Training on given answers: SFT, DPO, KTO and reward models."""

from torch import Tensor

from verl_like.algorithms import DPO, KTO, BradleyTerry, Loss, sft_loss
from verl_like.algorithms.supervised import compute_kto_baseline
from verl_like.batch import Batch
from verl_like.job import Job
from verl_like.roles import Model, Prepare


def supervise(job: Job, model: Model, loss: Loss, prepare: Prepare | None = None) -> None:
    """`prepare` gives each mini-batch further columns, in training and in validation."""
    examples = job.examples(model).measured_by(lambda held_out: model.evaluate(held_out, loss, prepare))
    for batch in job.steps(examples):
        job.log({f"train/{name}": value for name, value in model.update(batch, loss, prepare).items()})


def against(reference: Model) -> Prepare:
    return lambda batch: {"ref_log_probs": reference.log_probs(batch)}


def sft(job: Job) -> None:
    actor = job.actor()
    supervise(job, actor, sft_loss(job.config), against(job.reference()) if job.config.actor.use_kl_loss else None)


def dpo(job: Job) -> None:
    algorithm = job.config.algorithm
    loss = DPO(algorithm.dpo_beta, algorithm.dpo.loss_type, algorithm.dpo.label_smoothing)
    supervise(job, job.actor(), loss, against(job.reference()))


def kto(job: Job) -> None:
    actor, reference, settings = job.actor(), job.reference(), job.config.algorithm.kto

    def prepare(batch: Batch) -> dict[str, Tensor]:
        kl = compute_kto_baseline(batch, lambda others: actor.log_probs(others) - reference.log_probs(others))
        return {"ref_log_probs": reference.log_probs(batch), "kl_baseline": kl}

    supervise(job, actor, KTO(settings.beta, settings.desirable_weight, settings.undesirable_weight), prepare)


def rm(job: Job) -> None:
    supervise(job, job.actor(head="reward"), BradleyTerry(job.config.algorithm.rm.center_rewards_coefficient))
