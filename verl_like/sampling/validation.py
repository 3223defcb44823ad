"""Validation: rollouts of the held-out prompts, and their scores under verl's metric names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.rows import Row
from verl_like.rewards.score import Score
from verl_like.rollout.requests import SamplingParams
from verl_like.sampling.episode_runner import EpisodeRunner
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.source import Measure, ValGenerations, apply_measure, evenly_spaced
from verl_like.sampling.state import Draw, WorstScores
from verl_like.tracking.data_metrics import average_records, collect_numbers

_VALIDATION_STREAM = -1  # Its seeds are apart from training's, and the same at every step and for every model.


def build_validation_params(config: Config, inputs: Inputs) -> SamplingParams:
    """How validation samples, by `rollout.val_kwargs`."""
    settings, constraint = config.rollout.val_kwargs, inputs.val_constraint
    greedy = SamplingParams(
        max_tokens=config.data.max_response_length,
        temperature=0,
        stop_ids=inputs.stop_ids,
        stop=() if constraint else tuple(config.rollout.stop),  # A stop string would cut a response before it fits.
        constraint=constraint,
        seed=config.trainer.seed,
    )
    if not settings.do_sample:
        return greedy
    return replace(
        greedy, temperature=settings.temperature or 0, top_p=settings.top_p, top_k=settings.top_k, min_p=settings.min_p
    )


def sample_validation(
    config: Config,
    episode_runner: EpisodeRunner,
    prompts: Sequence[Prompt],
    *,
    first_index: int = 0,
    limit_failures: bool = True,
) -> tuple[Batch, dict[str, float]]:
    """Sample and score prompts under `rollout.val_kwargs`. Returns a row for each episode, and its timings and counts.

    `first_index` is the first prompt's place in the whole validation set, on which its seeds depend.
    """
    settings = config.rollout.val_kwargs
    params = build_validation_params(config, episode_runner.inputs)
    draws = [
        Draw(prompt=prompt, number=index, seed_key=(_VALIDATION_STREAM, index), is_validation=True)
        for index, prompt in enumerate(prompts, first_index)
    ]
    batch, sampling_metrics = episode_runner.finish(episode_runner.start(draws, [params] * settings.n), limit_failures)
    batch = batch.select(batch["branch"] == 0)
    rows = [prompt.row for prompt in prompts for _ in range(settings.n)]
    score_failures(batch, episode_runner.score_empty_response, rows, settings.n)
    return batch, sampling_metrics


def score_failures(
    batch: Batch, score_empty_response: Callable[[Row, int], Score], rows: Sequence[Row], group_size: int
) -> None:
    """Give each sample whose scoring failed what an empty response gets, where that is below 0.

    Otherwise, on a scale of -1 to 1 and with no wrong answer to show it, a failure would beat a wrong answer.
    """
    for indices in batch.rows_by("data_source"):
        if not (failed := [index for index in indices if batch["failure"][index]]):
            continue
        example = next((index for index in indices if batch["scored"][index]), failed[0])
        empty = score_empty_response(rows[example], group_size)
        negative = {name: value for name, value in empty.info.items() if isinstance(value, int | float) and value < 0}
        batch["score"][failed] = min(empty.value, 0.0)
        batch["acc"][failed] = negative.get("acc", 0.0) if "acc" in empty.info else min(empty.value, 0.0)
        for index in failed:
            batch["reward_info"][index] = negative


def validate(
    config: Config,
    episode_runner: EpisodeRunner,
    prompts: Sequence[Prompt],
    *,
    measure: Measure | None,
    worst: WorstScores,
) -> tuple[dict[str, float], ValGenerations]:
    """The validation metrics, and `log_val_generations` samples that are evenly spaced, whatever their scores."""
    settings = config.rollout.val_kwargs
    batch, sampling_metrics = sample_validation(config, episode_runner, prompts)
    metrics = {"val-aux/reward_failures": sampling_metrics["reward/failures"]}
    if "reward/unscored" in sampling_metrics:
        metrics["val-aux/reward_unscored"] = sampling_metrics["reward/unscored"]
    metrics["val-aux/num_turns/mean"] = batch["num_turns"].double().mean().item()
    metrics |= {f"val-aux/{name}": mean for name, mean in average_records(batch["episode_info"]).items()}
    scores, scored = batch["score"].tolist(), batch["scored"].tolist()
    for rows in batch.rows_by("data_source"):
        records = _score_records(batch, rows, worst)
        for name, mean in average_records(records).items():
            section = "val-core" if name == "acc" else "val-aux"
            metrics[f"{section}/{batch['data_source'][rows[0]]}/{name}/mean@{settings.n}"] = mean

    generations = [
        {"question": prompts[index].row.question, "output": batch["output"][index * settings.n]}
        | ({"score": scores[index * settings.n]} if scored[index * settings.n] else {})
        for index in evenly_spaced(config.trainer.log_val_generations, len(prompts))
    ]
    batch["temperature"] = batch["temperature"].new_full([len(batch)], config.rollout.temperature)  # Never greedy's 0.
    return metrics | apply_measure(measure, batch), generations


def _score_records(batch: Batch, rows: list[int], worst: WorstScores) -> list[dict[str, Any]]:
    """One data source's scores by sample. A failure is the worst in every key, and an unscored sample is left out."""
    records = {
        row: batch["reward_info"][row] | {"reward": batch["score"][row].item(), "acc": batch["acc"][row].item()}
        for row in rows
        if batch["scored"][row] or batch["failure"][row]
    }
    source = batch["data_source"][rows[0]]
    failed = {name: worst.update(source, name, values) for name, values in collect_numbers(records.values()).items()}
    return [failed if batch["failure"][row] else record for row, record in records.items()]
