"""A batch as metrics."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from verl_like.algorithms.returns import rewards
from verl_like.batch import Batch


def size_metrics(batch: Batch) -> dict[str, float]:
    prompt_lengths = batch.lengths.new_tensor([len(ids) for ids in batch["prompt_ids"]])
    sizes = _spread("response_length", batch.lengths) | _spread("prompt_length", prompt_lengths)
    tokens = {"perf/total_num_tokens": int(prompt_lengths.sum()) + batch.token_count}
    return sizes | tokens | {"perf/response_tokens": batch.token_count}


def batch_metrics(batch: Batch) -> dict[str, float]:
    scored = batch["scored"]
    episodes = batch.only(["num_turns", "reward_info", "episode_info"]).select(is_first := batch["branch"] == 0)
    metrics = {
        **_spread("critic/score", batch["score"][scored & is_first]),
        **_spread("critic/rewards", rewards(batch)[scored & is_first]),
        **_spread("num_turns", episodes["num_turns"]),
        **means(episodes["episode_info"]),
        **size_metrics(batch),
        "response_length/clip_ratio": batch["truncated"].float().mean().item(),
        **{f"reward/{name}/mean": mean for name, mean in means(episodes["reward_info"]).items()},
    }
    scores, counts = batch["score"].tolist(), (scored & is_first).tolist()
    groups = [[scores[row] for row in rows if counts[row]] for rows in batch.rows_by("group")]
    if flat := [len(set(group)) == 1 for group in groups if len(group) > 1]:
        metrics["critic/score/flat_groups"] = statistics.fmean(flat)
    per_action = {
        name: batch.spread(batch[name])[batch.mask] for name in ("advantages", "returns", "values") if name in batch
    }
    for name, values in per_action.items():
        metrics |= _spread(f"critic/{name}", values)
    if "returns" in batch and "values" in batch and batch.mask.sum() > 1:
        unexplained = (per_action["returns"] - per_action["values"]).var() / (per_action["returns"].var() + 1e-5)
        metrics["critic/vf_explained_var"] = 1 - unexplained.item()
    return metrics


def means(records: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Of each numeric key, over the records that have it."""
    numbers: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            if isinstance(value, int | float):
                numbers.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in numbers.items()}


def worst_score(known: Iterable[float]) -> float:
    """What a held-out sample with no score counts as. Leaving it out would favour answers that break the scorer."""
    return min([0.0, *known])


def _spread(name: str, values: Tensor) -> dict[str, float]:
    if not len(values):
        return {}
    values = values.double()
    return {
        f"{name}/mean": values.mean().item(),
        f"{name}/max": values.max().item(),
        f"{name}/min": values.min().item(),
    }
