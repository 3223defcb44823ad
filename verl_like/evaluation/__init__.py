"""`verl-like eval` and `verl-like generate`: sampling from a model without training it."""

from verl_like.evaluation.after_training import check_final_evaluation, evaluate_final_model
from verl_like.evaluation.generation import generate
from verl_like.evaluation.scores import evaluate

__all__ = ["check_final_evaluation", "evaluate", "evaluate_final_model", "generate"]
