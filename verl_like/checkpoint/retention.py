"""Removing the checkpoints that a run no longer keeps."""

import logging
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verl_like.checkpoint.state import BY_THE_CLOCK, STATE, Damaged, checkpoints_in, read_state
from verl_like.config.schema import TrainerConfig
from verl_like.output import move_to_backup

logger = logging.getLogger(__name__)

CLOCK_SAVES_KEPT = 2


def checkpoints_kept(trainer: TrainerConfig) -> int | None:
    """How many of the last, if the user has set a limit."""
    return trainer.max_actor_ckpt_to_keep and max(trainer.max_actor_ckpt_to_keep, trainer.max_critic_ckpt_to_keep or 0)


class Retention:
    """It never fails. A checkpoint that it must leave is named once, and a user's file in one is set aside."""

    def __init__(self, trainer: TrainerConfig, inputs: Sequence[Path]) -> None:
        self._trainer, self._inputs, self._named = trainer, inputs, set[str]()

    def prune(self, run: Path) -> None:
        trainer, checkpoints = self._trainer, checkpoints_in(run)
        if not trainer.max_actor_ckpt_to_keep and trainer.save_freq is not None:
            return
        states = {step: _state(path) for step, path in checkpoints.items()}
        if count := checkpoints_kept(trainer):
            doomed = list(checkpoints)[:-count]
        else:
            doomed = [step for step, state in states.items() if state.get(BY_THE_CLOCK)][:-CLOCK_SAVES_KEPT]
        kept = {step for step in checkpoints if trainer.keep_every and step % trainer.keep_every == 0}
        progress = {step: state["progress"] for step, state in states.items() if state}
        if trainer.keep_best and (
            validated := [at for at, each in progress.items() if each["held_out_score"] is not None]
        ):
            # Format 1 does not say how it was validated.
            comparable = (None, progress[validated[-1]].get("validation"))
            rivals = [step for step in validated if progress[step].get("validation") in comparable]
            kept.add(max(rivals, key=lambda step: progress[step]["held_out_score"]))
        for old in (checkpoints[step] for step in doomed if step not in kept):
            try:
                if not (obstacle := self._obstacle(old)):
                    _remove(old)
            except (OSError, Damaged) as error:
                obstacle = str(error)
            if obstacle and old.name not in self._named:
                self._named.add(old.name)
                logger.warning("%s is not pruned: %s.", old, obstacle)

    def _obstacle(self, checkpoint: Path) -> str | None:
        if checkpoint.is_symlink():
            return "it is a symbolic link"
        # By its mode, which root could ignore: someone has meant to keep it.
        if not all(
            each.stat().st_mode & stat.S_IWUSR for each in (checkpoint, *checkpoint.rglob("*")) if each.is_dir()
        ):
            return "it is read-only"
        return "this run reads it" if any(each.is_relative_to(checkpoint.resolve()) for each in self._inputs) else None


def _remove(checkpoint: Path) -> None:
    written = {checkpoint / name for name in (STATE, *read_state(checkpoint)["files"])}
    move_to_backup(
        [path for path in checkpoint.rglob("*") if not path.is_dir() and path not in written], checkpoint.parent
    )
    shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(".partial")))


def _state(checkpoint: Path) -> dict[str, Any]:
    try:
        return read_state(checkpoint)
    except Damaged:
        return {}
