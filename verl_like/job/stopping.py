"""The rules that end a run before its last step: early stopping, a target score and a time limit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from verl_like.checkpoint.best_model import ValidationScore
from verl_like.checkpoint.progress import Progress
from verl_like.config.sections.trainer import TrainerConfig, parse_time_limit

_SAVE_SHARE = 0.1  # Of a time limit, which is kept for the checkpoint and the final model,
_MAX_SAVE_SECONDS = 600.0  # but no more than this.
_STEP_TIME_DECAY = 0.9


class EarlyStopping:
    """Counts the validations since the best one. Its state is in `progress`, so a resumed run stops at the same step.

    `validation_checksum` is that of the validation's rows, sampling and reward. When it or the metric changes, earlier
    scores are no longer comparable, and the count starts again.
    """

    def __init__(self, trainer: TrainerConfig, progress: Progress, validation_checksum: int) -> None:
        self._trainer, self._progress = trainer, progress
        self._setup = [validation_checksum, trainer.best_metric]

    def record(self, score: ValidationScore | None, is_scheduled: bool) -> None:
        """Count a validation. One with no finite score is no new best, and neither is a tie.

        Only those of `trainer.test_freq` use up patience, so stopping and resuming a run costs none.
        """
        best, count = self._read_state()
        if score and (best is None or score.signed_value > best.signed_value):
            best, count = score, 0
        elif is_scheduled:
            count += 1
        self._progress.early_stopping = {"setup": self._setup, "best": best and vars(best), "since_best": count}

    @property
    def reason(self) -> str | None:
        """Why the run should end now, if it should."""
        best, count = self._read_state()
        target, patience = self._trainer.target_score, self._trainer.early_stopping_patience
        if best and target is not None and best.reaches(target):
            return f"{best} reached trainer.target_score={target:g}"
        if patience and count >= patience:
            outcome = f"did not beat {best}" if best else "had no finite score"
            return f"{count} validation{'s' * (count > 1)} {outcome} (trainer.early_stopping_patience={patience})"
        return None

    def _read_state(self) -> tuple[ValidationScore | None, int]:
        state = self._progress.early_stopping
        if not state or state["setup"] != self._setup:
            return None, 0
        return state["best"] and ValidationScore(**state["best"]), state["since_best"]


class TimeLimit:
    """Says when to stop training, so that the run is saved within `trainer.time_limit`.

    `started` is when the command began, by `time.monotonic`.
    """

    def __init__(self, trainer: TrainerConfig, started: float) -> None:
        self.reason = f"trainer.time_limit={trainer.time_limit} is nearly over"
        self._deadline = float("inf")
        if (seconds := parse_time_limit(trainer.time_limit)) and not trainer.val_only:
            self._deadline = started + seconds - min(_SAVE_SHARE * seconds, _MAX_SAVE_SECONDS)
        self._step_seconds = self._validation_seconds = 0.0

    @property
    def seconds_left(self) -> float:
        """The time until saving must begin."""
        return self._deadline - time.monotonic()

    @property
    def fits_another_step(self) -> bool:
        """Whether a step as slow as the recent ones would end in time, with a last validation after it."""
        return self.seconds_left > self._step_seconds + self._validation_seconds

    def record_step(self, seconds: float) -> None:
        """Keep a decaying maximum, since the first step also compiles and measures."""
        self._step_seconds = max(seconds, _STEP_TIME_DECAY * self._step_seconds)

    @contextmanager
    def timing_validation(self) -> Iterator[None]:
        """Learn how long a validation takes."""
        started = time.monotonic()
        yield
        self._validation_seconds = time.monotonic() - started
