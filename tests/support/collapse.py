"""GRPO that learns for three steps and then unlearns. As a script, it is killed in the step that KILL_AT names."""

import os
import signal

from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.cli import main


def collapsing_grpo(job):
    actor = job.actor()
    for batch in job.steps(job.rollout(actor).sample()):
        if str(job.step) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        batch["advantages"] = group_normalized(batch) * (1 if job.step <= 3 else -1)
        actor.update(batch, ClippedPolicy())


if __name__ == "__main__":
    main(collapsing_grpo)
