"""MetricsLogger: sends each step's metrics and samples to the console, metrics.jsonl, the loggers and the report."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from verl_like.batch import Batch
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.config import Config, settings
from verl_like.config.files.run_config import METRICS_FILE
from verl_like.errors import Interrupted, describe_error
from verl_like.job.excerpts import build_excerpts, flatten_excerpts
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.source import ValGenerations
from verl_like.tracking.console import Console
from verl_like.tracking.diagnosis import Diagnosis
from verl_like.tracking.loggers.queued import LOGGERS, QueuedLogger, RunInfo, Tables
from verl_like.tracking.metrics import read_step_records, select_scalars, to_jsonable
from verl_like.tracking.monitor import Monitor
from verl_like.tracking.recoveries import Recoveries
from verl_like.tracking.report import write_report
from verl_like.tracking.store import TrackingStore

logger = logging.getLogger(__name__)

_STEPS_BETWEEN_TABLES = 10
_MIN_SECONDS_BETWEEN_REPORTS, _MAX_REPORT_TIME_SHARE = 30, 0.01


class MetricsLogger:
    """Logs a run from `step` finished steps on. Without a directory it only prints. No failure to log ends a run."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        directory: RunDirectory | None,
        *,
        step: int,
        recoveries: Recoveries,
        monitor: Monitor | None,
    ) -> None:
        trainer = config.trainer
        self._template, self._directory, self._step = inputs.template, directory, step
        self._recoveries, self._monitor, self._diagnosis = recoveries, monitor, Diagnosis()
        self.console = Console("console" in trainer.logger, step, inputs.total_steps)
        self._loggers: list[QueuedLogger] = []
        self._failed: set[str] = set()
        self._report_due = 0.0
        if monitor:
            monitor.begin(step)
        if overlap := inputs.overlap:
            logger.log(logging.WARNING if overlap.num_trained else logging.INFO, "%s", overlap)
        if not directory:
            return
        for line in read_step_records(directory.path / METRICS_FILE):
            self._diagnosis.observe(line["step"], line)
        with self._best_effort("Starting the loggers"):
            run = RunInfo(
                id=self._tracking_store.begin(step),
                project=trainer.project_name,
                experiment=trainer.experiment_name,
                directory=directory.path,
                settings=to_jsonable(settings.as_dict(config)),
                first_step=step + 1 if step else 0,
            )
            if step < inputs.total_steps or trainer.val_only:  # Or they would show settings that trained nothing.
                self._loggers = [QueuedLogger(name, run) for name in LOGGERS if name in trainer.logger]
        if step < inputs.total_steps and not trainer.val_only:  # Or the record is of the command that trained.
            with self._best_effort("Keeping the overlap for the report"):
                self._tracking_store.set_overlap(asdict(overlap) if overlap else None)
        if others := [name for name in trainer.logger if name not in (*LOGGERS, "console", "file")]:
            logger.warning("There is no logger for %s. Every metric is in metrics.jsonl.", ", ".join(others))

    @property
    def _tracking_store(self) -> TrackingStore:
        assert self._directory
        return TrackingStore(self._directory.path)

    def log_step(
        self,
        step: int,
        metrics: dict[str, Any],
        batches: Mapping[str, Sequence[Batch]],
        generations: ValGenerations,
        amends: bool = False,
    ) -> None:
        """Log one step and its batches by stream. With `amends`, these are further metrics of the last step logged."""
        self._step = step
        metrics |= {f"logger/{each.name}/dropped": each.dropped for each in self._loggers}
        if self._directory:
            self._directory.add_metrics(step, metrics, amends)
        self.console.step(step, metrics)
        for finding in self._diagnosis.observe(step, numbers := select_scalars(metrics)):
            logger.warning("%s", finding)
        if self._monitor:
            self._monitor.observe(step, numbers)
        if self._directory:
            tables = self._keep_samples(step, batches, generations)
            for each in self._loggers:
                each.log(step, numbers, tables)
            self._keep_recoveries(step)
            if time.monotonic() >= self._report_due:
                self._write_report()

    def _keep_samples(self, step: int, batches: Mapping[str, Sequence[Batch]], generations: ValGenerations) -> Tables:
        tables: Tables = {"held_out_samples": [{"score": None} | each for each in generations]} if generations else {}
        if batches:
            with self._best_effort("Keeping samples for the report"):
                groups = [
                    group | ({"stream": name} if len(batches) > 1 else {})
                    for name, (first, *_) in batches.items()
                    for group in build_excerpts(first, self._template)
                ]
                if step == 1 or step % _STEPS_BETWEEN_TABLES == 0:
                    tables["samples"] = flatten_excerpts(groups)
                self._tracking_store.add_samples(step, groups)
        return tables

    def _keep_recoveries(self, step: int) -> None:
        with self._best_effort("Keeping recoveries for the report"):
            self._tracking_store.add_recoveries({"step": step} | each for each in self._recoveries.take_unreported())

    def _write_report(self) -> None:
        assert self._directory
        started = time.monotonic()
        with self._best_effort("Writing report.html"):
            write_report([self._directory.path], self._directory.path / "report.html")
        self._report_due = started + max(
            _MIN_SECONDS_BETWEEN_REPORTS, (time.monotonic() - started) / _MAX_REPORT_TIME_SHARE
        )

    @contextmanager
    def _best_effort(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if work not in self._failed:
                logger.warning("%s failed, and training goes on: %s", work, describe_error(error))
            self._failed.add(work)

    def close(self, error: BaseException | None) -> None:
        """Write the last report and flush the loggers. `error` is what ended the run, if anything."""
        self.console.close()
        if self._monitor:
            self._monitor.end()
        if self._directory:
            self._keep_recoveries(self._step + 1)
            self._write_report()
        is_hurried = isinstance(error, KeyboardInterrupt) and not isinstance(error, Interrupted)
        for each in self._loggers:
            each.close(error is not None and not isinstance(error, Interrupted), patience=0 if is_hurried else 1)
