"""The run directory (`trainer.default_local_dir`): its lock, its records, and the atomic commit of checkpoints."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from verl_like.checkpoint.history import History, RunSetup, get_latest_setup
from verl_like.checkpoint.recorder import RunRecorder
from verl_like.checkpoint.retention import RetentionPolicy
from verl_like.checkpoint.run_files import LEDGER_FILE, FileLedger, WriteQueue
from verl_like.checkpoint.state import CorruptCheckpoint, list_checkpoints, verify_checkpoint, write_state
from verl_like.config import Config
from verl_like.config.files import saved
from verl_like.config.files.run_config import (
    BEST_MODEL_DIR,
    FINAL_MODEL_DIR,
    METRICS_FILE,
    RUN_CONFIG_FILE,
    TRUST_MARKER,
    write_trust_marker,
)
from verl_like.config.files.run_record import RECORD_FILE
from verl_like.config.keys import iter_keys
from verl_like.config.role_overrides import role_overrides
from verl_like.errors import UserError
from verl_like.output import (
    always_replace,
    append_line,
    atomic_write,
    clean_stale_staging,
    describe_disk_error,
    lock_directory,
    move_to_backup,
    replace_if_starts_with,
    write_text,
)
from verl_like.tracking.metrics import read_step_records
from verl_like.tracking.store import TrackingStore
from verl_like.training.digests import FileDigests, fsync
from verl_like.training.file_workers import FileWorkers

logger = logging.getLogger(__name__)

RUBRICS_FILE = "rubrics.json"
BEST_RECORD_FILE = "best.json"
_HISTORY_FILE = "history.json"
_LATEST_STEP_FILE = "latest_checkpointed_iteration.txt"
_RECORD_FILES = (RUN_CONFIG_FILE, METRICS_FILE, _HISTORY_FILE, "report.html", RUBRICS_FILE, RECORD_FILE)
_INPUT_PATH_KEY = re.compile(r"(?!eval\.|trainer\.).*(path|_files|rubric|chat_template)")
_MAX_RECORDED_ENDS = 100
_FINAL_PREFIX = "final_"


def final_model_name(role: str) -> str:
    """The directory in which a trained role ends: `final_model` for the actor, and `final_ROLE` for any other."""
    if role == "actor":
        return FINAL_MODEL_DIR
    name = _FINAL_PREFIX + role
    return f"{name}-role" if name.lower() == FINAL_MODEL_DIR else name  # No role's name has a hyphen.


class RunDirectory:
    """The directory of one run. Constructing this locks it, and nothing in it changes until `begin`.

    A checkpoint is written as `global_step_N.partial`, and renamed to `global_step_N` only once all of it is on disk.
    Files that are in the run's way are moved to a `previous_N` backup directory, and never deleted.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._path = Path(config.trainer.default_local_dir).expanduser().absolute()
        try:
            lock = lock_directory(self._path)
        except OSError as error:
            raise UserError(f"trainer.default_local_dir={self._path} cannot be written: {error.strerror}.") from None
        if not lock:
            raise UserError(f"Another run is using {self._path}. Give this one its own trainer.default_local_dir.")
        self._lock = lock
        self._input_paths = _find_input_paths(config)
        self._retention = RetentionPolicy(config.trainer, self._input_paths.keys())
        self._final_names = {FINAL_MODEL_DIR}
        self._ledger = FileLedger(lambda: self.path)
        self._write_queue = WriteQueue()
        self._history_record: dict[str, Any] = {"state": "running", "ends": [], "periods": []}
        self._partial_inode = 0
        self._working_directory = Path.cwd()
        self.recorder: RunRecorder | None = None  # Set once the run's inputs are known.

    @property
    def path(self) -> Path:
        """The directory's current path. If it is renamed during the run, it is found again by the open lock file."""
        with suppress(OSError, ValueError):
            if os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self._path / Path(self._lock.name).name)):
                return self._path
        with suppress(OSError, ValueError):
            for file in psutil.Process().open_files():
                if file.fd == self._lock.fileno():
                    self._path = Path(file.path).parent
        return self._path

    @property
    def rollout_data_dir(self) -> Path | None:
        """Where each step's samples are dumped, if anywhere. It may lie outside the run directory."""
        configured = self._config.trainer.rollout_data_dir
        return Path(configured).expanduser().absolute() if configured else None

    def find_resume_checkpoint(self, is_restart: bool = False) -> tuple[Path | None, dict[str, Any]]:
        """Return the checkpoint to resume from and its state, or `(None, {})` to start from the beginning.

        After a restart of the workers, the checkpoints here are this run's own, so the last of them takes precedence
        over `trainer.resume_mode`.
        """
        trainer = self._config.trainer
        own_checkpoints = list(list_checkpoints(self.path).values())
        if trainer.resume_mode == "auto" or (is_restart and own_checkpoints):
            checkpoint, state = _find_last_intact(own_checkpoints)
        elif trainer.resume_mode == "resume_path":
            checkpoint, state = self._resolve_resume_path(str(trainer.resume_from_path), own_checkpoints)
        else:
            checkpoint, state = None, {}
        # `begin` checks this too, but only after the models have loaded. A run that only validates may never begin.
        if not trainer.val_only:
            step = state["progress"]["step"] if checkpoint else 0
            self._check_inputs_survive(self._find_outdated(checkpoint, step, is_restart))
        return checkpoint, state

    def _resolve_resume_path(self, resume_path: str, own_checkpoints: list[Path]) -> tuple[Path | None, dict[str, Any]]:
        """Return the named checkpoint or, if this run continued from it and has since pruned it, the run's last."""
        named = Path(resume_path).expanduser().absolute()
        if named.exists():
            return _find_last_intact([named])
        step = named.name.removeprefix("global_step_")
        if own_checkpoints and step.isdecimal() and int(step) < max(list_checkpoints(self.path)):
            checkpoint, state = _find_last_intact(own_checkpoints)
            was_named = get_latest_setup(state["history"])["settings"]["trainer.resume_from_path"] == resume_path
            if was_named or named.parent.resolve() == self.path.resolve():
                logger.warning("%s is gone, and the run has gone on since. Its last checkpoint is used.", named)
                return checkpoint, state
        raise UserError(f"trainer.resume_from_path={resume_path} does not exist. Name a global_step_N that does.")

    def add_input(self, location: str, key: str) -> None:
        """Protect a file or directory that the dataflow reads, as those that the config names are."""
        if os.path.exists(location):
            self._input_paths.setdefault(Path(location).resolve(), key)
        if not self._config.trainer.val_only:
            self._check_inputs_survive([])

    def add_final_model(self, role: str) -> None:
        """Claim the directory in which a role will end."""
        self._final_names.add(final_model_name(role))
        if not self._config.trainer.val_only:
            self._check_inputs_survive([])

    def list_final_models(self) -> list[Path]:
        """The final models that are here: of this run's roles, and of those that an earlier run exported."""
        written = {name for name in self._ledger.list_directories() if name.startswith(_FINAL_PREFIX)}
        paths = (self.path / name for name in sorted(self._final_names | written))
        return [path for path in paths if os.path.lexists(path)]

    def _check_inputs_survive(self, outdated: list[Path]) -> None:
        """Refuse a run that would move or replace one of its own inputs."""
        for replaced in (*self.list_final_models(), self.path / BEST_MODEL_DIR, *outdated):
            for path, key in self._input_paths.items():
                if path.is_relative_to(replaced.parent.resolve() / replaced.name):
                    raise UserError(
                        f"{key} names {path}, which this run would move away or replace. Use a new "
                        "trainer.default_local_dir or trainer.rollout_data_dir, or copy it elsewhere."
                    )

    def _is_own_checkpoint(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.parent.samefile(self.path)

    def _find_outdated(self, checkpoint: Path | None, step: int, is_restart: bool) -> list[Path]:
        """List the paths that this run may write, and that belong to another run, a user, or a step after `step`."""
        run = self.path
        continues = self._is_own_checkpoint(checkpoint)
        is_new_run = not (continues or is_restart)
        outdated = [path for saved_step, path in list_checkpoints(run).items() if not continues or saved_step > step]
        if is_new_run:
            outdated += [run / name for name in (*_RECORD_FILES, _LATEST_STEP_FILE, LEDGER_FILE, TRUST_MARKER)]
            outdated += TrackingStore(run).files()
        step_files = [path for file_step, path in self._list_step_files() if is_new_run or file_step > step]
        if not outdated:
            # The run goes on from its last checkpoint. What it wrote after that is about to be written again, and its
            # best model is still its best.
            return [path for path in step_files if not self._ledger.is_unmodified(path)]
        if is_new_run or self.read_best_record().get("step", 0) > step:
            outdated.append(run / BEST_MODEL_DIR)
        return [*outdated, *self.list_final_models(), *step_files]

    def _list_step_files(self) -> list[tuple[int, Path]]:
        """List the validation samples, profiles and sample dumps, each with its step."""
        files = _list_numbered(self.path / "validation_samples", r"(\d+)\.jsonl")
        files += _list_numbered(self.path / "profile", r"step_(\d+)\.json\.gz")
        if self.rollout_data_dir:
            files += _list_numbered(self.rollout_data_dir, r"(\d+)\.jsonl")
        return files

    def read_best_record(self) -> dict[str, Any]:
        """Read the step and score that `best_model` stores. The result is empty if there are none."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / BEST_MODEL_DIR / BEST_RECORD_FILE).read_text()))
        return {}

    def begin(self, checkpoint: Path | None, step: int, is_restart: bool = False) -> None:
        """Prepare the directory for a run that continues after `step`: back up what is outdated, and trim the rest."""
        run = self.path
        continues = self._is_own_checkpoint(checkpoint)
        if self.recorder:
            self.recorder.log_differences(checkpoint.parent if checkpoint else None)
        try:
            clean_stale_staging(run / BEST_MODEL_DIR)
            outdated = list(dict.fromkeys(self._find_outdated(checkpoint, step, is_restart)))
            self._check_inputs_survive(outdated)
            self._back_up(outdated)
            self._ledger = FileLedger(lambda: self.path)  # Its file may have gone to the backup.
            for _, partial in _list_numbered(run, r"global_step_(\d+)\.partial"):
                shutil.rmtree(partial, ignore_errors=True)
            self._replace_metrics(
                [line for line in read_step_records(run / METRICS_FILE) if continues and line["step"] <= step]
            )
            if continues:
                write_text(run / _LATEST_STEP_FILE, str(step), always_replace)
                self._retention.prune(run)  # A kill may have come between a save and its pruning.
            if not (run / RUN_CONFIG_FILE).exists():
                self._write_config()
        except OSError as error:
            path = Path(error.filename or run)
            raise UserError(
                f"The run cannot begin, since {path} cannot be written: {describe_disk_error(path, error)}."
            ) from None
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._history_record["ends"] = list(json.loads((run / _HISTORY_FILE).read_text())["ends"])

    def _back_up(self, outdated: list[Path]) -> None:
        """Move outdated paths to a backup directory, with copies of the records that describe them."""
        run = self.path
        inside = [path for path in outdated if path.is_relative_to(run)]
        move_to_backup(inside, run, copies=[run / name for name in _RECORD_FILES if run / name not in inside])
        if self.rollout_data_dir:
            self.rollout_data_dir.mkdir(parents=True, exist_ok=True)
            move_to_backup([path for path in outdated if not path.is_relative_to(run)], self.rollout_data_dir)

    def record_history(self, history: History) -> None:
        """Write to history.json that the run is under way, and which settings and inputs have trained its weights."""
        self._history_record |= {"state": "running", "periods": history}
        self._write_history()

    def record_config(self) -> None:
        """Write this command's config to config.yaml, and the rest of what it trains with to record.json."""
        self._write_queue.submit(self.path / RUN_CONFIG_FILE, self._write_config)

    def record_end(self, state: str, step: int, reason: str) -> None:
        """Write to history.json how this command ended. An end that repeats the one before is not added again."""
        end = {
            "state": state,
            "step": step,
            "checkpoint": max(list_checkpoints(self.path), default=None),
            "reason": reason,
        }
        ends = self._history_record["ends"]
        if ends[-1:] != [end]:
            ends = [*ends, end]
        self._history_record |= {"state": state, "ends": ends[-_MAX_RECORDED_ENDS:]}
        self._write_history()

    @cached_property
    def _config_yaml(self) -> bytes:
        return saved.as_yaml(self._config, self._working_directory).encode()

    def _write_config(self) -> None:
        if self.recorder:
            self.recorder.write(self.path, self._ledger)
        self._ledger.write(self.path / RUN_CONFIG_FILE, self._config_yaml)
        write_trust_marker(self.path)

    def _write_history(self) -> None:
        def write() -> None:
            text = json.dumps(self._history_record, indent=1) + "\n"
            write_text(self.path / _HISTORY_FILE, text, replace_if_starts_with('{\n "state": '))

        self._write_queue.submit(self.path / _HISTORY_FILE, write)

    def add_metrics(self, step: int, values: dict[str, Any], amends: bool = False) -> None:
        """Append a step's line to metrics.jsonl or, with `amends`, add the values to the line that it already has."""

        def append() -> None:
            append_line(self.path / METRICS_FILE, {"step": step, **dict(sorted(values.items()))})

        def amend() -> None:
            lines = {line["step"]: line for line in read_step_records(self.path / METRICS_FILE)}
            lines[step] = lines.get(step, {"step": step}) | values
            self._replace_metrics(lines.values())

        self._write_queue.submit(self.path / METRICS_FILE, amend if amends else append)

    def _replace_metrics(self, lines: Iterable[dict[str, Any]]) -> None:
        write_text(self.path / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in lines), always_replace)

    def write(self, path: Path, content: bytes) -> None:
        """Write one of a step's files, in this directory or elsewhere. If the disk is full, it is written later."""
        self._write_queue.submit(path, lambda: self._ledger.write(path, content), len(content))

    def start_checkpoint(self, step: int) -> Path:
        """Create an empty `global_step_N.partial`, for the caller to fill and pass to `commit_checkpoint`."""
        self._write_queue.flush()
        partial = self.path / f"global_step_{step}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        self._partial_inode = partial.stat().st_ino
        return partial

    def commit_checkpoint(self, partial: Path, state: dict[str, Any], from_workers: FileDigests) -> Path:
        """Write job.json, flush the checkpoint to disk, rename it to the path that is returned, and prune old ones."""
        if partial.stat().st_ino != self._partial_inode:
            raise OSError("its directory was moved meanwhile")
        write_state(partial, state, from_workers)
        if (metrics := self.path / METRICS_FILE).exists():  # A resume does not log these steps again.
            fsync(metrics)
        checkpoint = partial.rename(partial.with_suffix(""))
        with suppress(OSError):  # Resuming does not read this file.
            write_text(self.path / _LATEST_STEP_FILE, str(state["progress"]["step"]), always_replace)
        fsync(self.path)
        self._retention.prune(self.path)
        return checkpoint

    def write_model(self, name: str, create: Callable[[Path], None], workers: FileWorkers) -> None:
        """Write the model directory `name` atomically. `create` must make the directory whose path it is passed.

        An older model of that name stays until the new one is on disk, and is backed up if a user has edited it.
        """
        destination = self.path / name
        with atomic_write(destination, lambda old: self._ledger.is_unmodified(old, workers)) as staged:
            create(staged)
            for path in staged.rglob("*"):
                fsync(path)
            self._ledger.record(staged, destination, workers)

    def close(self) -> None:
        """Retry the queued writes a last time, and release the lock."""
        self._write_queue.close()
        self._lock.close()


def _find_last_intact(checkpoints: list[Path]) -> tuple[Path | None, dict[str, Any]]:
    """Return the last checkpoint that passes verification, with its state. If all are corrupt, that is an error."""
    problems: list[str] = []
    for checkpoint in reversed(checkpoints):
        try:
            state = verify_checkpoint(checkpoint)
        except CorruptCheckpoint as error:
            problems.append(f"{checkpoint} is damaged: {error}.")
            continue
        for problem in problems:
            logger.warning("%s An earlier one is used.", problem)
        return checkpoint, state
    if problems:
        raise UserError(
            f"Cannot resume. {' '.join(problems)} Name another with trainer.resume_from_path, or set "
            "trainer.resume_mode=disable."
        )
    return None, {}


def read_latest_setup(run: Path) -> RunSetup:
    """Read the settings and inputs of a run's last step from history.json. They are empty if it cannot be read."""
    try:
        return get_latest_setup(json.loads((run / _HISTORY_FILE).read_text())["periods"])
    except (OSError, ValueError, KeyError, TypeError):
        return get_latest_setup([])


def has_stopped(run: Path) -> bool:
    """Whether a run's last command stopped it before its end, as at a time limit."""
    try:
        return bool(json.loads((run / _HISTORY_FILE).read_text())["state"] == "stopped")
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_base_commit(run: Path, model_path: str) -> str | None:
    """Return the commit of the Hub model `model_path` that a run began from, if the run recorded one."""
    inputs = read_latest_setup(run)["inputs"]
    return inputs.get("model_commit") if inputs.get("model") == model_path else None


def _list_numbered(directory: Path, pattern: str) -> list[tuple[int, Path]]:
    """List the entries whose names match `pattern`, each with the number in the pattern's first group."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return [(int(match[1]), path) for path in paths if (match := re.fullmatch(pattern, path.name))]


def _find_input_paths(config: Config) -> dict[Path, str]:
    """Return the files and directories that the run reads, each with a config key that names it."""
    keys_by_path: dict[Path, str] = {}
    values = {key: value for key, value, _ in iter_keys(config)}
    for role in config.roles:
        values |= {f"roles.{role}.{key}": value for key, value in role_overrides(config, role).items()}
    for key, value in values.items():
        if not _INPUT_PATH_KEY.fullmatch(key):
            continue
        for location in value if isinstance(value, list) else [value]:
            if location and os.path.exists(path := os.path.expanduser(location)):
                keys_by_path.setdefault(Path(path).resolve(), key)
    return keys_by_path
