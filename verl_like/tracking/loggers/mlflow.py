"""The MLflow logger."""

import logging
import os
import re
import time
from itertools import count

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from verl_like.tracking.loggers.queued import Logger, RunInfo, Tables

logger = logging.getLogger(__name__)

_RUN_ID_TAG = "verl_like_run"
# MLflow's limits.
_MAX_PARAM_LENGTH = 6000
_MAX_NAME_LENGTH = 250


class MlflowLogger(Logger):
    """A logger to the server at MLFLOW_TRACKING_URI, or without one, to a SQLite database in the run directory."""

    def __init__(self, run: RunInfo) -> None:
        if server := os.environ.get("MLFLOW_TRACKING_URI"):
            self._client = MlflowClient(server)
            artifact_location = None
        else:
            local_dir = run.directory / "mlflow"
            local_dir.mkdir(exist_ok=True)
            self._client = MlflowClient(f"sqlite:///{local_dir / 'runs.db'}")
            artifact_location = local_dir.as_uri()
        experiment_id = self._find_or_create_experiment(run.project, artifact_location)
        self._run_id = self._find_or_create_run(experiment_id, run)

    def _find_or_create_experiment(self, project: str, artifact_location: str | None) -> str:
        for number in count(1):  # A deleted experiment keeps its name, but takes no new runs.
            name = project if number == 1 else f"{project} {number}"
            experiment = self._client.get_experiment_by_name(name)
            if not experiment or experiment.lifecycle_stage == "active":
                break
        if name != project:
            logger.warning("MLflow's experiment %s is deleted, so this run is logged in %s.", project, name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name, artifact_location)

    def _find_or_create_run(self, experiment_id: str, run: RunInfo) -> str:
        if earlier := self._client.search_runs([experiment_id], f"tags.{_RUN_ID_TAG} = '{run.id}'"):
            run_id = earlier[0].info.run_id
            self._client.update_run(run_id, "RUNNING")
            return run_id
        run_id = self._client.create_run(experiment_id, tags={_RUN_ID_TAG: run.id}, run_name=run.experiment).info.run_id
        # MLflow refuses to change a parameter, so a resumed run keeps those of its first start.
        params = [Param(name, str(value)[:_MAX_PARAM_LENGTH]) for name, value in run.settings.items()]
        self._client.log_batch(run_id, params=params)
        return run_id

    def log(self, step: int, scalars: dict[str, float], tables: Tables) -> None:
        timestamp_ms = int(time.time() * 1000)
        metrics = [Metric(_sanitize_metric_name(name), value, timestamp_ms, step) for name, value in scalars.items()]
        self._client.log_batch(self._run_id, metrics)
        for name, rows in tables.items():
            columns = {column: [row[column] for row in rows] for column in rows[0]}
            self._client.log_table(self._run_id, columns, f"{name}/step_{step}.json")

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._run_id, "FAILED" if has_failed else "FINISHED")


def _sanitize_metric_name(name: str) -> str:
    """Rewrite a name for MLflow, which allows few characters, and requires a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:_MAX_NAME_LENGTH]
