"""One prompt's metrics from its scored responses: mean@n, pass@k, majority@n, and the mean of each reward key."""

from collections.abc import Collection, Hashable, Sequence
from statistics import fmean
from typing import Any

from verl_like.evaluation.responses import SAMPLE_FIELDS, UNSCORED, PromptResult
from verl_like.evaluation.statistics import estimate_best_of_k, score_majority_vote
from verl_like.rewards.scorers import extract_final_answer, normalize_vote
from verl_like.tracking.data_metrics import collect_numbers, worst_score

SCORE = "score"  # The total reward, which is reported among its keys.

_ANOTHER_ANSWER = object()  # One that no sample gave.


class PromptMetrics:
    """Computes metrics on the scale of some prompts: those of one data source, from every model that is compared.

    The scale decides what a failed sample counts as, and whether the best of k is called pass@k or best@k.
    """

    def __init__(self, prompts: Sequence[PromptResult]) -> None:
        samples = [sample for prompt in prompts for sample in select_counted(prompt)]
        numbers = collect_numbers(samples)
        self._worst = {name: worst_score(values) for name, values in numbers.items()}
        self._binary_keys = {name for name, values in numbers.items() if set(values) <= {0, 1}}
        self.names = list_metric_names(len(prompts[0].samples), "acc" in self._binary_keys) if samples else []
        # `pred` is an answer, even if it is a number.
        self.keys = [name for name in numbers if name == SCORE or name not in {*SAMPLE_FIELDS, "pred"}]

    def is_binary(self, name: str) -> bool:
        """Whether every sample that a metric or a key comes from is 0 or 1."""
        return ("acc" if name in self.names else name) in self._binary_keys

    def compute(self, name: str, prompt: PromptResult) -> float | None:
        """Return one of `names` or `keys` for a prompt, or None if none of its samples has a number for it."""
        key = "acc" if name in self.names else name
        values = [sample.get(key) if sample["scored"] else self._worst[key] for sample in select_counted(prompt)]
        if not (numbers := [value for value in values if isinstance(value, int | float)]):
            return None
        kind, _, k = name.partition("@") if name in self.names else ("mean", "", "")
        if kind == "mean":
            return fmean(numbers)
        if kind == "majority":
            return _score_vote(prompt, numbers)
        return estimate_best_of_k(numbers, min(int(k), len(numbers)))


def list_metric_names(n: int, is_binary: bool = True) -> list[str]:
    """List the metrics of `acc` from n samples. With scores other than 0 and 1, pass@k is called best@k."""
    sizes = sorted({n, *(2**power for power in range(1, n.bit_length()))})
    return [f"mean@{n}", *(f"{'pass' if is_binary else 'best'}@{k}" for k in sizes), f"majority@{n}"]


def find_metric(names: Collection[str], wanted: str) -> str | None:
    """Return the spelling that `names` has of a metric, if any: pass@k and best@k are one."""
    spellings = (wanted, wanted.replace("pass@", "best@"), wanted.replace("best@", "pass@"))
    return next((name for name in spellings if name in names), None)


def select_counted(prompt: PromptResult) -> list[dict[str, Any]]:
    """Select the samples that the metrics count: all but those to which no reward applies."""
    return [sample for sample in prompt.samples if sample["scored"] or not sample.get(UNSCORED)]


def _score_vote(prompt: PromptResult, scores: list[float]) -> float:
    """Score one prompt's majority vote.

    Where the reward function names each sample's answer, that of a failed sample is unknown. Leaving it out could
    hand the vote to the right answer, so such samples vote for whichever answer scores lowest.
    """
    samples = select_counted(prompt)
    answers: list[Hashable] = [_extract_answer(sample, prompt.row.ground_truth) for sample in samples]
    if all(sample["scored"] for sample in samples) or not any("pred" in sample for sample in samples):
        return score_majority_vote(scores, answers)
    return min(
        score_majority_vote(
            scores, [own if each["scored"] else guess for each, own in zip(samples, answers, strict=True)]
        )
        for guess in {*answers, None, _ANOTHER_ANSWER}
    )


def _extract_answer(sample: dict[str, Any], ground_truth: Any) -> str | None:
    """Return the final answer that a sample votes for: the reward function's `pred`, or else one found in its text."""
    if "pred" in sample:
        return None if sample["pred"] is None else normalize_vote(str(sample["pred"]))
    return extract_final_answer(sample.get("own_output", sample["output"]), ground_truth)
