"""The usual ways in which a run goes wrong, found in its metrics."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

_WINDOW = 5
# A wordy model soon learns brevity from the answers that do end, so it is given this many steps.
_STEPS_TO_LEARN_BREVITY = 20
_WATCHED = {
    "flat": "critic/score/flat_groups",
    "cut": "response_length/clip_ratio",
    "entropy": "actor/entropy",
    "drift": "training/rollout_probs_diff_mean",
    "score": "critic/score/mean",
}


@dataclass(frozen=True)
class Finding:
    step: int
    title: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.title}: {self.evidence}. Try {self.remedy}."


class Diagnosis:
    """It sees each step once, in order, and makes each finding once."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._recent = defaultdict[str, deque[float]](lambda: deque(maxlen=_WINDOW))
        self._highest_entropy = 0.0
        self._steps_mostly_cut = 0
        self._validations = deque[tuple[float, float | None]](maxlen=3)  # With the training score at the time.

    def see(self, step: int, metrics: Mapping[str, Any]) -> list[Finding]:
        """What is new."""
        for short, name in _WATCHED.items():
            if metrics.get(name) is not None:
                self._recent[short].append(metrics[name])
        if (cut := metrics.get(_WATCHED["cut"])) is not None:
            self._steps_mostly_cut = self._steps_mostly_cut + 1 if cut > 0.5 else 0
        if held_out := [value for name, value in metrics.items() if name.startswith("val-core/") and value is not None]:
            self._validations.append((fmean(held_out), fmean(self._recent["score"]) if self._recent["score"] else None))
        known = {finding.title for finding in self.findings}
        new = [
            Finding(step, *found) for found in self._symptoms("train/divergence" in metrics) if found[0] not in known
        ]
        self.findings += new
        return new

    def _symptoms(self, has_teacher: bool) -> Iterator[tuple[str, str, str]]:
        """A teacher has something to say of every token, whatever the scores, and wherever the answer is cut."""
        full = {short: values for short, values in self._recent.items() if len(values) == _WINDOW}
        if not has_teacher and min(full.get("flat", [0])) == 1:
            yield (
                "No variance in any group",
                f"for {_WINDOW} steps, the answers to each prompt have all had one score, so none is preferred",
                "a higher rollout.n or rollout.temperature, or `verl-like check` to see what the reward gives",
            )
        if not has_teacher and (min(full.get("cut", [0])) > 0.8 or self._steps_mostly_cut >= _STEPS_TO_LEARN_BREVITY):
            yield (
                "Most answers are cut off",
                f"{fmean(full['cut']):.0%} of those of the last {_WINDOW} steps reached the limit",
                "a higher data.max_response_length, or reward.overlong_buffer.enable=true to teach brevity",
            )
        if "entropy" in full:
            self._highest_entropy = max(self._highest_entropy, entropy := fmean(full["entropy"]))
            if entropy < min(0.05, self._highest_entropy / 10):
                yield (
                    "Entropy has collapsed",
                    f"it fell from {self._highest_entropy:.2g} to {entropy:.2g}, so the policy no longer explores",
                    "a lower actor.optim.lr, a higher actor.clip_ratio_high, or an actor.entropy_coeff",
                )
        if min(full.get("drift", [0])) > 0.02:
            yield (
                "The engine drifts from the trainer",
                f"their probabilities of a sampled token differ by {fmean(full['drift']):.2g} on average",
                "algorithm.rollout_correction.rollout_is=token, a lower rollout.max_staleness, or model.dtype=float32",
            )
        if len(self._validations) == 3:
            (first, score_then), (second, _), (third, score) = self._validations
            if first > second > third and score is not None and score_then is not None and score > score_then:
                yield (
                    "Reward rises while validation falls",
                    f"the score went from {score_then:.3g} to {score:.3g}; held out from {first:.3g} to {third:.3g}",
                    "actor.use_kl_loss=true, and read the samples for a way around the reward",
                )
