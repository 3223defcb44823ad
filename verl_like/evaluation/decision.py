"""What an evaluation decides by: `eval.metric`, and the thresholds on it that set the exit status."""

import asyncio
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from verl_like.config import Config
from verl_like.errors import ConfigError, UserError, did_you_mean
from verl_like.evaluation.model_list import ModelList
from verl_like.evaluation.prompt_metrics import SCORE, find_metric, list_metric_names
from verl_like.evaluation.prompts import EvalPrompts
from verl_like.evaluation.responses import PromptResult
from verl_like.evaluation.summary import compute_prompt_values, pair_prompts
from verl_like.sampling.scoring import RewardManager
from verl_like.tracking.data_metrics import collect_numbers
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

_ROUNDING = 1e-9  # A value that equals its threshold passes, however its sum was rounded.


@dataclass(frozen=True)
class Verdict:
    """The result of one threshold on one data source."""

    has_passed: bool
    description: str

    def __str__(self) -> str:
        return f"{'Passed' if self.has_passed else 'Missed'}: {self.description}"


def get_metric(config: Config) -> str:
    """Return the name of `eval.metric`. The reward's `acc` is mean@n."""
    return f"mean@{config.eval.n}" if config.eval.metric in (None, "acc") else str(config.eval.metric)


def check_metric(config: Config, prompts: EvalPrompts) -> None:
    """Refuse an `eval.metric` that cannot exist, and warn of a key that the reward does not seem to report.

    Only a warning is possible for a user's reward, which may report a key for some responses alone.
    """
    metric, known = get_metric(config), [*list_metric_names(config.eval.n), SCORE]
    if find_metric(known, metric):
        return
    if "@" in metric:
        raise ConfigError(
            f"eval.metric={metric} is not a metric at eval.n={config.eval.n}. Those are {', '.join(known)}, and the "
            "keys of the reward."
        )
    known += sorted(asyncio.run(_probe_reward_keys(prompts)))
    if metric not in known:
        problem = f"eval.metric={metric} is not among {', '.join(known)}, which the reward gives an empty response."
        if prompts.rewards.is_built_in and not any(map(prompts.agents.can_score, prompts.rows)):
            raise ConfigError(problem + did_you_mean(metric, known))
        logger.warning("%s%s It is an error if no sample reports it.", problem, did_you_mean(metric, known))


async def _probe_reward_keys(prompts: EvalPrompts) -> set[str]:
    """Return the reward's components, and the numeric keys that it gives an empty response in each data source."""
    keys, rows = set[str](), {row.data_source: row for row in prompts.rows}.values()
    with tempfile.TemporaryDirectory() as directory:
        manager = RewardManager(
            prompts.config, prompts.rewards, None, directory=Path(directory), recoveries=Recoveries()
        )
        try:
            for row in rows:
                components = list(prompts.rewards.select_components(row, prompts.agents.can_score(row)))
                if components != ["rule"]:
                    keys.update(components)
                score = await manager.score_empty_response(row, prompts.config.eval.n)
                keys.update(collect_numbers([score.info]))
        finally:
            await manager.close()
    return keys - {"acc", "pred"}


def find_candidate(config: Config, table: ModelList) -> str | None:
    """Return the label of the model that the thresholds judge, or None if there is no threshold."""
    settings = config.eval
    if settings.min_value is None and settings.max_drop is None:
        if settings.candidate:
            raise ConfigError("eval.candidate is what a threshold judges. Set eval.min_value or eval.max_drop too.")
        return None
    if settings.watch:
        raise ConfigError("eval.watch skips what it has scored, so it takes no eval.min_value or eval.max_drop.")
    if settings.max_drop is not None and table.baseline is None:
        raise ConfigError("eval.max_drop needs a baseline to drop from. Set eval.against.")
    labels = [model.name for model in table.models if model is not table.baseline]
    if settings.candidate and settings.candidate not in labels:
        raise ConfigError(
            f"eval.candidate={settings.candidate} must be the label of a model that is not the baseline: "
            f"{', '.join(labels)}."
        )
    return settings.candidate or labels[-1]


def apply_thresholds(
    config: Config, results: Mapping[str, Sequence[PromptResult]], candidate: str, baseline: str | None
) -> list[Verdict]:
    """Hold the candidate's metric to each threshold, on every data source that has the metric.

    `results` are by label. Raises UserError if a threshold has nothing to check.
    """
    metric, min_value, max_drop = get_metric(config), config.eval.min_value, config.eval.max_drop
    verdicts: dict[str, list[Verdict]] = {}
    if min_value is not None:
        means = {name: fmean(values) for name, values in compute_prompt_values(results[candidate], metric).items()}
        verdicts["eval.min_value"] = [
            Verdict(
                mean >= min_value - _ROUNDING,
                f"{metric} of {candidate} on {source} is {mean:.4g}, and eval.min_value is {min_value:g}.",
            )
            for source, mean in means.items()
        ]
    if max_drop is not None and baseline:
        # A failure counts as the worst score, so an outage at the baseline would otherwise let any candidate pass.
        complete = [result for result in results[baseline] if not result.failures]
        paired = pair_prompts(results[candidate], complete, metric)
        changes = {source: fmean(pair.difference for pair in pairs) for source, pairs in paired.items()}
        verdicts["eval.max_drop"] = [
            Verdict(
                -change <= max_drop + _ROUNDING,
                f"{metric} of {candidate} minus {baseline} on {source} is {change:+.4g} over {len(paired[source])} "
                f"prompts, and eval.max_drop is {max_drop:g}.",
            )
            for source, change in changes.items()
        ]
        for source in compute_prompt_values(results[baseline], metric).keys() - changes.keys():
            raise UserError(
                f"eval.max_drop has nothing to check on {source}: no prompt there has {metric} from both {candidate} "
                f"and {baseline}, with no failure of the latter."
            )
    for key, found in verdicts.items():
        if not found:
            raise UserError(f"{key} has nothing to check: no prompt has {metric} from the models that it compares.")
    gaps = _find_gaps(results, metric, candidate, baseline)
    return [*(verdict for found in verdicts.values() for verdict in found), *gaps]


def _find_gaps(
    results: Mapping[str, Sequence[PromptResult]], metric: str, candidate: str, baseline: str | None
) -> Iterator[Verdict]:
    """Miss each source on which the candidate lacks a reward's key more often than the baseline, or with none at all.

    A key that is reported only for good responses, as for those that parse, would otherwise pass a worse model.
    """
    if "@" in metric:
        return
    expected = _measure_coverage(results[baseline], metric) if baseline else {}
    for source, share in _measure_coverage(results[candidate], metric).items():
        if share < expected.get(source, float(share > 0)):
            yield Verdict(
                False,
                f"only {share:.1%} of the samples of {candidate} on {source} have {metric}, so its mean may hide the "
                "worst. Have the reward give it for every sample.",
            )


def _measure_coverage(results: Sequence[PromptResult], key: str) -> dict[str, float]:
    """Return, by data source, the share of the scored samples that have a number for a key."""
    has_key = defaultdict[str, list[bool]](list)
    for result in results:
        for sample in result.samples:
            if sample["scored"]:
                has_key[result.row.data_source].append(key in collect_numbers([sample]))
    return {source: fmean(flags) for source, flags in has_key.items()}
