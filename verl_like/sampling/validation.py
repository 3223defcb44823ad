"""Scores on the held-out prompts, under verl's names."""

from collections.abc import Sequence
from typing import Any

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.sampling.prompt_order import Draw
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.source import Answers, Measure, evenly_spaced, measured
from verl_like.tracking.summaries import means, worst_score

_EPOCH = -1  # Seeds of their own, and the same at every step.


class WorstScores:
    """By data source and column, what a failure counts as. Earlier validations count, for a source that fails whole."""

    def __init__(self) -> None:
        self._lowest: dict[str, dict[str, float]] = {}

    def of(self, source: str, name: str, scores: list[float]) -> float:
        known = self._lowest.setdefault(source, {})
        known[name] = worst_score([known.get(name, 0.0), *scores])
        return known[name]

    def state_dict(self) -> dict[str, dict[str, float]]:
        return self._lowest

    def load_state_dict(self, state: dict[str, dict[str, float]]) -> None:
        self._lowest = state


def held_out_samples(
    config: Config, sampler: Sampler, prompts: Sequence[Prompt], first: int = 0
) -> tuple[Batch, dict[str, float]]:
    """A row for each episode, and the costs. `first` numbers the first prompt, for its seeds."""
    settings = config.rollout.val_kwargs
    params = sampler.params(settings.temperature or 0, settings.top_p, settings.top_k)
    draws = [Draw(prompt, index, _EPOCH, index) for index, prompt in enumerate(prompts, first)]
    batch, costs = sampler.groups(draws, [params if settings.do_sample else sampler.params(0)] * settings.n)
    return batch.select(batch["branch"] == 0), costs


def validate(
    config: Config, sampler: Sampler, prompts: Sequence[Prompt], measure: Measure | None, worst: WorstScores
) -> tuple[dict[str, float], Answers]:
    """The metrics, and `log_val_generations` answers, evenly spaced whatever their scores."""
    settings, (batch, costs) = config.rollout.val_kwargs, held_out_samples(config, sampler, prompts)
    metrics = {"val-aux/reward_failures": costs["reward/failures"]}
    metrics["val-aux/num_turns/mean"] = batch["num_turns"].double().mean().item()
    scores, scored = batch["score"].tolist(), batch["scored"].tolist()
    for rows in batch.rows_by("data_source"):
        records = _records(batch, rows, worst)
        for name, mean in means(records).items():
            section = "val-core" if name == "acc" else "val-aux"
            metrics[f"{section}/{batch['data_source'][rows[0]]}/{name}/mean@{settings.n}"] = mean

    answers = [
        {"question": prompts[at].row.question, "output": batch["output"][at * settings.n]}
        | ({"score": scores[at * settings.n]} if scored[at * settings.n] else {})
        for at in evenly_spaced(config.trainer.log_val_generations, len(prompts))
    ]
    batch["temperature"] = batch["temperature"].new_full([len(batch)], config.rollout.temperature)  # Never greedy's 0.
    return metrics | measured(measure, batch), answers


def _records(batch: Batch, rows: list[int], worst: WorstScores) -> list[dict[str, Any]]:
    """Of one data source. A sample whose scoring failed counts as its worst, and one that nothing scores not at all."""
    scored = [row for row in rows if batch["scored"][row]]
    columns = {"reward": batch["score"], "acc": batch["acc"]}
    records = [batch["reward_info"][row] | {name: each[row].item() for name, each in columns.items()} for row in scored]
    source = batch["data_source"][rows[0]]
    failed = {name: worst.of(source, name, each[scored].tolist()) for name, each in columns.items()}
    return records + [failed for row in rows if batch["failure"][row]]
