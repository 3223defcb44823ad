"""The files of a run. A checkpoint appears under its name only once it is whole."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from verl_like.checkpoint.history import Period, latest
from verl_like.checkpoint.manifest import sync
from verl_like.checkpoint.retention import Retention
from verl_like.checkpoint.run_files import LEDGER, Backlog, Ledger
from verl_like.checkpoint.state import Damaged, checkpoints_in, verified_state, write_state
from verl_like.config import Config
from verl_like.config.files import saved
from verl_like.config.files.run_config import BEST, CONFIG, FINAL, STAMP, stamp
from verl_like.config.keys import leaves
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

logger = logging.getLogger(__name__)

METRICS, BEST_RECORD = "metrics.jsonl", "best.json"
_HISTORY, _LATEST = "history.json", "latest_checkpointed_iteration.txt"
_RECORDS = (CONFIG, METRICS, _HISTORY, "report.html", "rubrics.json")
_NAMES_AN_INPUT = re.compile(r"(?!eval\.|trainer\.).*(path|_files|rubric|chat_template)")
_MOST_ENDS = 100


class RunDirectory:
    """Opening it claims it, and changes nothing in it."""

    def __init__(self, config: Config) -> None:
        self._config, self._path = config, Path(config.trainer.default_local_dir).expanduser().absolute()
        try:
            lock = lock_directory(self._path)
        except OSError as error:
            raise UserError(f"trainer.default_local_dir={self._path} cannot be written: {error.strerror}.") from None
        if not lock:
            raise UserError(f"Another run is using {self._path}. Give this one its own trainer.default_local_dir.")
        self._lock, self._inputs = lock, _input_paths(config)
        self._retention = Retention(config.trainer, list(self._inputs))
        self._ledger, self._backlog = Ledger(lambda: self.path), Backlog()
        self._history: dict[str, Any] = {"state": "running", "ends": [], "periods": []}
        self._partial_inode = 0

    @property
    def path(self) -> Path:
        """It follows a directory that is renamed while the run lasts."""
        with suppress(OSError, ValueError):
            if os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self._path / Path(self._lock.name).name)):
                return self._path
        with suppress(OSError, ValueError):
            for file in psutil.Process().open_files():
                if file.fd == self._lock.fileno():
                    self._path = Path(file.path).parent
        return self._path

    def find_checkpoint(self, is_restart: bool = False) -> tuple[Path | None, dict[str, Any]]:
        """The one to resume from, if any, with its state.

        After a restart, the checkpoints here are this run's own, whatever it first started from.
        """
        trainer, own = self._config.trainer, list(checkpoints_in(self.path).values())
        found: tuple[Path | None, dict[str, Any]]
        if trainer.resume_mode == "auto" or (is_restart and own):
            found = _last_whole(own)
        else:
            is_named = trainer.resume_mode == "resume_path"
            found = self._named(str(trainer.resume_from_path), own) if is_named else (None, {})
        if not trainer.val_only:  # Before any model loads. One that only validates may never begin.
            step = found[1]["progress"]["step"] if found[0] else 0
            self._check_inputs(self._outdated(found[0], step, is_restart))
        return found

    def _named(self, given: str, own: list[Path]) -> tuple[Path | None, dict[str, Any]]:
        """If the run went on from it and has since pruned it, the run's last."""
        if (named := Path(given).expanduser().absolute()).exists():
            return _last_whole([named])
        step = named.name.removeprefix("global_step_")
        if own and step.isdecimal() and int(step) < max(checkpoints_in(self.path)):
            checkpoint, state = _last_whole(own)
            was_named = latest(state["history"])["settings"]["trainer.resume_from_path"] == given
            if was_named or named.parent.resolve() == self.path.resolve():
                logger.warning("%s is gone, and the run has gone on since. Its last checkpoint is used.", named)
                return checkpoint, state
        raise UserError(f"trainer.resume_from_path={given} does not exist. Name a global_step_N that does.")

    def _check_inputs(self, outdated: list[Path]) -> None:
        for doomed in (self.path / FINAL, self.path / BEST, *outdated):
            for path, name in self._inputs.items():
                if path.is_relative_to(doomed.parent.resolve() / doomed.name):
                    raise UserError(
                        f"{name} names {path}, which this run would move away or replace. Use a new "
                        "trainer.default_local_dir or trainer.rollout_data_dir, or copy it elsewhere."
                    )

    def _continues(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.parent.samefile(self.path)

    def _outdated(self, checkpoint: Path | None, step: int, is_restart: bool) -> list[Path]:
        """What bears one of the run's names, and is another run's, a user's or a later step's."""
        run, continues = self.path, self._continues(checkpoint)
        found = [path for number, path in checkpoints_in(run).items() if not continues or number > step]
        if is_new := not (continues or is_restart):
            found += [*(run / name for name in (*_RECORDS, _LATEST, LEDGER, STAMP)), *TrackingStore(run).files()]
        by_step = [(run / "validation_samples", r"(\d+)\.jsonl"), (run / "profile", r"step_(\d+)\.json\.gz")]
        by_step += [(self.dumps, r"(\d+)\.jsonl")] if self.dumps else []
        later = [path for place in by_step for at, path in _numbered(*place) if is_new or at > step]
        if found and (is_new or self.best_record().get("step", 0) > step):
            found.append(run / BEST)
        # What a killed run wrote after its last checkpoint is about to be written again. Its best model stays its best.
        return [*found, run / FINAL, *later] if found else [path for path in later if not self._ledger.is_ours(path)]

    def best_record(self) -> dict[str, Any]:
        """What `best_model` says of itself. Nothing, if it has none."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / BEST / BEST_RECORD).read_text()))
        return {}

    @property
    def dumps(self) -> Path | None:
        given = self._config.trainer.rollout_data_dir
        return Path(given).expanduser().absolute() if given else None

    def begin(self, checkpoint: Path | None, step: int, is_restart: bool = False) -> None:
        """Make the directory end at `step`. All that is outdated is moved aside."""
        run, continues = self.path, self._continues(checkpoint)
        try:
            clean_stale_staging(run / BEST)
            outdated = list(dict.fromkeys(self._outdated(checkpoint, step, is_restart)))
            self._check_inputs(outdated)
            inside = [path for path in outdated if path.is_relative_to(run)]
            move_to_backup(inside, run, copies=[run / name for name in _RECORDS if run / name not in inside])
            if self.dumps:
                self.dumps.mkdir(parents=True, exist_ok=True)
                move_to_backup([path for path in outdated if not path.is_relative_to(run)], self.dumps)
            self._ledger = Ledger(lambda: self.path)
            for _, partial in _numbered(run, r"global_step_(\d+)\.partial"):
                shutil.rmtree(partial, ignore_errors=True)
            self._replace_metrics(
                [line for line in read_step_records(run / METRICS) if continues and line["step"] <= step]
            )
            if continues:
                write_text(run / _LATEST, str(step), always_replace)
                self._retention.prune(run)  # A kill may have come between a save and its pruning.
            if not (run / CONFIG).exists():
                self._write_config()
        except OSError as error:
            place = Path(error.filename or run)
            raise UserError(
                f"The run cannot begin, since {place} cannot be written: {describe_disk_error(place, error)}."
            ) from None
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._history["ends"] = list(json.loads((run / _HISTORY).read_text())["ends"])

    def record(self, periods: list[Period]) -> None:
        """Say that the run is under way, and what its weights have been trained on and with."""
        self._history |= {"state": "running", "periods": periods}
        self._write_history()

    def record_config(self) -> None:
        self._backlog.add(self.path / CONFIG, self._write_config)

    def record_end(self, state: str, step: int, reason: str) -> None:
        end = {
            "state": state,
            "step": step,
            "checkpoint": max(checkpoints_in(self.path), default=None),
            "reason": reason,
        }
        ends = self._history["ends"] if self._history["ends"][-1:] == [end] else [*self._history["ends"], end]
        self._history |= {"state": state, "ends": ends[-_MOST_ENDS:]}
        self._write_history()

    def _write_config(self) -> None:
        self._ledger.write(self.path / CONFIG, saved.as_yaml(self._config).encode())
        stamp(self.path)

    def _write_history(self) -> None:
        def write() -> None:
            write_text(
                self.path / _HISTORY,
                json.dumps(self._history, indent=1) + "\n",
                replace_if_starts_with('{\n "state": '),
            )

        self._backlog.add(self.path / _HISTORY, write)

    def add_metrics(self, step: int, values: dict[str, Any], amends: bool = False) -> None:
        """With `amends`, to the line that the step has already."""

        def write() -> None:
            if not amends:
                return append_line(self.path / METRICS, {"step": step, **dict(sorted(values.items()))})
            lines = {line["step"]: line for line in read_step_records(self.path / METRICS)}
            lines[step] = lines.get(step, {"step": step}) | values
            self._replace_metrics(lines.values())

        self._backlog.add(self.path / METRICS, write)

    def _replace_metrics(self, lines: Iterable[dict[str, Any]]) -> None:
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in lines), always_replace)

    def write(self, path: Path, content: bytes) -> None:
        """A file of a step's, here or elsewhere."""
        self._backlog.add(path, lambda: self._ledger.write(path, content), len(content))

    def start_checkpoint(self, step: int) -> Path:
        """The directory to fill, and then to `commit`."""
        self._backlog.flush()
        partial = self.path / f"global_step_{step}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        self._partial_inode = partial.stat().st_ino
        return partial

    def commit(self, partial: Path, state: dict[str, Any]) -> Path:
        if partial.stat().st_ino != self._partial_inode:
            raise OSError("its directory was moved meanwhile")
        write_state(partial, state)
        if (metrics := self.path / METRICS).exists():
            sync(metrics)
        final = partial.rename(partial.with_suffix(""))
        with suppress(OSError):  # Resuming does not read it.
            write_text(self.path / _LATEST, str(state["progress"]["step"]), always_replace)
        sync(self.path)
        self._retention.prune(self.path)
        return final

    def write_model(self, name: str, fill: Callable[[Path], None]) -> None:
        """`fill` makes the directory that it is given. An older one stays until then, or is set aside if edited."""
        with atomic_write(final := self.path / name, self._ledger.is_ours) as new:
            fill(new)
            for path in new.rglob("*"):
                sync(path)
            self._ledger.record(new, final)

    def close(self) -> None:
        self._backlog.close()
        self._lock.close()


def _last_whole(checkpoints: list[Path]) -> tuple[Path | None, dict[str, Any]]:
    faults: list[str] = []
    for checkpoint in reversed(checkpoints):
        try:
            state = verified_state(checkpoint)
        except Damaged as fault:
            faults.append(f"{checkpoint} is damaged: {fault}.")
            continue
        for fault_found in faults:
            logger.warning("%s An earlier one is used.", fault_found)
        return checkpoint, state
    if faults:
        raise UserError(
            f"Cannot resume. {' '.join(faults)} Name another with trainer.resume_from_path, or set "
            "trainer.resume_mode=disable."
        )
    return None, {}


def _numbered(directory: Path, pattern: str) -> Iterable[tuple[int, Path]]:
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return [(int(found[1]), path) for path in paths if (found := re.fullmatch(pattern, path.name))]


def _input_paths(config: Config) -> dict[Path, str]:
    """The files and directories that the run reads, each with a key that names it."""
    found: dict[Path, str] = {}
    for name, value, _ in leaves(config):
        for each in (value if isinstance(value, list) else [value]) if _NAMES_AN_INPUT.fullmatch(name) else ():
            if each and os.path.exists(path := os.path.expanduser(each)):
                found.setdefault(Path(path).resolve(), name)
    return found
