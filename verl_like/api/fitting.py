"""`fit`: a training job from a model, data and reward functions."""

import json
import logging
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_like.api.calling_process import leave_event_loop
from verl_like.api.datasets import TRAINING_DATA, VALIDATION_DATA, DataArgument
from verl_like.api.result import TrainResult
from verl_like.api.run_location import DIRECTORY_KEY, RunLocation
from verl_like.api.settings import (
    BATCH_SIZE_KEY,
    ROWS_PER_WORKER,
    Settings,
    check_given_once,
    choose_answer_column,
    choose_batch_size_and_length,
    choose_launcher,
    read_config_argument,
    to_setting,
)
from verl_like.api.training import train
from verl_like.checkpoint.state import list_checkpoints
from verl_like.config import Config
from verl_like.config.defaults import DEFAULTS
from verl_like.config.load import ConfigLoader
from verl_like.config.sections.data import is_supervised
from verl_like.dataflows import Dataflow
from verl_like.errors import ConfigError, Interrupted, UserError, WorkerError
from verl_like.output import describe_disk_error
from verl_like.rewards.function import Reward
from verl_like.tracking.console import log_to_console

logger = logging.getLogger(__name__)

_DEFAULT_ALGORITHM = "grpo"
_ARGUMENT_OF_KEY = {
    "model.path": "model",
    TRAINING_DATA.key: TRAINING_DATA.name,
    VALIDATION_DATA.key: VALIDATION_DATA.name,
    "reward.custom_reward_function": "reward",
}


def fit(
    model: str | os.PathLike[str],
    data: Any,
    reward: Reward | None = None,
    *,
    algorithm: str | None = _DEFAULT_ALGORITHM,
    val_data: Any = None,
    config: Mapping[str, Any] | None = None,
    dataflow: Dataflow | None = None,
) -> TrainResult:
    """Train a model, and return the run's `run_dir`, `model_path` and `metrics`.

    Args:
        model: A name on the Hugging Face Hub, a model's directory, a run, a checkpoint or an adapter.
        data: A path or `hf:` name, a list of them, a list of dicts, a DataFrame or a `datasets.Dataset`. None is for
            a dataflow that makes its own prompts.
        reward: A reward function of TRL's or verl's kind, or a list of them to sum. None uses the built-in scorers.
        algorithm: A preset, such as grpo, dapo, sft or dpo.
        val_data: Held-out data, in the forms of `data`.
        config: Config keys, dotted or nested: `{"actor.optim.lr": 1e-5}`.
        dataflow: A function of a `Job`, in place of the algorithm's training loop.

    Each call starts a new run in a new directory, unless `config` has the `trainer.default_local_dir` of one to resume.
    A mistake raises a `UserError`. An interrupt saves the last complete step, and raises KeyboardInterrupt.
    """
    call = _FitCall(model, reward, algorithm=algorithm, config=config, dataflow=dataflow)
    try:
        return call.run({TRAINING_DATA: data, VALIDATION_DATA: val_data})
    except UserError as error:
        error.args = (call.reword(str(error)),)
        raise
    except KeyboardInterrupt as error:
        is_sigint = not isinstance(error, Interrupted) or error.signal == signal.SIGINT
        interrupt = KeyboardInterrupt() if is_sigint else error
        interrupt.args = (call.describe_resume(),)
        raise interrupt from None
    except SystemExit as error:  # Such as a dataflow's, or a library's.
        raise UserError(f"Code that fit ran called sys.exit({error.code!r}). Raise an exception instead.") from error


class _FitCall:
    """One call of `fit`: builds its config, and words its errors."""

    def __init__(self, model: Any, reward: Any, *, algorithm: Any, config: Any, dataflow: Any) -> None:
        self._model = _check_model(model)
        self._reward, self._algorithm, self._dataflow = reward, algorithm, dataflow
        if dataflow is not None and not callable(dataflow):
            raise ConfigError(
                f"dataflow must be a function of a Job, not {dataflow!r:.60}. A preset's name goes in algorithm, and a "
                "file's in config, as algorithm.dataflow."
            )
        if not isinstance(algorithm, str | None):
            raise ConfigError(
                f'algorithm must be a name, such as "grpo", not {algorithm!r:.60}. A function is a dataflow.'
            )
        self._loader = ConfigLoader(settings=read_config_argument(config), has_custom_dataflow=dataflow is not None)
        self._implied: Settings = {}  # Defaults that follow from the arguments.
        self._location: RunLocation | None = None
        self._saved_data: dict[Path, DataArgument] = {}

    def run(self, datasets: Mapping[DataArgument, Any]) -> TrainResult:
        """Train on the data that each argument holds."""
        try:
            with leave_event_loop():  # Reading the data may take long enough to be interrupted.
                return train(self._prepare(datasets), self._dataflow, reward=self._reward)
        except BaseException as error:
            if self._location and not isinstance(error, WorkerError):  # Its cause may be in the workers' logs.
                self._location.remove_unused()
            raise

    def _prepare(self, datasets: Mapping[DataArgument, Any]) -> Config:
        """Choose the run directory, save rows from memory there, choose the defaults, and load the config."""
        datasets = {argument: value for argument, value in datasets.items() if value is not None}
        sources = {argument: argument.list_sources(value) for argument, value in datasets.items()}
        draft = self._load_draft(sources)
        self._location = RunLocation(draft)
        files = {
            argument.key: sources[argument] or [self._save(argument, value, draft)]
            for argument, value in datasets.items()
        }
        train_files = files.get(TRAINING_DATA.key, draft.data.train_files)
        chosen = choose_batch_size_and_length(draft, train_files) | choose_launcher(draft)
        if self._reward is None:
            chosen |= choose_answer_column(draft, train_files)
        defaults = self._build_defaults(files) | self._implied | self._location.settings | chosen
        with log_to_console(as_json=draft.trainer.log_format == "json"):
            config = replace(self._loader, defaults=defaults).load()
            logger.info("The run directory is %s", self._location.path)
            if chosen:
                logger.info("Chosen by fit: %s", ", ".join(f"{name}={value}" for name, value in chosen.items()))
        return config

    def _build_defaults(self, files: Mapping[str, list[str]]) -> Settings:
        arguments = {"model.path": self._model, "algorithm.name": self._algorithm, **files}
        return {name: to_setting(value, name) for name, value in arguments.items() if value is not None}

    def _load_draft(self, sources: Mapping[DataArgument, list[str] | None]) -> Config:
        """Load and check the config before anything is written, with stand-ins for what is yet to be decided."""
        files = {argument.key: names or [argument.name] for argument, names in sources.items()}
        defaults = self._build_defaults(files) | {BATCH_SIZE_KEY: ROWS_PER_WORKER}
        draft = replace(self._loader, defaults=defaults, trains=False).load()
        check_given_once(draft, "model.path", "model", self._model)
        for argument in sources:
            check_given_once(draft, argument.key, argument.name, sources[argument])
        if self._algorithm not in (None, _DEFAULT_ALGORITHM):
            check_given_once(draft, "algorithm.name", "algorithm", self._algorithm.lower())
        if self._reward is not None:
            check_given_once(draft, "reward.custom_reward_function.path", "reward", None)
            scores_samples = self._loader.has_custom_dataflow or draft.eval.after_training
            if is_supervised(draft.data) and not scores_samples:
                if not draft.data.val_files:
                    raise ConfigError(
                        f"algorithm={draft.algorithm.name} trains on the data's responses, and would never call "
                        "reward. Give val_data, and reward judges sampled answers. Or remove reward, or choose an RL "
                        "algorithm, such as grpo."
                    )
                self._implied = {"trainer.val_samples.score": True}
        return draft

    def _save(self, argument: DataArgument, rows: Any, draft: Config) -> str:
        assert self._location
        directory = self._location.data_directory
        try:
            file = argument.save(rows, directory, draft.data)
        except OSError as error:
            raise UserError(
                f"{argument.name} could not be copied to {directory}: {describe_disk_error(directory, error)}."
            ) from error
        self._location.note_data(file)
        self._saved_data[file] = argument
        return str(file)

    def reword(self, message: str) -> str:
        """Put an error's message, which is written for the command line, in terms of `fit`'s arguments."""
        for file, argument in self._saved_data.items():
            # Only the copy has lines.
            message = re.sub(rf"({re.escape(str(file))}, row \d+ \(counting from 0\)), line \d+", r"\1", message)
            message = message.replace(str(file), argument.name)
        message = message.replace(" --help lists them.", " `python -m main_ppo --help` lists them.")
        notes = [f"{key} is the argument {name}" for key, name in _ARGUMENT_OF_KEY.items() if key in message]
        keys = [key for key in re.findall(r"\b[a-z_]+(?:\.\w+)+", message) if key in DEFAULTS]
        if key := next((key for key in keys if not key.startswith(tuple(_ARGUMENT_OF_KEY))), None):
            notes.append(f'a key is set as in config={{"{key}": ...}}')
        return f"{message}\nIn fit, {', and '.join(notes)}." if notes else message

    def describe_resume(self) -> str:
        """Say what an interrupted call has saved, and how to go on from there."""
        step = max(list_checkpoints(self._location.path), default=None) if self._location else None
        if not self._location or step is None:
            return "No step had been saved, so there is nothing to resume."
        setting = json.dumps({DIRECTORY_KEY: str(self._location.path)}, ensure_ascii=False)[1:-1]
        return f"Step {step} is saved. To resume, call fit with the same arguments, and with {setting} in config."


def _check_model(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(
            f"model must be a name on the Hub or a directory, not {type(model).__name__}. Write a loaded model and its "
            "tokenizer to one with save_pretrained."
        )
    path = os.path.expanduser(model)
    if isinstance(model, os.PathLike) and not os.path.isdir(path):
        raise ConfigError(f"model={path} is not a directory. Check the path. A name on the Hub is given as a str.")
    return path
