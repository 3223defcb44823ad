"""Reduces scored responses to means and paired differences, with confidence intervals, for each data source."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from verl_like.evaluation.prompt_metrics import PromptMetrics, find_metric, select_counted
from verl_like.evaluation.responses import PromptResult
from verl_like.evaluation.statistics import compute_confidence_interval, compute_p_value

Summary = dict[str, dict[str, Any]]  # By data source, as it is stored in `results.jsonl`.
_Match = tuple[PromptResult, PromptResult]  # One prompt's results from a model and from its baseline.


class Slice(NamedTuple):
    """Some of a model's results, and the one metric that is wanted of them."""

    results: Sequence[PromptResult]
    metric: str


class Pair(NamedTuple):
    """One prompt's metric from a model and from its baseline."""

    result: PromptResult
    baseline: PromptResult
    value: float
    baseline_value: float

    @property
    def difference(self) -> float:
        """The model's value minus the baseline's."""
        return self.value - self.baseline_value


def summarize(results: Sequence[PromptResult], confidence: float, only: Slice | None = None) -> Summary:
    """Compute one model's metrics and the means of its reward's keys, each with its interval over the prompts."""
    summary, whole = {}, _group_by_source(results)
    for source, prompts in _group_by_source(only.results if only else results).items():
        scale = PromptMetrics(whole[source])
        samples = [sample for prompt in prompts for sample in prompt.samples]
        counted = [sample for prompt in prompts for sample in select_counted(prompt)]
        lengths = [sample["length"] for sample in samples if sample["length"] is not None]
        estimates = {
            name: _estimate_mean(values, confidence, (0, 1) if scale.is_binary(name) else None)
            for name in _select_names(scale, only)
            if (values := _compute_values(scale, name, prompts))
        }
        summary[source] = {
            "prompts": sum(bool(select_counted(prompt)) for prompt in prompts),
            "failures": sum(not sample["scored"] for sample in counted),
            **({"unscored": len(samples) - len(counted)} if len(counted) < len(samples) else {}),
            "truncated": fmean(sample["truncated"] for sample in samples),
            "length": fmean(lengths) if lengths else None,
            **_separate_keys(scale, estimates),
        }
    return summary


def compare(
    results: Sequence[PromptResult], baseline: Sequence[PromptResult], confidence: float, only: Slice | None = None
) -> Summary:
    """Compute each metric's and key's paired difference from a baseline model, with its interval and p-value.

    Only the prompts that both models have count, since a prompt may be too long for one model's tokenizer alone.
    """
    summary = {}
    wanted = {result.row.location for result in (only.results if only else results)}
    for source, scale, everything in _match_prompts(results, baseline):
        if not (matches := [match for match in everything if match[0].row.location in wanted]):
            continue
        estimates = {}
        for name in _select_names(scale, only):
            if differences := [pair.difference for pair in _compute_pairs(scale, name, matches)]:
                estimate = _estimate_mean(differences, confidence, (-1, 1) if scale.is_binary(name) else None)
                estimates[name] = estimate | {"p": compute_p_value(differences)}
        summary[source] = {"prompts": len(matches), **_separate_keys(scale, estimates)}
    return summary


def compute_prompt_values(results: Sequence[PromptResult], metric: str) -> dict[str, list[float]]:
    """Return one metric or key for each prompt that has it, by data source."""
    values = {}
    for source, prompts in _group_by_source(results).items():
        scale = PromptMetrics(prompts)
        if name := find_metric([*scale.names, *scale.keys], metric):
            values[source] = _compute_values(scale, name, prompts)
    return values


def pair_prompts(
    results: Sequence[PromptResult], baseline: Sequence[PromptResult], metric: str
) -> dict[str, list[Pair]]:
    """Return one metric or key for each prompt that has it from both models, by data source."""
    paired = {}
    for source, scale, matches in _match_prompts(results, baseline):
        name = find_metric([*scale.names, *scale.keys], metric)
        if name and (pairs := _compute_pairs(scale, name, matches)):
            paired[source] = pairs
    return paired


def _group_by_source(results: Sequence[PromptResult]) -> dict[str, list[PromptResult]]:
    by_source = defaultdict[str, list[PromptResult]](list)
    for result in results:
        by_source[result.row.data_source].append(result)
    return by_source


def _match_prompts(
    results: Sequence[PromptResult], baseline: Sequence[PromptResult]
) -> Iterator[tuple[str, PromptMetrics, list[_Match]]]:
    """Yield each data source, its scale over both models, and the prompts on which both have a sample that counts."""
    by_location = {result.row.location: result for result in baseline if select_counted(result)}
    shared = [result for result in results if result.row.location in by_location and select_counted(result)]
    for source, prompts in _group_by_source(shared).items():
        matches = [(prompt, by_location[prompt.row.location]) for prompt in prompts]
        yield source, PromptMetrics([result for match in matches for result in match]), matches


def _select_names(scale: PromptMetrics, only: Slice | None) -> list[str]:
    names = [*scale.names, *scale.keys]
    return [name for name in names if not only or name == find_metric(names, only.metric)]


def _compute_values(scale: PromptMetrics, name: str, prompts: Sequence[PromptResult]) -> list[float]:
    return [value for prompt in prompts if (value := scale.compute(name, prompt)) is not None]


def _compute_pairs(scale: PromptMetrics, name: str, matches: Sequence[_Match]) -> list[Pair]:
    pairs = []
    for result, baseline in matches:
        value, baseline_value = scale.compute(name, result), scale.compute(name, baseline)
        if value is not None and baseline_value is not None:
            pairs.append(Pair(result, baseline, value, baseline_value))
    return pairs


def _estimate_mean(values: Sequence[float], confidence: float, bounds: tuple[float, float] | None) -> dict[str, Any]:
    interval = compute_confidence_interval(values, confidence, bounds)
    return {"value": fmean(values), "interval": interval, "prompts": len(values)}


def _separate_keys(scale: PromptMetrics, estimates: dict[str, Any]) -> dict[str, Any]:
    return {
        "metrics": {name: estimate for name, estimate in estimates.items() if name in scale.names},
        "keys": {name: estimate for name, estimate in estimates.items() if name not in scale.names},
    }
