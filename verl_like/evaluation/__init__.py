"""`verl-like eval` and `verl-like generate`: sampling from a model without training it."""

from verl_like.evaluation.generation import generate
from verl_like.evaluation.scores import check_final_evaluation, evaluate, evaluate_final_model

__all__ = ["check_final_evaluation", "evaluate", "evaluate_final_model", "generate"]
