"""Scoring responses: the built-in scorers, the user's reward function and its processes, and the LLM judge."""

from verl_like.rewards.scorers import compute_score

__all__ = ["compute_score"]
