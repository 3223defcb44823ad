"""Progress: the training loop's own part of a checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """How far the training loop has come, and its last validation. A stream keeps its own position in the data.

    The fields' names are keys in job.json.
    """

    step: int = 0  # The number of finished steps.
    held_out_score: float | None = None  # This step's validation score, if any. Higher is better, so a loss is negated.
    held_out_metric: str | None = None
    validation: int | None = None  # A checksum of the validation's setup. Only scores with the same one are comparable.
    validated_step: int | None = None  # The last step whose validation ran to its end.
    early_stopping: dict[str, Any] | None = None  # The best score so far, and the count of validations since.
    first_generations: list[dict[str, Any]] = field(default_factory=list)
    last_generations: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_validated(self) -> bool:
        """Whether the last finished step has been validated, even if to no finite score."""
        return self.held_out_score is not None or self.validated_step == self.step

    def advance(self) -> None:
        """Count a finished step, which has not been validated yet."""
        self.step += 1
        self.held_out_score = None

    def record_validation(
        self, *, score: float | None, metric: str | None, checksum: int, generations: list[dict[str, Any]]
    ) -> None:
        """Keep the result of validating the last finished step."""
        self.held_out_score, self.held_out_metric, self.validation = score, metric, checksum
        self.validated_step = self.step
        self.first_generations = self.first_generations or generations
        self.last_generations = generations
