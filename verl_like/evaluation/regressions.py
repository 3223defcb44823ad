"""The prompts on which a model does worse than the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from verl_like.evaluation.responses import PromptResult
from verl_like.evaluation.summary import Pair, pair_prompts
from verl_like.tracking.console import sanitize_line
from verl_like.tracking.metrics import to_jsonable

_ROUNDING = 1e-9
_NUM_LOGGED = 3
_LOGGED_WIDTH = 72


@dataclass(frozen=True)
class Regressions:
    """The prompts whose `metric` is lower than the baseline's, the largest drop first."""

    metric: str
    worse: list[Pair]
    num_better: int
    num_prompts: int

    @classmethod
    def find(cls, results: Sequence[PromptResult], baseline: Sequence[PromptResult], metric: str) -> "Regressions":
        """Compare two models' results, prompt by prompt."""
        pairs = [pair for of_source in pair_prompts(results, baseline, metric).values() for pair in of_source]
        worse = sorted((pair for pair in pairs if pair.difference < -_ROUNDING), key=lambda pair: pair.difference)
        return cls(metric, worse, sum(pair.difference > _ROUNDING for pair in pairs), len(pairs))

    def to_lines(self) -> list[dict[str, Any]]:
        """Return a JSON object for each prompt, with both models' responses and scores."""
        return [
            {
                "place": str(pair.result.row.location),
                "data_source": pair.result.row.data_source,
                "prompt": to_jsonable(pair.result.row.prompt),
                "gts": to_jsonable(pair.result.row.ground_truth),
                "metric": self.metric,
                "difference": pair.difference,
                "value": pair.value,
                "baseline_value": pair.baseline_value,
                "samples": pair.result.samples,
                "baseline_samples": pair.baseline.samples,
            }
            for pair in self.worse
        ]

    def describe_worst(self) -> list[str]:
        """Return lines for the log: the first few prompts, each with the baseline's best response and the worst."""
        lines = []
        for pair in self.worse[:_NUM_LOGGED]:
            best, worst = max(pair.baseline.samples, key=self._rank), min(pair.result.samples, key=self._rank)
            texts = {
                f"{pair.baseline_value:.3g} to {pair.value:.3g}": pair.result.row.question,
                "  truth": pair.result.row.ground_truth,
                "  baseline": best["output"],
                "  this model": worst.get("failure") or worst["output"],
            }
            lines += [f"  {name:<16} {sanitize_line(str(text), _LOGGED_WIDTH)}" for name, text in texts.items()]
        return lines

    def _rank(self, sample: dict[str, Any]) -> float:
        value = sample.get(self.metric)
        return value if isinstance(value, int | float) else sample["acc"]
