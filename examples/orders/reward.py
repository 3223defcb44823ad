"""The reward of the orders example: how much of the wanted JSON object a response gives."""

import json
from typing import Any


def compute_score(solution_str: str, ground_truth: dict[str, Any]) -> dict[str, float]:
    """Train on `score`, which gives partial credit. `acc` is the exact match that chooses the best model."""
    try:
        answer = json.loads(solution_str)
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        return {"score": 0.0, "acc": 0.0, "fields": 0.0, "is_json": 0.0}
    num_right = sum(json.dumps(answer.get(name)) == json.dumps(value) for name, value in ground_truth.items())
    fields = num_right / len(answer.keys() | ground_truth.keys())
    return {"score": (fields + (fields == 1)) / 2, "acc": float(fields == 1), "fields": fields, "is_json": 1.0}
