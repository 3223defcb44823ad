"""LoopStreams: the streams of one `job.steps` loop, of which there may be none, one or several."""

from collections.abc import Sequence
from typing import Any

from verl_like.batch import Batch
from verl_like.data.prompts import Prompt
from verl_like.errors import UserError
from verl_like.job.stream_factory import StreamFactory
from verl_like.sampling.generate import GeneratedBatch
from verl_like.sampling.source import BatchSource, ValGenerations
from verl_like.sampling.stream import Stream
from verl_like.sampling.supervised import PromptLoader, SupervisedLoader
from verl_like.tracking.data_metrics import compute_data_metrics
from verl_like.tracking.metrics import StepMetrics

_GROUPS_PER_STREAM = 10**10  # Each stream's group ids start at a multiple of this.


class LoopStreams:
    """Draws a batch from each stream for a step, and logs each under its stream's name.

    The main stream keeps verl's metric names, and the others have their name as a prefix. It is the actor's first
    stream, or else the actor's rollout, which the dataflow only calls `generate` on, or else the first of any model.
    """

    def __init__(self, streams: Sequence[Any], factory: StreamFactory, metrics: StepMetrics) -> None:
        self._factory, self._metrics = factory, metrics
        self._by_name: dict[str, BatchSource | PromptLoader] = {}
        for stream in streams:
            _check_is_stream(stream)
            name, number = stream.state.name, 1
            while name in self._by_name:  # Each needs a position and seeds of its own.
                name = f"{stream.state.name}_{(number := number + 1)}"
            self._by_name[name] = stream if number == 1 else stream.named(name)
        self._sources = [stream for stream in self._by_name.values() if not isinstance(stream, PromptLoader)]

    @property
    def main(self) -> BatchSource | None:
        """The stream whose metrics have no prefix, if the dataflow has any."""
        candidates = [*self._sources, *self._factory.rollouts.values()]
        return next((each for each in candidates if each.model.name == "actor"), next(iter(candidates), None))

    @property
    def is_exhausted(self) -> bool:
        """Whether any stream's data has ended, which ends the loop."""
        return any(stream.state.is_exhausted for stream in self._by_name.values())

    @property
    def epochs_done(self) -> float:
        """How far the first stream has gone through the data."""
        return next((stream.state.epochs_done for stream in self._by_name.values()), 0.0)

    def next_batches(self, step: int, total_steps: int) -> list[Any]:
        """Each stream's batch for a step, in the order that the dataflow gave them."""
        batches = []
        for index, (name, stream) in enumerate(self._by_name.items()):
            with self._metrics.prefixed(self._prefix(name)):
                batch = stream.next_batch(step, total_steps)
            if index and isinstance(batch, Batch):
                for column in {"group", "pair"}.intersection(batch.names):
                    batch[column] = batch[column] + index * _GROUPS_PER_STREAM
            batches.append(batch)
        return batches

    def estimate_last_step(self, num_steps: int, total_steps: int) -> float:
        """The step at which the first stream to end will do so, once `num_steps` steps have drawn their batches."""
        estimates = (stream.estimate_last_step(num_steps, total_steps) for stream in self._by_name.values())
        return min(estimates, default=total_steps)

    def commit(self) -> None:
        """Move each stream past the draws of a step that has finished."""
        for stream in self._by_name.values():
            stream.state.commit()

    def name_batches(self, batches: Sequence[Any], generated: Sequence[GeneratedBatch]) -> dict[str, list[Batch]]:
        """A step's batches of samples, by their stream's name."""
        drawn = zip(self._by_name.items(), batches, strict=True)
        by_name = {name: [batch] for (name, stream), batch in drawn if not isinstance(stream, PromptLoader)}
        return by_name | {name: [call.batch for call in calls] for name, calls in self._group_calls(generated).items()}

    def end_step(self, batches: Sequence[Any], generated: Sequence[GeneratedBatch]) -> None:
        """Record the metrics of a step's batches, and have each stream prepare for the next, as by a weight sync."""
        for (name, stream), batch in zip(self._by_name.items(), batches, strict=True):
            with self._metrics.prefixed(self._prefix(name)):
                self._metrics.record({"training/epoch": stream.state.epoch})
                if not isinstance(stream, PromptLoader):
                    stream.end_step(batch)
        if self._by_name and not self._sources:
            self._metrics.record({"training/epoch": next(iter(self._by_name.values())).state.epoch})
        for name, calls in self._group_calls(generated).items():
            with self._metrics.prefixed(self._prefix(name)):
                self._record_generated(calls)

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], ValGenerations]:
        """Validate the main stream's model, and under its stream's name each other model that has a stream."""
        if not (main := self.main):
            return {}, []
        metrics, generations = main.validate(prompts, step)
        validated = {main.model.name}
        for stream in self._sources:
            if stream.model.name not in validated:
                validated.add(stream.model.name)
                metrics |= {
                    f"{stream.state.name}/{key}": value for key, value in stream.validate(prompts, step)[0].items()
                }
        return metrics, generations

    def _prefix(self, name: str) -> str:
        return "" if (main := self.main) and main.state.name == name else f"{name}/"

    def _group_calls(self, generated: Sequence[GeneratedBatch]) -> dict[str, list[GeneratedBatch]]:
        calls: dict[str, list[GeneratedBatch]] = {}
        for call in generated:
            calls.setdefault(self._name_generated(call), []).append(call)
        return calls

    def _name_generated(self, call: GeneratedBatch) -> str:
        """The name that the dataflow gave, or else the policy's. It is never that of one of the loop's streams."""
        name = call.name or call.policy
        while name in self._by_name:
            name += "_generated"
        return name

    def _record_generated(self, calls: Sequence[GeneratedBatch]) -> None:
        for call in calls:
            self._metrics.add_all(call.sampling_metrics)
        shared = set.intersection(*(set(call.batch.names) for call in calls))
        self._metrics.add_all(compute_data_metrics(Batch.concat([call.batch.select_columns(shared) for call in calls])))


def _check_is_stream(stream: Any) -> None:
    if not isinstance(stream, Stream | SupervisedLoader | PromptLoader):
        raise UserError(
            f"job.steps takes streams, such as job.rollout(actor).sample(n), and got a {type(stream).__name__}. "
            "To call rollout.generate yourself, loop with `for step in job.steps():`."
        )
    stream.check_has_data()
