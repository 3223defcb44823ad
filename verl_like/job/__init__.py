"""A run on the controller: the Job facade, its training loop, role factory, cluster resources and restarts."""

from verl_like.job.job import Job

__all__ = ["Job"]
