"""From scored answers to metrics with intervals, for each data source."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from verl_like.evaluation.sampling import Answered
from verl_like.evaluation.statistics import best_of, interval, majority, p_value
from verl_like.rewards.scorers import extract_final_answer
from verl_like.tracking.data_metrics import worst_score

Summary = dict[str, dict[str, Any]]


def summarize(answered: Sequence[Answered], confidence: float) -> Summary:
    summary = {}
    for source, prompts in _by_source(answered).items():
        samples, is_binary = [sample for each in prompts for sample in each.samples], _is_binary(prompts)
        summary[source] = {
            "prompts": len(prompts),
            "failures": sum(not sample["scored"] for sample in samples),
            "truncated": fmean(sample["truncated"] for sample in samples),
            "length": fmean(sample["length"] for sample in samples),
            "metrics": {
                name: {"value": fmean(values), "interval": interval(values, confidence, (0, 1) if is_binary else None)}
                for name, values in _metrics(prompts, is_binary, _worst(prompts)).items()
            },
        }
    return summary


def compare(answered: Sequence[Answered], other: Sequence[Answered], confidence: float) -> Summary:
    """The first less the second, on the prompts that both answered: a tokenizer may make one too long."""
    summary, by_place = {}, {each.row.location: each for each in other}
    for source, prompts in _by_source([each for each in answered if each.row.location in by_place]).items():
        partners = [by_place[each.row.location] for each in prompts]
        is_binary, worst, metrics = _is_binary([*prompts, *partners]), _worst([*prompts, *partners]), {}
        second = _metrics(partners, is_binary, worst)
        for name, values in _metrics(prompts, is_binary, worst).items():
            gaps = [mine - theirs for mine, theirs in zip(values, second[name], strict=True)]
            spread = interval(gaps, confidence, (-1, 1) if is_binary else None)
            metrics[name] = {"value": fmean(gaps), "interval": spread, "p": p_value(gaps)}
        summary[source] = {"prompts": len(prompts), "metrics": metrics}
    return summary


def _by_source(answered: Sequence[Answered]) -> dict[str, list[Answered]]:
    found = defaultdict[str, list[Answered]](list)
    for each in answered:
        found[each.row.data_source].append(each)
    return found


def _is_binary(prompts: Sequence[Answered]) -> bool:
    return all(sample["acc"] in (0, 1) for each in prompts for sample in each.samples if sample["scored"])


def _worst(prompts: Sequence[Answered]) -> float:
    return worst_score(sample["acc"] for each in prompts for sample in each.samples if sample["scored"])


def _metrics(prompts: Sequence[Answered], is_binary: bool, worst: float) -> dict[str, list[float]]:
    n = len(prompts[0].samples)
    values = [[sample["acc"] if sample["scored"] else worst for sample in each.samples] for each in prompts]
    metrics = {f"mean@{n}": list(map(fmean, values))}
    for k in sorted({n, *(2**power for power in range(1, n.bit_length()))}):
        metrics[f"{'pass' if is_binary else 'best'}@{k}"] = [best_of(each, k) for each in values]
    votes = [[_vote(sample, each.row.ground_truth) for sample in each.samples] for each in prompts]
    return metrics | {f"majority@{n}": list(map(majority, values, votes))}


def _vote(sample: dict[str, Any], truth: Any) -> str | None:
    if "pred" in sample:
        return None if sample["pred"] is None else str(sample["pred"])
    return extract_final_answer(sample.get("own_output", sample["output"]), truth)
