"""PRIME: process reinforcement through implicit rewards (arXiv:2502.01456)."""

from verl_like.algorithms import ImplicitReward, actor_loss, prime_advantages
from verl_like.errors import ConfigError
from verl_like.job import Job


def prime(job: Job) -> None:
    """Train the actor on outcome rewards, and on the token-level rewards of an implicit process reward model.

    That is a second language model, trained online on outcomes alone. Its log-ratio to the reference is the reward.
    """
    settings = job.config.algorithm.prime
    loss = actor_loss(job.config)
    actor, reference = job.actor(), job.reference()
    reward_model = job.model("reward_model", settings.model.path, train=settings)
    # The rewards start at 0 only if the reward model starts as the reference, which has the actor's initial adapter.
    if job.config.model.lora_adapter_path and not (settings.model.path or settings.model.lora_adapter_path):
        if not settings.model.lora_rank:
            reward_model.init_from(reference)
        elif not reward_model.version:
            raise ConfigError(
                "PRIME's reward model must start as the actor does. Set algorithm.prime.model.lora_adapter_path to "
                "model.lora_adapter_path, in place of algorithm.prime.model.lora_rank."
            )
    elif job.config.model.quantization != settings.model.quantization and not settings.model.path:
        if settings.model.lora_rank or settings.model.lora_adapter_path:
            raise ConfigError(
                "PRIME's reward model must start as the actor does. Give algorithm.prime.model.quantization the value "
                "of model.quantization."
            )
        reward_model.init_from(reference)

    # Keep the prompts that are neither too easy nor too hard.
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
