"""The files of a run. A checkpoint appears under its name only once it is whole."""

import fcntl
import json
import logging
import shutil
import zlib
from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from verl_like.config import Config
from verl_like.errors import UserError
from verl_like.job.manifest import damaged_file, manifest, sync
from verl_like.tracking import notes
from verl_like.tracking.files import replace_file
from verl_like.tracking.metrics import MetricsFile

logger = logging.getLogger(__name__)

# Version 1 has Megatron's optimizer in a regular grid of shards. Its keys and shapes are 2's, so one loader reads both.
FORMAT_VERSION = 2
_STATE, _LOCK, _FINAL = "job.json", ".lock", "final_model"
_LATEST = "latest_checkpointed_iteration.txt"


class _Damaged(Exception):
    pass


class RunDirectory:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.path = Path(config.trainer.default_local_dir).expanduser().absolute()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / _LOCK).open("w")
        except OSError as error:
            raise UserError(f"trainer.default_local_dir={self.path} cannot be written: {error.strerror}.") from None
        self.metrics = MetricsFile(self.path / "metrics.jsonl")

    def open(self, is_restart: bool = False) -> tuple[Path | None, dict[str, Any]]:
        """Claim the directory, and return the checkpoint to resume from, if any, with its state.

        After a restart, the checkpoints here are this run's own, whatever it first started from.
        """
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is using {self.path}. Give this one its own trainer.default_local_dir."
            ) from None
        trainer, own = self._config.trainer, list(checkpoints_in(self.path).values())
        if trainer.resume_mode != "auto" and not (is_restart and own):
            own = [Path(trainer.resume_from_path).expanduser().absolute()] if trainer.resume_from_path else []
        faults = []
        for checkpoint in reversed(own):
            try:
                state = _read_state(checkpoint)
                if fault := damaged_file(checkpoint, state.get("files", {})):
                    raise _Damaged(fault)
            except _Damaged as fault:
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

    def begin(self, checkpoint: Path | None, step: int, is_restart: bool = False) -> None:
        """Make the directory end at `step`. What another run, or a later step, left in it is moved aside."""
        continues = checkpoint is not None and checkpoint.parent.samefile(self.path)
        stale = [path for number, path in checkpoints_in(self.path).items() if not continues or number > step]
        if stale or not (continues or is_restart):
            self._set_aside([*stale, *self.path.glob(_FINAL)])
        if not (continues or is_restart):
            shutil.rmtree(self.path / notes.DIRECTORY, ignore_errors=True)
        for partial in self.path.glob("global_step_*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        self.metrics.rewind(step if continues else -1)
        if continues:
            replace_file(self.path / _LATEST, str(step))
            self._prune()  # A kill may have come between a save and its pruning.
        else:
            (self.path / _LATEST).unlink(missing_ok=True)
        replace_file(self.path / "config.yaml", OmegaConf.to_yaml(asdict(self._config)))

    def _set_aside(self, checkpoints: list[Path]) -> None:
        metrics = self.path / "metrics.jsonl"
        if not checkpoints and not (metrics.exists() and metrics.stat().st_size):
            return
        aside = next(path for number in count(1) if not (path := self.path / f"previous_{number}").exists())
        aside.mkdir()
        for file in (metrics, self.path / "config.yaml", self.path / "report.html"):
            if file.exists():
                shutil.copy(file, aside)
        for checkpoint in checkpoints:
            checkpoint.rename(aside / checkpoint.name)
        logger.info("What this run would overwrite is now in %s", aside)

    def start_checkpoint(self, step: int) -> Path:
        """The directory to fill, and then to `commit`."""
        partial = self.path / f"global_step_{step}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        return partial

    def commit(self, partial: Path, state: dict[str, Any]) -> Path:
        state = {"format_version": FORMAT_VERSION, **state, "files": manifest(partial)}
        (partial / _STATE).write_text(json.dumps({**state, "checksum": _checksum(state)}, indent=1))
        if (metrics := self.path / "metrics.jsonl").exists():
            sync(metrics)
        sync(partial / _STATE)
        sync(partial)
        final = partial.rename(partial.with_suffix(""))
        replace_file(self.path / _LATEST, str(state["progress"]["step"]))
        sync(self.path)
        self._prune()
        return final

    def _prune(self) -> None:
        trainer, checkpoints = self._config.trainer, checkpoints_in(self.path)
        if not trainer.max_actor_ckpt_to_keep:
            return
        kept = set(list(checkpoints)[-trainer.max_actor_ckpt_to_keep :])
        kept |= {step for step in checkpoints if trainer.keep_every and step % trainer.keep_every == 0}
        scores = {step: _held_out_score(path) for step, path in checkpoints.items()} if trainer.keep_best else {}
        if validated := [(score, step) for step, score in scores.items() if score is not None]:
            kept.add(max(validated)[1])
        for old in (path for step, path in checkpoints.items() if step not in kept):
            shutil.rmtree(old.rename(old.with_suffix(".partial")))

    def finish(self, fill: Callable[[Path], None]) -> None:
        """`fill` makes the final model in the directory that it is given. An older one stays until that is whole."""
        final, scratch = self.path / _FINAL, self.path / f"{_FINAL}.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir()
            fill(scratch / "new")
            for path in (scratch / "new").rglob("*"):
                sync(path)
            if final.exists():
                final.rename(scratch / "old")
            (scratch / "new").rename(final)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        logger.info("The model is in %s", final)

    def close(self) -> None:
        self._lock.close()


def checkpoints_in(run: Path) -> dict[int, Path]:
    found = {path.name.removeprefix("global_step_"): path for path in run.glob("global_step_*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdigit()))


def is_in_use(run: Path) -> bool:
    try:
        with (run / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def find_checkpoint(path: Path, key: str) -> tuple[Path, dict[str, Any]]:
    """A checkpoint, or a run's last, with its state. What `from_pretrained` would read of it is verified."""
    checkpoint = path if (path / _STATE).exists() else next(reversed(checkpoints_in(path).values()), None)
    if checkpoint is None:
        raise UserError(f"{key}={path} is neither a checkpoint nor a run that has one. Name a global_step_N.")
    try:
        state = _read_state(checkpoint)
        exported = {name: known for name, known in state.get("files", {}).items() if "/state/" not in name}
        if fault := damaged_file(checkpoint, exported):
            raise _Damaged(fault)
    except _Damaged as fault:
        raise UserError(f"{checkpoint} is damaged: {fault}. Name another as {key}.") from None
    return checkpoint, state


def _read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = json.loads((checkpoint / _STATE).read_text())
        is_newer = state["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _Damaged(f"its {_STATE} cannot be read ({error})") from None
    if is_newer:
        raise UserError(
            f"{checkpoint} has format {state['format_version']}, "
            f"and this release reads up to {FORMAT_VERSION}. Upgrade."
        )
    if "checksum" in state and state.pop("checksum") != _checksum(state):
        raise _Damaged(f"its {_STATE} has changed")
    return state


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _held_out_score(checkpoint: Path) -> float | None:
    try:
        return _read_state(checkpoint)["progress"].get("held_out_score")
    except _Damaged:
        return None
