"""The training loop: what happens between two steps, and the one way in which a run ends."""

import logging
import math
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from verl_like.algorithms.schedules import compute_temperature
from verl_like.batch import Batch
from verl_like.checkpoint.best_model import BestModel
from verl_like.checkpoint.exporter import ModelExporter
from verl_like.checkpoint.manager import CheckpointManager
from verl_like.checkpoint.run_directory import RUBRICS_FILE, RunDirectory
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.sections.data import is_supervised
from verl_like.errors import Interrupted, SaveFailed, UserError
from verl_like.job.driver_process import compute_on_one_thread, defer_garbage_collection
from verl_like.job.loop_streams import LoopStreams
from verl_like.job.metrics_logger import MetricsLogger
from verl_like.job.profiling import profile_step
from verl_like.job.resources import ClusterResources
from verl_like.job.run_end import describe_end, log_model_paths, save_after_error
from verl_like.job.signals import StopRequest
from verl_like.job.stopping import TimeLimit
from verl_like.job.stream_factory import StreamFactory
from verl_like.job.trained_samples import add_training_columns
from verl_like.job.validator import Validator
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.source import SamplingCancelled, StreamEnded, ValGenerations
from verl_like.tracking.metrics import StepMetrics
from verl_like.tracking.monitor import Monitor

logger = logging.getLogger(__name__)

OnStepEnd = Callable[[Mapping[str, Any]], bool]
"""Called with the metrics of each step but the last. It may block, and returns whether to save and stop."""


@dataclass
class _OpenStep:
    """A step whose batches the dataflow is working on."""

    batches: list[Any]  # One from each stream.
    timers: ExitStack


class TrainingLoop:
    """The one training loop: it yields each step's batches, and then validates, logs and checkpoints.

    A step is complete once the dataflow is done with them, and only complete steps are saved. Whatever ends the
    run, `close` saves the last complete step if no model has changed since, and records the cause.
    """

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        *,
        directory: RunDirectory,
        checkpoints: CheckpointManager,
        streams: StreamFactory,
        metrics: StepMetrics,
        resources: ClusterResources,
        monitor: Monitor | None,
        on_step_end: OnStepEnd | None,
    ) -> None:
        self._config, self._inputs, self._directory, self._checkpoints = config, inputs, directory, checkpoints
        self._metrics, self._resources, self._monitor = metrics, resources, monitor
        self._stream_factory, self._on_step_end = streams, on_step_end
        streams.generate_calls.interruptible = self._interruptible
        self._progress, self._first_step = checkpoints.progress, checkpoints.progress.step
        has_final_model = config.trainer.resume_mode == AUTO and bool(directory.list_final_models())
        # A run that only validates must not overwrite the records of one that trained.
        self._writes_run_directory = not (config.trainer.val_only and (checkpoints.resumed_from or has_final_model))
        self._stop, self._cleanup = StopRequest(), ExitStack()
        self._exporter = ModelExporter(config, directory, checkpoints)
        self._best = BestModel(
            config, inputs, directory=directory, checkpoints=checkpoints, recoveries=metrics.recoveries
        )
        self._validator = Validator(
            config.trainer,
            inputs.val_prompts,
            progress=self._progress,
            checksum=self._best.validation_checksum,
            metrics=metrics,
        )
        self._time_limit = TimeLimit(config.trainer, metrics.recoveries.started)
        self._metrics_logger: MetricsLogger
        self._streams = LoopStreams((), streams, metrics)
        self._open: _OpenStep | None = None
        self._has_begun = self._is_iterating = self._is_generating = self._is_cancelled = self._is_out_of_time = False
        self._finish_reason = ""  # Empty until the run has finished.
        self._exported: dict[str, int] = {}  # Each trained role's count of updates when it finished.

    def steps(self, streams: Sequence[Any]) -> Iterator[Any]:
        """Yield each remaining step's batch, a tuple of them for several streams, or for none the step's number."""
        if self._is_iterating:
            raise UserError(
                "A run has one loop, and an earlier job.steps is still going. Leave that one first, or give one loop "
                "all the streams: job.steps(first, second)."
            )
        self._is_iterating = True
        try:
            self._resolve_open_step()
            self._streams = LoopStreams(streams, self._stream_factory, self._metrics)
            self._stream_factory.update_trainer_state(self._streams.epochs_done)
            if not self._has_begun:
                self._begin()
                with suppress(SamplingCancelled):  # By the time limit, which then ends the run.
                    self._validate_before_training()
            if not self._config.trainer.val_only:
                yield from self._train()
        finally:  # A `break` and an error in the dataflow look the same here. `close` tells them apart.
            self._is_iterating = False

    def _begin(self) -> None:
        """Take over the run directory, and start the loggers."""
        step = self._progress.step
        resumed, recoveries = self._checkpoints.resumed_from, self._metrics.recoveries
        directory = self._directory if self._writes_run_directory else None
        if self._inputs.val_prompts and not self._streams.main:
            self._stream_factory.start_actor_rollout()
        if main := self._streams.main:
            self._checkpoints.set_validated_role(main.model.name)
        self._cleanup.enter_context(self._stop.listening())  # Only now, since Ray sets handlers of its own.
        if math.isfinite(seconds_left := self._time_limit.seconds_left):
            self._cleanup.callback(self._resources.loop.call_later(seconds_left, self._cancel_if_stopping).cancel)
        if directory:
            directory.begin(resumed, step, recoveries.has_begun)
            recoveries.mark_begun()
            directory.record_history(self._checkpoints.history)
            if rubric := self._inputs.rewards.rubric:
                rubric.record(directory.path / RUBRICS_FILE)
        self._metrics_logger = MetricsLogger(
            self._config, self._inputs, directory, step=step, recoveries=recoveries, monitor=self._monitor
        )
        self._has_begun = True

    def _validate_before_training(self) -> None:
        trainer, step, resumed = self._config.trainer, self._progress.step, self._checkpoints.resumed_from
        if trainer.val_only or (trainer.val_before_train and self._inputs.val_prompts and not resumed):
            generations = self._validate()
            self._metrics_logger.log_step(step, self._metrics.take(), {}, generations)
            self._best.update()
        if trainer.val_only:
            adapter = self._config.model.lora_adapter_path
            model = resumed or f"{self._config.model.path}{f' with {adapter}' if adapter else ''}"
            logger.info("Those are the scores of %s", model)
        elif step >= self._inputs.total_steps:
            logger.info(
                "All %d steps are done, so this command trains nothing. To start again, use a new "
                "trainer.default_local_dir, or set trainer.resume_mode=disable.",
                step,
            )

    def _train(self) -> Iterator[Any]:
        self._finish_reason = ""
        progress, reason = self._progress, "all steps are done"
        self._stream_factory.take_metrics()  # What the dataflow generated before its loop belongs to no step.
        self._stop.arm(lambda: self._resources.loop.call_soon_threadsafe(self._on_stop_request))
        try:
            if self._validator.is_due:  # The last command stopped during it.
                self._validate_logged_step()
            while progress.step < self._inputs.total_steps and not self._stop.signal:
                if early_reason := self._validator.early_stopping.reason:
                    logger.info("Stopped after step %d: %s.", progress.step, reason := early_reason)
                    break
                if not self._time_limit.fits_another_step:
                    reason = self._run_out_of_time()
                    break
                self._open = self._open_step()
                batches = self._open.batches
                yield batches[0] if len(batches) == 1 else tuple(batches) or progress.step + 1
                self._complete_step()
        except SamplingCancelled:
            if not self._stop.signal:
                reason = self._run_out_of_time()
        except StreamEnded as ended:
            if ended.is_error or not progress.step:
                self._checkpoints.save(force=ended.is_error)
                raise UserError(f"Stopped after step {progress.step}: {ended}.") from None
            logger.info("Stopped after step %d: %s.", progress.step, reason := str(ended))
        self._finish(reason)

    def _run_out_of_time(self) -> str:
        """Note that the time limit ends the run, and return that reason. With no step done, it is an error."""
        if self._progress.step == self._first_step and not self._metrics.recoveries.counts["restarts"]:
            limit = self._config.trainer.time_limit
            raise UserError(f"trainer.time_limit={limit} leaves no time for a step. Raise it.")
        self._is_out_of_time = True
        reason = self._time_limit.reason
        logger.info("Stopped after step %d: %s. The same command goes on from there.", self._progress.step, reason)
        return reason

    def _on_stop_request(self) -> None:
        logger.info("Saving, and then stopping. Ctrl-C again stops at once.")
        self._cancel_if_stopping()

    def _cancel_if_stopping(self) -> None:
        """Cut sampling short at a signal or the time limit, unless the open step may need it to become complete."""
        can_drop_step = self._is_generating and not self._checkpoints.has_uncommitted_update()
        is_late = self._time_limit.seconds_left <= 0 and not self._open and not self._finish_reason
        if is_late or (self._stop.signal and (not self._open or can_drop_step)):
            self._is_cancelled = True
            self._stream_factory.cancel()

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Around `generate`: a signal drops the open step and ends the run, if the step has changed no model yet."""
        if not self._open:
            try:
                yield
            except SamplingCancelled:
                if self._is_out_of_time:
                    raise UserError(f"Nothing more can be generated: {self._time_limit.reason}.") from None
                raise
            return
        self._is_generating = True
        try:
            self._cancel_if_stopping()
            with suppress(SamplingCancelled):
                yield
        finally:
            self._is_generating = False
        if self._is_cancelled:
            self._resolve_open_step()
            self._finish("")

    def _open_step(self) -> _OpenStep:
        step, total_steps = self._progress.step + 1, self._inputs.total_steps
        self._checkpoints.open_step()
        temperature = compute_temperature(
            self._config.rollout, step, self._streams.estimate_last_step(step - 1, total_steps)
        )
        self._stream_factory.generate_calls.open_step(step, temperature)
        self._stream_factory.expire_prefix_caches()
        with ExitStack() as timers:
            if self._config.trainer.launcher != "local":  # A local worker needs its threads, and its tensors freed.
                num_samples = self._config.data.train_batch_size * self._config.rollout.n
                timers.enter_context(defer_garbage_collection(num_samples))
                timers.enter_context(compute_on_one_thread())
            if step in (self._config.trainer.profile_steps or ()):
                trace = self._directory.path / "profile" / f"step_{step}.json.gz"
                timers.enter_context(
                    profile_step(trace, self._metrics.spans, self._resources.pools, self._directory.write)
                )
            timers.enter_context(self._metrics.timed("step"))
            batches = self._streams.next_batches(step, total_steps)
            if self._is_cancelled:
                raise SamplingCancelled
            self._set_horizons(step)
            return _OpenStep(batches, timers.pop_all())

    def _set_horizons(self, step: int) -> None:
        """Have each model's learning rate schedule end where the run will, by the data that this step leaves."""
        last_step = self._streams.estimate_last_step(step, self._inputs.total_steps)
        for model in self._checkpoints.models.values():
            model.begin_step(step, last_step)
        if last_step < self._inputs.total_steps:
            self._metrics.record({"training/expected_steps": last_step})

    def _complete_step(self) -> None:
        """Commit the open step, validate if that is due, log the step, and save if that is due."""
        assert self._open
        done, progress = self._open, self._progress
        self._open = None
        progress.advance()
        self._streams.commit()
        self._stream_factory.update_trainer_state(self._streams.epochs_done)
        self._checkpoints.complete_step()
        self._cancel_if_stopping()
        if progress.step == self._first_step + 1:  # Until now, the settings of this command had trained nothing.
            self._directory.record_history(self._checkpoints.history)
            self._directory.record_config()

        is_last = progress.step == self._inputs.total_steps or self._streams.is_exhausted
        step_values: dict[str, Any] = {}
        samples: dict[str, list[Batch]] = {}
        generations: ValGenerations = []
        try:
            with done.timers:
                generated = self._stream_factory.generate_calls.close_step()
                samples = self._dump_samples(self._streams.name_batches(done.batches, generated))
                self._streams.end_step(done.batches, generated)  # After the dump, since its weight sync may fail.
                self._inputs.image_store.trim()
            step_values = self._step_metrics()
            self._time_limit.record_step(step_values["timing_s/step"])
            if self._validator.is_due or (self._validator.is_pending and is_last):
                with suppress(SamplingCancelled):
                    generations = self._validate()
        finally:  # The step is saved even so, and is then never run again.
            self._metrics_logger.log_step(progress.step, self._metrics.take() | step_values, samples, generations)
        self._best.update()
        self._checkpoints.save_if_due()
        if not is_last and self._on_step_end and self._on_step_end(step_values):
            self._stop.request(signal.SIGTERM)

    def _dump_samples(self, sampled: dict[str, list[Batch]]) -> dict[str, list[Batch]]:
        """Add what the step's updates made of each stream's samples, dump them, and return them."""
        trained = [batch for model in self._checkpoints.models.values() for batch in model.take_trained_batches()]
        samples = add_training_columns(sampled, trained)
        self._stream_factory.dumper.dump_batches(samples, self._progress.step)
        return samples

    def _step_metrics(self) -> dict[str, Any]:
        metrics = self._metrics.take() | self._metrics.recoveries.metrics() | self._stream_factory.take_metrics()
        workers = sum(pool.size for pool in self._resources.pools.values())
        if num_tokens := metrics.get("perf/total_num_tokens"):
            metrics["perf/throughput"] = num_tokens / metrics["timing_s/step"] / workers
        return metrics

    def _validate(self) -> ValGenerations:
        self._stream_factory.expire_prefix_caches()
        with self._time_limit.timing_validation():
            return self._validator.validate(self._streams)

    def _validate_logged_step(self) -> None:
        """Validate the last finished step, and add the scores to the line of metrics that it already has."""
        self._metrics.take()  # Of a step that was dropped.
        with suppress(SamplingCancelled):
            generations = self._validate()
            self._metrics_logger.log_step(self._progress.step, self._metrics.take(), {}, generations, amends=True)
            self._best.update()

    def _resolve_open_step(self) -> None:
        """After a `break`: complete the open step if it updated a model, and otherwise drop it."""
        if self._open and self._checkpoints.has_uncommitted_update():
            self._complete_step()
        elif self._open:
            self._open.timers.close()
            self._stream_factory.generate_calls.close_step()
            self._open = None

    def _finish(self, reason: str) -> None:
        """End the run: validate if due, save, and write `final_model`. After a signal, save and raise Interrupted."""
        step = self._progress.step
        is_stopping = self._stop.signal or self._time_limit.seconds_left <= 0
        if self._validator.is_pending and not is_stopping:
            self._validate_logged_step()
        if self._stop.signal:
            if step:
                self._checkpoints.save(force=True)
            raise Interrupted(self._stop.signal)
        self._finish_reason, self._exported = reason, self._count_updates()
        try:
            if step:
                self._checkpoints.save(force=self._is_out_of_time)
        except SaveFailed as error:  # The model alone is far smaller, and may fit.
            try:
                written = ", ".join(path.name for path in self._exporter.write_final_models(is_trained=True).values())
                outcome = f" The trained model is in {written}." if written else ""
            except SaveFailed:
                outcome = " Nor could final_model be written."
            raise SaveFailed(f"{error}{outcome}") from None
        final_models = self._exporter.write_final_models(is_trained=step > self._first_step)
        self._stop.arm(None)
        self._metrics_logger.console.show_validation_samples(
            self._progress.first_generations, self._progress.last_generations
        )
        default_metric = "validation/loss" if is_supervised(self._config.data) else "held-out score"
        log_model_paths(
            self._directory.path,
            self._checkpoints,
            final_models,
            best=self._best.score,
            default_metric=default_metric if self._inputs.val_prompts else None,
        )

    def _count_updates(self) -> dict[str, int]:
        return {name: model.num_changes for name, model in self._checkpoints.models.items() if model.spec.optim}

    def _finish_after_dataflow(self) -> None:
        """End a run whose dataflow has returned, so that none of its updates is lost in silence."""
        updated = [name for name, count in self._count_updates().items() if count != self._exported.get(name, 0)]
        if updated and (self._finish_reason or (self._checkpoints.resumed_from and not self._has_begun)):
            logger.warning("The dataflow updated the %s after its last step. No saved model has that.", updated[0])
        elif updated and not self._has_begun:
            logger.warning("The dataflow has no job.steps loop, so the run has no metrics and no checkpoints.")
            self._begin()
            self._finish("the dataflow has no loop")
        elif self._has_begun and not self._finish_reason:
            self._resolve_open_step()
            self._finish("the dataflow left its loop")

    def close(self, error: BaseException | None) -> None:
        """End the run, however the dataflow ended. `error` is what it raised, if anything."""
        with self._cleanup:
            try:
                if error is None and not self._config.trainer.val_only:
                    self._finish_after_dataflow()
            except BaseException as later:
                error = later
                raise
            finally:
                if self._has_begun:
                    self._end(error)

    def _end(self, error: BaseException | None) -> None:
        try:
            skips_save = self._finish_reason or isinstance(error, KeyboardInterrupt | SaveFailed)
            if error and not skips_save and not self._config.trainer.val_only:
                save_after_error(
                    error, self._checkpoints, self._resources.pools.values(), self._stream_factory.drop_requests
                )
        finally:
            if self._writes_run_directory:
                status = "stopped" if self._is_out_of_time else "finished"
                status, reason = describe_end(error) if error else (status, self._finish_reason or "it only validated")
                self._directory.record_end(status, self._progress.step, reason)
            self._metrics_logger.close(error)
