"""A new dataflow with a role of its own: GRPO, with a bonus on tokens that a teacher finds likelier than the actor."""

from verl_like import Job, main
from verl_like.algorithms import ClippedPolicy, group_normalized


def guided(job: Job, teacher_path: str = "HuggingFaceTB/SmolLM2-360M-Instruct", weight: float = 0.1) -> None:
    actor, teacher = job.actor(), job.model("teacher", teacher_path)
    for batch in job.steps(job.rollout(actor).sample(n=8)):
        preference = teacher.log_probs(batch) - batch["rollout_log_probs"]
        batch["advantages"] = group_normalized(batch) + weight * preference
        job.log({"teacher/preference": batch.mean(preference).mean()})
        actor.update(batch, ClippedPolicy(0.2))


if __name__ == "__main__":
    main(guided)
