import logging
import os
import re
import time
from itertools import count

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from verl_like.tracking.loggers.queued import RunInfo, Tables

logger = logging.getLogger(__name__)

_TAG = "verl_like_run"


class Adapter:
    def __init__(self, run: RunInfo) -> None:
        server, home = os.environ.get("MLFLOW_TRACKING_URI"), run.directory / "mlflow"
        if not server:
            home.mkdir(exist_ok=True)
        self._client = client = MlflowClient(server or f"sqlite:///{home / 'runs.db'}")
        for number in count(1):  # A deleted experiment keeps its name, and takes no runs.
            known = client.get_experiment_by_name(name := run.project if number == 1 else f"{run.project} {number}")
            if not known or known.lifecycle_stage == "active":
                break
        if name != run.project:
            logger.warning("MLflow's experiment %s is deleted, so this run is logged in %s.", run.project, name)
        experiment = known.experiment_id if known else client.create_experiment(name, None if server else home.as_uri())
        if earlier := client.search_runs([experiment], f"tags.{_TAG} = '{run.id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:  # It refuses a changed parameter, so they are those of the first start.
            self._id = client.create_run(experiment, tags={_TAG: run.id}, run_name=run.experiment).info.run_id
            client.log_batch(self._id, params=[Param(name, str(value)[:6000]) for name, value in run.settings.items()])

    def log(self, step: int, numbers: dict[str, float], tables: Tables) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(self._id, [Metric(_allowed(name), value, now, step) for name, value in numbers.items()])
        for name, rows in tables.items():
            columns = {column: [row[column] for row in rows] for column in rows[0]}
            self._client.log_table(self._id, columns, f"{name}/step_{step}.json")

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


def _allowed(name: str) -> str:
    """A name has few characters to choose from, and must be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
