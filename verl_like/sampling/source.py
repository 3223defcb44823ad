"""Where the loop gets its batches: samples of the policy, or given answers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from verl_like.batch import Batch
from verl_like.data.prompts import Prompt

Measure = Callable[[Batch], Mapping[str, float]]
"""From the held-out batch to numbers, which are logged under `validation/`."""
Answers = list[dict[str, Any]]


class Source(Protocol):
    def next_batch(self, position: int, step: int, total_steps: int) -> tuple[Batch, int]:
        """A batch from the rows at `position` on, and the position after it. Raises StreamEnded."""

    def end_step(self, batch: Batch, step: int) -> None:
        """The dataflow is done with the batch."""

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], Answers]:
        """Metrics, and a few answers to show."""

    def cancel(self) -> None:
        """The run is to stop. It may be called while the controller waits."""

    def close(self) -> None:
        """Drop all that is under way."""


class StreamEnded(Exception):
    """No further batch can be filled. `is_fault` if the user must change something for it to go on."""

    def __init__(self, reason: str, is_fault: bool) -> None:
        super().__init__(reason)
        self.is_fault = is_fault


def measured(measure: Measure | None, batch: Batch) -> dict[str, float]:
    return {f"validation/{name}": value for name, value in (measure(batch) if measure else {}).items()}


def evenly_spaced(count: int, total: int) -> list[int]:
    return [number * total // min(count, total) for number in range(min(count, total))]
