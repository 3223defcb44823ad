"""Running a dataflow again when a worker is lost."""

from collections.abc import Callable
from contextlib import closing, nullcontext

from verl_like.config import Config
from verl_like.errors import WorkerLost
from verl_like.job.job import Job
from verl_like.tracking.monitor import Monitor
from verl_like.tracking.recoveries import Recoveries


def run_with_restarts(config: Config, dataflow: Callable[[Job], None], own_dataflow: str | None = None) -> None:
    """Each time from the last checkpoint. A new checkpoint renews the restarts that are left."""
    recoveries, failures, reached = Recoveries(), 0, -1
    settings = config.trainer.monitor
    with nullcontext() if settings.port is None else closing(Monitor(settings)) as monitor:
        while True:
            try:
                with Job(config, recoveries, monitor=monitor, own_dataflow=own_dataflow) as job:
                    dataflow(job)
                return
            except WorkerLost as error:
                failures, reached = 1 if recoveries.saved_step > reached else failures + 1, recoveries.saved_step
                if failures > config.trainer.max_restarts:
                    raise
                tries = f"{failures} of trainer.max_restarts={config.trainer.max_restarts}"
                recoveries.note("restarts", str(error), f"Restarting from the last checkpoint ({tries})")
