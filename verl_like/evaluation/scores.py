"""`verl-like eval`: scores any number of models on the same prompts, or each checkpoint of a run as it is saved."""

import gc
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import get_latest_setup
from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.checkpoint.state import CorruptCheckpoint, list_checkpoints, read_state
from verl_like.config import Config
from verl_like.config.files.run_config import find_run_directory
from verl_like.data.overlap import count_trained_prompts
from verl_like.data.sources.names import HUB_PREFIX
from verl_like.errors import ConfigError, ThresholdMissed, UserError, did_you_mean
from verl_like.evaluation.decision import apply_thresholds, check_metric, find_candidate, get_metric
from verl_like.evaluation.eval_model import EvalModel
from verl_like.evaluation.hosted_responses import check_hosted_model, sample_hosted_responses
from verl_like.evaluation.model_list import list_models
from verl_like.evaluation.prompt_metrics import find_metric
from verl_like.evaluation.prompts import EvalPrompts
from verl_like.evaluation.records import (
    EvalRecord,
    append_record,
    explain_write_errors,
    identify_evaluation,
    write_new_file,
    write_new_lines,
    write_samples,
)
from verl_like.evaluation.regressions import Regressions
from verl_like.evaluation.responses import PromptResult, build_eval_config, check_failures, sample_responses
from verl_like.evaluation.reward_description import add_built_in_scorers, describe_reward
from verl_like.evaluation.slices import check_slices, split_results
from verl_like.evaluation.summary import Slice, compare, summarize
from verl_like.evaluation.table import format_table
from verl_like.evaluation.watch import watch_checkpoints
from verl_like.rewards.function import Reward
from verl_like.rewards.function_set import move_reward_model_to_config
from verl_like.roles.specs import model_source
from verl_like.sampling.inputs import read_inputs

logger = logging.getLogger(__name__)


def evaluate(config: Config, reward: Reward | None = None) -> list[EvalRecord]:
    """Score the models that `eval.*` names, and log their table. Each record is appended to `results.jsonl`.

    `reward` takes the place of the config's reward functions. Returns the records, the baseline's first. If a threshold
    is missed, it raises ThresholdMissed once everything is written.
    """
    config, reward = move_reward_model_to_config(config, reward)
    settings = config.eval
    named = settings.checkpoint or config.model.path
    path = Path(named).expanduser().absolute() if named else None
    run = find_run_directory(path) if path else None
    output = Path(settings.output or (run / "eval" if run else "eval")).expanduser().absolute()
    if output.exists() and not output.is_dir():
        raise ConfigError(f"eval.output={output} is a file. Name a directory for the results.")
    if settings.watch and (run is None or run != path):
        raise ConfigError("eval.watch needs a run directory as eval.checkpoint. Start it once the run has begun.")
    if run and reward is None:
        _check_has_runs_reward(config, run)
    evaluation = Evaluation(config, reward, output)
    evaluation.check()
    if run and settings.watch:
        for checkpoint in watch_checkpoints(config, reward, run, output):
            try:
                evaluation.run(checkpoint)
            except UserError:
                if Path(checkpoint.parts[-1]).exists():
                    raise
                logger.warning("%s was removed before it could be scored.", checkpoint.name)
    else:
        evaluation.run()
    return evaluation.records


def _check_has_runs_reward(config: Config, run: Path) -> None:
    """Warn if the run was scored by a program's own functions, and the config names nothing in their place."""
    if config.reward.custom_reward_function.path or not (checkpoints := list_checkpoints(run)):
        return
    with suppress(CorruptCheckpoint, UserError, OSError):
        if get_latest_setup(read_state(checkpoints[max(checkpoints)])["history"])["inputs"].get("reward_function"):
            logger.warning(
                "%s was trained with a reward function that its config does not name, so other scores are given here. "
                "Put the function in a file, and set reward.custom_reward_function.path and .name.",
                run,
            )


@dataclass(frozen=True)
class _ScoredModel:
    record: EvalRecord
    results: list[PromptResult]


class Evaluation:
    """Scores the models of a table one at a time, and reports them together.

    With `unfinished_run` it can only `check`: a model that this run has yet to write is taken on trust.
    """

    def __init__(self, config: Config, reward: Reward | None, output: Path, unfinished_run: Path | None = None) -> None:
        self.records: list[EvalRecord] = []  # Those that it has appended to `results.jsonl`.
        self._config, self._reward, self._output = config, reward, output
        self._table = list_models(config, unfinished_run)
        self._candidate = find_candidate(config, self._table)
        self._metric = get_metric(config)
        self._prompts = EvalPrompts(build_eval_config(config, None, output), reward)
        self._scored: dict[str, _ScoredModel] = {}  # The table's rows, by label.
        self._overlaps: dict[tuple[Any, ...], int | None] = {}  # By the locations of the evaluated rows.

    def check(self) -> None:
        """Refuse, before any weights load, a slice, a metric or a model that cannot be used."""
        if column := self._config.eval.slice_by:
            check_slices(self._prompts.rows, column)
        check_metric(self._config, self._prompts)
        # Endpoints last, since a request may cost money.
        for model in sorted(self._table.models, key=lambda model: model.endpoint is not None):
            eval_config = build_eval_config(self._config, model, self._output)
            if model.endpoint:
                check_hosted_model(eval_config, model, self._prompts)
            elif not model.is_pending:
                self._check_local_model(eval_config, model)

    def _check_local_model(self, eval_config: Config, model: EvalModel) -> None:
        resolved = ModelResolver.for_evaluation(eval_config, self._output, model.key).config
        source = replace(model_source(resolved), key=model.key)
        source.config()
        source.tokenizer()
        if model is not self._table.baseline_first[0]:  # The first is about to read its own.
            read_inputs(resolved, reward=self._reward)

    def run(self, checkpoint: EvalModel | None = None) -> None:
        """Score the rows that have no result yet, and a watched `checkpoint` as the last, and report the table."""
        try:
            for model in self._table.baseline_first:
                if model.name not in self._scored:
                    self._scored[model.name] = self._score(model)
            watched = [self._score(checkpoint)] if checkpoint else []
        except Exception:
            if self._scored and not checkpoint:
                logger.warning("A model failed. These were scored before it:\n%s", self._format_table([]))
            raise
        self._report(watched)

    def _score(self, model: EvalModel) -> _ScoredModel:
        """Sample from one model, compare it with the baseline, and write its files and its record."""
        config, output = self._config, self._output
        eval_config = build_eval_config(config, model, output)
        logger.info("Evaluating %s on %s", model.name, ", ".join(eval_config.data.val_files) or "the tasks")
        identity, reward = identify_evaluation(config, self._reward, model), describe_reward(self._prompts)
        if model.endpoint:
            with explain_write_errors(output):
                output.mkdir(parents=True, exist_ok=True)
            results = list(sample_hosted_responses(eval_config, model, self._prompts))
        else:
            results = list(sample_responses(eval_config, self._reward, fail_fast=True, model_key=model.key))
        gc.collect()  # A worker in this process may be part of a cycle, which would keep its weights in memory.
        samples_file = write_samples(results, model.name, output)
        check_failures(results, eval_config, samples_file)

        summary = summarize(results, config.eval.confidence)
        record = {
            **identity,
            "version": metadata.version("verl-like"),
            "reward": add_built_in_scorers(reward, summary),
            "samples": samples_file.name,
            "sources": summary,
        }
        if (overlap := self._count_overlap(results)) is not None:
            record["trained_on"] = {"prompts": overlap, "of": len(results)}
        baseline = None
        if self._table.baseline and model is not self._table.baseline:
            baseline = self._scored[self._table.baseline.name].results
            record["against"] = self._table.baseline.parts[-1]
            record["difference"] = compare(results, baseline, config.eval.confidence)
            record["worse"] = self._write_regressions(model.name, results, baseline)
        if column := config.eval.slice_by:
            record["slices"] = self._summarize_slices(column, results, baseline)
        append_record(record, output)
        self.records.append(record)
        return _ScoredModel(record, results)

    def _count_overlap(self, results: Sequence[PromptResult]) -> int | None:
        """Count the prompts that `data.train_files` also has, or return None if that is not known."""
        rows, data = [result.row for result in results], self._config.data
        if not data.train_files or any(name.startswith(HUB_PREFIX) for name in data.train_files):
            return None  # A count is not worth a download of the training data.
        if (key := tuple(row.location for row in rows)) not in self._overlaps:
            self._overlaps[key] = None
            try:
                self._overlaps[key] = count_trained_prompts(rows, data)
            except (UserError, OSError) as error:
                logger.info("It is not known whether these prompts were trained on. %s", error)
        return self._overlaps[key]

    def _write_regressions(
        self, label: str, results: Sequence[PromptResult], baseline: Sequence[PromptResult]
    ) -> dict[str, Any]:
        found = Regressions.find(results, baseline, self._metric)
        entry = {
            "metric": self._metric,
            "prompts": len(found.worse),
            "better": found.num_better,
            "of": found.num_prompts,
        }
        if not found.worse:
            return entry
        file = write_new_lines(self._output, f"{label}_worse", found.to_lines())
        title = f"{label} is worse than the baseline on {len(found.worse)} of {found.num_prompts} prompts. The worst:"
        logger.info("%s", "\n".join([title, *found.describe_worst()]))
        return entry | {"file": file.name}

    def _summarize_slices(
        self, column: str, results: Sequence[PromptResult], baseline: Sequence[PromptResult] | None
    ) -> dict[str, Any]:
        confidence, values = self._config.eval.confidence, {}
        for value, prompts in split_results(results, column).items():
            values[value] = {"sources": summarize(results, confidence, only=Slice(prompts, self._metric))}
            if baseline:
                values[value]["difference"] = compare(results, baseline, confidence, only=Slice(prompts, self._metric))
        return {"column": column, "metric": self._metric, "values": values}

    def _list_records(self, watched: Sequence[_ScoredModel]) -> list[EvalRecord]:
        rows = [self._scored[model.name] for model in self._table.models if model.name in self._scored]
        return [row.record for row in (*rows, *watched)]

    def _format_table(self, watched: Sequence[_ScoredModel]) -> str:
        baseline, settings = self._table.baseline, self._config.eval
        label = baseline.name if baseline else None
        return format_table(self._list_records(watched), label, settings.confidence, settings.n)

    def _report(self, watched: Sequence[_ScoredModel]) -> None:
        """Write and log the table, and raise if it lacks `eval.metric` or a threshold is missed."""
        verdicts = []
        try:
            self._check_has_metric(self._list_records(watched))
            if self._candidate:
                results = {label: row.results for label, row in self._scored.items()}
                baseline = self._table.baseline.name if self._table.baseline else None
                verdicts = apply_thresholds(self._config, results, self._candidate, baseline)
        finally:
            text = "\n".join([self._format_table(watched), *map(str, verdicts)])
            file = write_new_file(self._output, "table", ".txt", f"{text}\n")
            logger.info("Wrote %s\n\n%s", file, text)
        if missed := [verdict.description for verdict in verdicts if not verdict.has_passed]:
            raise ThresholdMissed(f"A threshold is missed: {' '.join(missed)}")

    def _check_has_metric(self, records: Sequence[EvalRecord]) -> None:
        entries = [entry for record in records for entry in record["sources"].values()]
        names = dict.fromkeys(name for entry in entries for name in (*entry["metrics"], *entry["keys"]))
        if self._config.eval.metric and not self._config.eval.watch and not find_metric(names, self._metric):
            raise UserError(
                f"eval.metric={self._metric}: no sample has a number for it.{did_you_mean(self._metric, names)} "
                f"There are {', '.join(names) or 'no scores'}."
            )
