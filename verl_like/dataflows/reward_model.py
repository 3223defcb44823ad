"""Reward modeling on preference pairs (`algorithm=rm`)."""

from verl_like.algorithms import BradleyTerry
from verl_like.dataflows.supervised import run_supervised_loop
from verl_like.job import Job


def train_reward_model(job: Job) -> None:
    """Train a model with a scalar head to score each chosen response above the rejected one (Bradley-Terry)."""
    loss = BradleyTerry(center=job.config.algorithm.rm.center_rewards_coefficient)
    run_supervised_loop(job, job.actor(head="reward"), loss)
