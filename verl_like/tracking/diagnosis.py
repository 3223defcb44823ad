"""Detection of the usual failure modes of an RL run, such as entropy collapse and reward hacking, from its metrics."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from verl_like.tracking.metrics import select_scalars

_FLAT_GROUPS = "critic/score/flat_groups"
_CLIP_RATIO = "response_length/clip_ratio"
_ENTROPY = "entropy"
_PROBS_DIFF = "training/rollout_probs_diff_mean"
_SCORE = "critic/score/mean"
# A role's metrics, and those of a stream other than the main one, start with its name.
_WATCHED = re.compile(
    rf"(?:(?P<owner>[^/]+)/)?(?P<metric>{_FLAT_GROUPS}|{_CLIP_RATIO}|{_ENTROPY}|{_PROBS_DIFF}|{_SCORE})"
)

_WINDOW = 5  # The number of recent steps that a check looks at.
# A verbose model soon learns brevity from the responses that do end, so it gets this many steps before a warning.
_STEPS_TO_LEARN_BREVITY = 20


@dataclass(frozen=True)
class Symptom:
    """A failure mode that was detected at `step`, with the evidence for it and the settings to try."""

    step: int
    title: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.title}: {self.evidence}. Try {self.remedy}."


class Diagnosis:
    """A watcher of a run's metrics. It must observe each step once, in order, and reports each symptom once.

    Each further stream and policy is watched apart, and its symptoms bear its name.
    """

    def __init__(self) -> None:
        self.symptoms: list[Symptom] = []
        self._watchers = defaultdict[str, _Watcher](_Watcher)  # The actor and the main stream have the name "".

    def observe(self, step: int, metrics: Mapping[str, Any]) -> list[Symptom]:
        """Take in a step's metrics, and return the symptoms that appear for the first time."""
        by_owner = defaultdict[str, dict[str, float]](dict)
        # Supervised training is meant to lower the entropy, and has no rollouts to watch.
        if "train/loss" in metrics and not metrics.keys() & {_SCORE, "train/divergence"}:
            return []
        for name, value in select_scalars(metrics).items():
            if name.startswith("val-core/"):
                by_owner[""][name] = value
            elif (match := _WATCHED.fullmatch(name)) and name != _ENTROPY:
                owner = "" if name == f"actor/{_ENTROPY}" else match["owner"] or ""
                by_owner[owner][match["metric"]] = value
        reported = {symptom.title for symptom in self.symptoms}
        found = [
            replace(symptom, title=f"{symptom.title} ({owner})") if owner else symptom
            for owner, values in by_owner.items()
            for symptom in self._watchers[owner].observe(step, values, is_distilling="train/divergence" in metrics)
        ]
        new = [symptom for symptom in found if symptom.title not in reported]
        self.symptoms += new
        return new


class _Watcher:
    """The recent metrics of one stream and its policy, and the checks of them."""

    def __init__(self) -> None:
        self._recent = defaultdict[str, deque[float]](lambda: deque(maxlen=_WINDOW))
        self._max_entropy = 0.0
        self._mostly_truncated_steps = 0
        # Each is a validation score, and the training score at that time.
        self._validations = deque[tuple[float, float | None]](maxlen=3)

    def observe(self, step: int, metrics: Mapping[str, float], is_distilling: bool) -> list[Symptom]:
        """Take in a step's metrics, without their owner's name, and return the symptoms that now show."""
        self._record(metrics)
        checks = [self._check_entropy_collapse, self._check_rollout_mismatch, self._check_reward_hacking]
        # In distillation every token has a training signal, whatever the scores, and wherever the response is cut off.
        if not is_distilling:
            checks = [self._check_zero_variance, self._check_truncation, *checks]
        return [symptom for check in checks if (symptom := check(step))]

    def _record(self, metrics: Mapping[str, float]) -> None:
        for name in (_FLAT_GROUPS, _CLIP_RATIO, _ENTROPY, _PROBS_DIFF, _SCORE):
            if name in metrics:
                self._recent[name].append(metrics[name])
        if (clip_ratio := metrics.get(_CLIP_RATIO)) is not None:
            self._mostly_truncated_steps = self._mostly_truncated_steps + 1 if clip_ratio > 0.5 else 0
        val_scores = [value for name, value in metrics.items() if name.startswith("val-core/")]
        if val_scores:
            train_score = fmean(self._recent[_SCORE]) if self._recent[_SCORE] else None
            self._validations.append((fmean(val_scores), train_score))

    def _full_window(self, name: str) -> list[float]:
        """Return a metric's latest values, or none until there are enough to fill the window."""
        values = self._recent[name]
        return list(values) if len(values) == _WINDOW else []

    def _check_zero_variance(self, step: int) -> Symptom | None:
        if min(self._full_window(_FLAT_GROUPS), default=0) != 1:
            return None
        return Symptom(
            step,
            title="No variance in any group",
            evidence=f"for {_WINDOW} steps, the responses to each prompt have all had one score, so none is preferred",
            remedy="a higher rollout.n or rollout.temperature, or `verl-like check` to see what the reward gives",
        )

    def _check_truncation(self, step: int) -> Symptom | None:
        clip_ratios = self._full_window(_CLIP_RATIO)
        if not (min(clip_ratios, default=0) > 0.8 or self._mostly_truncated_steps >= _STEPS_TO_LEARN_BREVITY):
            return None
        return Symptom(
            step,
            title="Most responses are truncated",
            evidence=f"{fmean(clip_ratios):.0%} of those of the last {_WINDOW} steps reached the length limit",
            remedy="a higher data.max_response_length, or reward.overlong_buffer.enable=true to teach brevity",
        )

    def _check_entropy_collapse(self, step: int) -> Symptom | None:
        entropies = self._full_window(_ENTROPY)
        if not entropies:
            return None
        entropy = fmean(entropies)
        self._max_entropy = max(self._max_entropy, entropy)
        if not entropy < min(0.05, self._max_entropy / 10):
            return None
        return Symptom(
            step,
            title="Entropy has collapsed",
            evidence=f"it fell from {self._max_entropy:.2g} to {entropy:.2g}, so the policy no longer explores",
            remedy="a lower actor.optim.lr, a higher actor.clip_ratio_high, or an actor.entropy_coeff",
        )

    def _check_rollout_mismatch(self, step: int) -> Symptom | None:
        probs_diffs = self._full_window(_PROBS_DIFF)
        if not min(probs_diffs, default=0) > 0.02:
            return None
        return Symptom(
            step,
            title="The engine drifts from the trainer",
            evidence=f"their probabilities of a sampled token differ by {fmean(probs_diffs):.2g} on average",
            remedy=(
                "algorithm.rollout_correction.rollout_is=token if that is off, a lower rollout.max_staleness, "
                "no rollout.quantization, or a more precise model.dtype"
            ),
        )

    def _check_reward_hacking(self, step: int) -> Symptom | None:
        if len(self._validations) < 3:
            return None
        (first, first_train), (second, _), (third, last_train) = self._validations
        if first_train is None or last_train is None or not (first > second > third and last_train > first_train):
            return None
        return Symptom(
            step,
            title="Reward rises while validation falls",
            evidence=(
                f"the score went from {first_train:.3g} to {last_train:.3g}, "
                f"and validation from {first:.3g} to {third:.3g}"
            ),
            remedy="actor.use_kl_loss=true, and read the samples for reward hacking",
        )
