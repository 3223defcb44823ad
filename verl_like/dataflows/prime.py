"""PRIME: a second language model, trained on outcomes alone, whose log-ratio to the reference rewards each token."""

from verl_like.algorithms import ImplicitReward, actor_loss, prime_advantages
from verl_like.job import Job


def prime(job: Job) -> None:
    settings, loss = job.config.algorithm.prime, actor_loss(job.config)
    actor, reference = job.actor(), job.reference()
    reward_model = job.model("reward_model", settings.model.path, train=settings)

    low, high = settings.accuracy_lower_bound, settings.accuracy_upper_bound
    samples = job.rollout(actor).sample()
    samples = samples.filter(
        lambda group: low <= group["acc"].mean() <= high, f"PRIME's accuracy filter ({low} to {high})"
    )

    for batch in job.steps(samples):
        batch["ref_log_probs"] = reference.log_probs(batch)
        reward_model.update(batch.select(batch["scored"]), ImplicitReward(settings.beta))
        batch["process_rewards"] = settings.beta * (reward_model.log_probs(batch) - batch["ref_log_probs"])
        batch["advantages"] = prime_advantages(batch, settings.process_coef, settings.outcome_coef)
        actor.update(batch, loss)
