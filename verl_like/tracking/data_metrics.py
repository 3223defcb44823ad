"""Metrics that summarize a batch: its lengths, scores, advantages and values."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from verl_like.algorithms.returns import rewards
from verl_like.batch import Batch


def compute_length_metrics(batch: Batch) -> dict[str, float]:
    """Compute statistics of the prompt and response lengths, and the batch's token counts."""
    prompt_lengths = batch.lengths.new_tensor([len(ids) for ids in batch["prompt_ids"]])
    return {
        **_mean_max_min("response_length", batch.lengths),
        **_mean_max_min("prompt_length", prompt_lengths),
        "perf/total_num_tokens": int(prompt_lengths.sum()) + batch.token_count,
        "perf/response_tokens": batch.token_count,
    }


def compute_data_metrics(batch: Batch) -> dict[str, float]:
    """Compute the metrics of a sampled batch, under verl's names. An episode with several branches is scored once."""
    is_first_branch = batch["branch"] == 0
    is_counted = batch["scored"] & is_first_branch
    episodes = batch.select_columns(["num_turns", "reward_info", "episode_info"]).select(is_first_branch)
    metrics = {
        **_mean_max_min("critic/score", batch["score"][is_counted]),
        **_mean_max_min("critic/rewards", rewards(batch)[is_counted]),
        **_mean_max_min("num_turns", episodes["num_turns"]),
        **average_records(episodes["episode_info"]),
        **compute_length_metrics(batch),
        "response_length/clip_ratio": batch["truncated"].float().mean().item(),
        **{f"reward/{name}/mean": mean for name, mean in average_records(episodes["reward_info"]).items()},
    }
    scores, counted = batch["score"].tolist(), is_counted.tolist()
    group_scores = [[scores[row] for row in rows if counted[row]] for rows in batch.rows_by("group")]
    has_zero_variance = [len(set(group)) == 1 for group in group_scores if len(group) > 1]
    if has_zero_variance:
        metrics["critic/score/flat_groups"] = statistics.fmean(has_zero_variance)
    actions = slice(None) if batch.mask.all() else batch.mask
    per_action = {
        name: batch.spread(batch[name])[actions] for name in ("advantages", "returns", "values") if name in batch
    }
    for name, values in per_action.items():
        metrics |= _mean_max_min(f"critic/{name}", values)
    if "returns" in batch and "values" in batch and batch.mask.sum() > 1:
        unexplained = (per_action["returns"] - per_action["values"]).var() / (per_action["returns"].var() + 1e-5)
        metrics["critic/vf_explained_var"] = 1 - unexplained.item()
    return metrics


def average_records(records: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Average each numeric key over the records that have it."""
    return {name: statistics.fmean(values) for name, values in collect_numbers(records).items()}


def collect_numbers(records: Iterable[Mapping[str, Any]]) -> dict[str, list[float]]:
    """List each numeric key's values, from the records that have it."""
    numbers: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            if isinstance(value, int | float):
                numbers.setdefault(name, []).append(value)
    return numbers


def worst_score(known_scores: Iterable[float]) -> float:
    """Return the score that an unscored validation sample counts as: the lowest one known, and at most 0.

    Leaving such a sample out would favor responses that break the scorer.
    """
    return min([0.0, *known_scores])


def _mean_max_min(name: str, values: Tensor) -> dict[str, float]:
    if not len(values):
        return {}
    values = values.double()
    return {
        f"{name}/mean": values.mean().item(),
        f"{name}/max": values.max().item(),
        f"{name}/min": values.min().item(),
    }
