"""`verl-like eval`: scores one model, compares two, or scores each checkpoint of a run as it is saved."""

import copy
import json
import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import digest_reward_files, get_latest_setup, select_scoring_settings
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.state import CorruptCheckpoint, list_checkpoints, read_state
from verl_like.config import Config
from verl_like.config.algorithms import trains_reward_model
from verl_like.config.files.run_config import FINAL_MODEL_DIR, METRICS_FILE, find_run_directory
from verl_like.config.sections.data import is_reasoning_gym
from verl_like.config.settings import as_dict
from verl_like.data.sources import open_source
from verl_like.errors import ConfigError, UserError
from verl_like.evaluation.eval_model import EvalModel
from verl_like.evaluation.responses import PromptResult, build_eval_config, check_failures, sample_responses
from verl_like.evaluation.summary import Summary, compare, summarize
from verl_like.output import append_line, describe_disk_error, is_locked, never_replace, write_text
from verl_like.rewards.callables import compute_digest
from verl_like.rewards.function import Reward
from verl_like.rewards.function_set import list_rewards, move_reward_model_to_config
from verl_like.roles.specs import model_source
from verl_like.sampling.inputs import read_inputs
from verl_like.tracking.console import sanitize_line
from verl_like.tracking.metrics import read_step_records, to_jsonable

logger = logging.getLogger(__name__)

EvalRecord = dict[str, Any]  # One line of `results.jsonl`: a model, the settings, and the metrics by data source.

_RESULTS_FILE = "results.jsonl"
_WATCH_POLL_SECONDS = 2.0
_COLUMN_KEYS = ("answer_key", "instruction", "data_source")  # Of `data`: they change a prompt or its score.


def evaluate(config: Config, reward: Reward | None = None) -> list[EvalRecord]:
    """Score the models that `eval.*` names. Each record is logged, appended to `results.jsonl`, and returned.

    `reward` takes the place of the config's reward functions.
    """
    config, reward = move_reward_model_to_config(config, reward)
    settings = config.eval
    path = Path(settings.checkpoint or model_source(config).path).expanduser().absolute()
    run = find_run_directory(path)
    output = Path(settings.output or (run / "eval" if run else "eval")).expanduser().absolute()
    if settings.watch and run != path:
        raise ConfigError("eval.watch needs a run directory as eval.checkpoint. Start it once the run has begun.")
    if run and reward is None:
        _check_has_runs_reward(config, run)
    baseline = EvalModel.from_path(settings.against, "eval.against") if settings.against else None
    models = (
        _watch_checkpoints(config, reward, run, output) if run and settings.watch else [EvalModel.from_config(config)]
    )

    baseline_results: list[PromptResult] | None = None
    records = []
    for model in models:
        try:
            record, results = _score_model(config, reward, model, output)
        except UserError:
            if not settings.watch or Path(model.path).exists():
                raise
            logger.warning("%s was removed before it could be scored.", model.name)
            continue
        if baseline:
            if baseline_results is None:
                baseline_record, baseline_results = _score_model(config, reward, baseline, output)
                _append_record(baseline_record, output)
                records.append(baseline_record)
            record["against"] = baseline.path
            record["difference"] = compare(results, baseline_results, settings.confidence)
            labels = (model.path, baseline.path) if model.name == baseline.name else (model.name, baseline.name)
            _log_summary(" minus ".join(labels), record["difference"], settings.confidence)
        _append_record(record, output)
        records.append(record)
    return records


def check_final_evaluation(config: Config, reward: Reward | None = None) -> None:
    """Raise now, and not after days of training, if `eval.after_training` could not run."""
    if trains_reward_model(config):
        raise ConfigError("eval.after_training samples responses, which a reward model cannot give. Remove it.")
    read_inputs(build_eval_config(config, None, Path(config.trainer.default_local_dir, "eval")), reward=reward)
    if config.eval.against:
        EvalModel.from_path(config.eval.against, "eval.against")


def evaluate_final_model(config: Config, reward: Reward | None = None) -> None:
    """Score the model that a finished run exported, for `eval.after_training`."""
    final = Path(config.trainer.default_local_dir, FINAL_MODEL_DIR)
    config = copy.deepcopy(config)
    config.eval.checkpoint, config.eval.watch = str(final), False
    if records := read_step_records(final.with_name(METRICS_FILE)):  # For `trainer_state`, if epochs set the length.
        config.trainer.total_training_steps = config.trainer.total_training_steps or records[-1]["step"] or None
    evaluate(config, reward)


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


def _score_model(
    config: Config, reward: Reward | None, model: EvalModel, output: Path
) -> tuple[EvalRecord, list[PromptResult]]:
    """Sample from one model, write the samples to `output`, and log their metrics."""
    eval_config = build_eval_config(config, model, output)
    identity = _identify_evaluation(config, reward, model)
    results = list(sample_responses(eval_config, reward, fail_fast=True))
    samples_file = _write_samples(results, model.name, output)
    check_failures(results, eval_config, samples_file)
    summary = summarize(results, config.eval.confidence)
    _log_summary(model.name, summary, config.eval.confidence)
    return {**identity, "samples": samples_file.name, "sources": summary}, results


def _identify_evaluation(config: Config, reward: Reward | None, model: EvalModel) -> EvalRecord:
    """Return the fields of a record that say what was scored and how, by which `eval.watch` knows a finished one.

    They cover the files' contents too, since a run that starts over writes other weights under the same names.
    """
    eval_config = build_eval_config(config, None, Path())
    data, values = eval_config.data, as_dict(config)
    identity: EvalRecord = {
        "name": model.name,
        "model": model.path,
        "weights": digest_contents(model.path, "*.safetensors") if Path(model.path).is_dir() else [],
    }
    if model.adapter:
        identity["adapter"] = model.adapter
    identity["settings"] = {
        "files": values["eval.files"] or values["data.val_files"],
        **vars(eval_config.rollout.val_kwargs),
        "max_tokens": eval_config.data.max_response_length,
    }
    # Only where they are set, so that a record without them still stands for the same evaluation.
    identity["settings"] |= {name: values[f"data.{name}"] for name in _COLUMN_KEYS if values[f"data.{name}"]}
    if any(map(is_reasoning_gym, data.val_files)):
        identity["settings"]["reasoning_gym"] = vars(data.reasoning_gym)
    stored = [open_source(name, "validation") for name in data.val_files if not is_reasoning_gym(name)]
    identity["inputs"] = {
        "data": [digest_contents(file) for source in stored for file in source.files],
        **digest_reward_files(eval_config),
        "reward": zlib.crc32(json.dumps(to_jsonable(select_scoring_settings(eval_config))).encode()),
    }
    if reward is not None:
        identity["inputs"]["reward_function"] = compute_digest(tuple(list_rewards(reward)))
    return to_jsonable(identity)


def _write_samples(results: list[PromptResult], model_name: str, output: Path) -> Path:
    """Write one line for each prompt to a new file that is named after the model, and return its path."""
    names = chain([f"{model_name}.jsonl"], (f"{model_name}_{number}.jsonl" for number in count(1)))
    file = next(output / name for name in names if name != _RESULTS_FILE and not (output / name).exists())
    lines = (
        {
            "place": str(result.row.location),
            "data_source": result.row.data_source,
            "question": result.row.question,
            "gts": to_jsonable(result.row.ground_truth),
            "samples": result.samples,
        }
        for result in results
    )
    with _explain_write_errors(file):
        write_text(file, "".join(json.dumps(line) + "\n" for line in lines), never_replace)
    return file


def _append_record(record: EvalRecord, output: Path) -> None:
    with _explain_write_errors(output / _RESULTS_FILE):
        append_line(output / _RESULTS_FILE, record)


def _read_records(output: Path) -> list[EvalRecord]:
    """Read `results.jsonl`, skipping any line that is not a whole record."""
    file = output / _RESULTS_FILE
    values = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            values.append(json.loads(line))
    return [value for value in values if isinstance(value, dict)]


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {describe_disk_error(path, error)}.") from None


def _watch_checkpoints(config: Config, reward: Reward | None, run: Path, output: Path) -> Iterator[EvalModel]:
    """Yield each of a run's checkpoints that has no record yet, and wait for more until the run has ended."""
    records = _read_records(output)
    seen: set[Path] = set()
    while True:
        is_running = is_locked(run)  # Read before the listing, so that the run's last checkpoint is not missed.
        new_checkpoints = [path for path in list_checkpoints(run).values() if path not in seen]
        seen.update(new_checkpoints)
        for checkpoint in new_checkpoints:
            try:
                model = EvalModel.from_path(str(checkpoint), "eval.checkpoint")
                identity = _identify_evaluation(config, reward, model)
            except (UserError, OSError) as error:
                logger.warning("%s It is skipped.", error)
                continue
            if not any(identity.items() <= record.items() for record in records):
                yield model
        if not new_checkpoints:
            if not is_running:
                return
            time.sleep(_WATCH_POLL_SECONDS)


def _log_summary(title: str, summary: Summary, confidence: float) -> None:
    """Log a table of metrics and their confidence intervals for each data source."""
    for source, entry in summary.items():
        lines = [f"{title} on {sanitize_line(source)}: {entry['prompts']} prompts, {confidence:.0%} intervals"]
        for name, metric in entry["metrics"].items():
            low, high = metric["interval"]
            p_value = f"  p = {metric['p']:.3g}" if "p" in metric else ""
            lines.append(f"  {name:<12}{metric['value']:7.3f}  [{low:.3f}, {high:.3f}]{p_value}")
        if entry.get("failures") or entry.get("truncated"):
            lines.append(
                f"  {entry['truncated']:.0%} of the responses were truncated, and {entry['failures']} have no score"
            )
        if entry.get("unscored"):
            lines.append(f"  {entry['unscored']} responses are left out, since no reward applies to them")
        logger.info("%s", "\n".join(lines))
