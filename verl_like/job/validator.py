"""Validator: when a run validates, and what follows from a score."""

from verl_like.checkpoint.best_model import ValidationScore
from verl_like.checkpoint.progress import Progress
from verl_like.config.sections.trainer import TrainerConfig
from verl_like.data.prompts import Prompt
from verl_like.job.loop_streams import LoopStreams
from verl_like.job.stopping import EarlyStopping
from verl_like.sampling.source import ValGenerations
from verl_like.tracking.metrics import StepMetrics


class Validator:
    """Validates the last finished step, and records its score for the checkpoint, the best model and early stopping.

    `checksum` is that of the validation's rows, sampling and reward.
    """

    def __init__(
        self, trainer: TrainerConfig, prompts: list[Prompt], *, progress: Progress, checksum: int, metrics: StepMetrics
    ) -> None:
        self._trainer, self._prompts = trainer, prompts
        self._progress, self._metrics = progress, metrics
        self._checksum = checksum
        self.early_stopping = EarlyStopping(trainer, progress, self._checksum)

    @property
    def is_pending(self) -> bool:
        """Whether the last finished step could be validated, and has not been."""
        every = self._trainer.test_freq
        is_enabled = bool(self._prompts) and (every is None or every > 0)
        return is_enabled and self._progress.step > 0 and not self._progress.is_validated

    @property
    def is_due(self) -> bool:
        """Whether `trainer.test_freq` asks for a validation of the last finished step, which it has not had."""
        every = self._trainer.test_freq
        return self.is_pending and bool(every and self._progress.step % every == 0)

    def validate(self, streams: LoopStreams) -> ValGenerations:
        """Validate the streams' models, add the results to the step's metrics, and return the samples to show."""
        progress = self._progress
        with self._metrics.timed("testing"):
            metrics, generations = streams.validate(self._prompts, progress.step)
        self._metrics.record(metrics)
        score = ValidationScore.from_metrics(metrics, progress.step, self._trainer.best_metric)
        self.early_stopping.record(score, is_scheduled=self.is_due)
        progress.record_validation(
            score=score.signed_value if score else None,
            metric=score.metric if score else None,
            checksum=self._checksum,
            generations=generations,
        )
        return generations
