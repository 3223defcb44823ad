"""PPO, and every algorithm that differs from it only in its advantage, its loss or its filter: GRPO, DAPO and more."""

from verl_like.algorithms import KLPenalty, actor_loss, advantage_estimator, value_loss, value_targets
from verl_like.job import Job


def ppo(job: Job) -> None:
    """Sample scored responses, estimate their advantages, and update the actor, with a critic if GAE needs one."""
    config, algorithm = job.config, job.config.algorithm
    compute_advantages = advantage_estimator(config)
    loss = actor_loss(config)
    # `keep` saves an adaptive KL coefficient with each checkpoint.
    kl_penalty = job.keep("kl_penalty", KLPenalty(algorithm.kl_penalty, algorithm.kl_ctrl))

    actor = job.actor()
    critic = job.critic() if algorithm.adv_estimator == "gae" else None
    reference = job.reference() if config.actor.use_kl_loss or algorithm.use_kl_in_reward else None
    # ReMax's baseline is the score of one more, greedy response.
    samples = job.rollout(actor).sample(greedy=algorithm.adv_estimator == "remax")

    for batch in job.steps(samples):
        if reference:
            batch["ref_log_probs"] = reference.log_probs(batch)
        if algorithm.use_kl_in_reward:
            batch["old_log_probs"] = actor.log_probs(batch)
            batch["token_rewards"], kl_metrics = kl_penalty(batch)
            job.log(kl_metrics)
        if critic:
            batch["values"] = critic.values(batch)
            batch["returns"] = value_targets(batch, gamma=algorithm.gamma, lam=algorithm.lam)
            critic.update(batch, value_loss(config))
        batch["advantages"] = compute_advantages(batch)
        if job.step >= config.trainer.critic_warmup:
            actor.update(batch, loss)
