"""A run on a host. Its dataflow is an ordinary loop, so it has a thread, which runs only in its turn."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.dataflows import Dataflow
from verl_like.errors import Interrupted
from verl_like.job import Job
from verl_like.job.resources import ClusterResources
from verl_like.tracking.console import CURRENT_RUN_NAME
from verl_like.tracking.recoveries import Recoveries


class Guest:
    def __init__(
        self, directory: Path, config: Config, dataflow: Dataflow, resources: ClusterResources, recoveries: Recoveries
    ) -> None:
        self.directory, self._config, self._dataflow, self._resources = directory, config, dataflow, resources
        self._recoveries = recoveries
        self.has_ended, self.useless_steps = False, 0
        self.error: BaseException | None = None
        self._wish: bool | BaseException = False
        self._its_turn, self._turn_is_over = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def take_turn(self) -> None:
        """Returns after a step, or its end."""
        if self._thread.ident is None:
            self._thread.start()
        self._its_turn.release()
        self._turn_is_over.acquire()

    def leave(self, error: BaseException | None = None) -> None:
        """Save and end. With an error, it ends by that, and saves nothing."""
        self._wish = error or True
        while not self.has_ended and self._thread.ident is not None:
            self.take_turn()

    def _run(self) -> None:
        CURRENT_RUN_NAME.set(self.directory.name)
        self._its_turn.acquire()
        try:
            with Job(
                self._config, recoveries=self._recoveries, resources=self._resources, on_step_end=self._on_step_end
            ) as job:
                self._dataflow(job)
        except Interrupted:
            pass
        except BaseException as error:  # Whatever one run does, the others go on.
            self.error = error
        self.has_ended = True
        self._turn_is_over.release()

    def _on_step_end(self, metrics: Mapping[str, Any]) -> bool:
        norms = [value for name, value in metrics.items() if name.endswith("/grad_norm")]
        self.useless_steps = 0 if any(norms) else self.useless_steps + 1
        self._turn_is_over.release()
        self._its_turn.acquire()
        if isinstance(self._wish, BaseException):
            raise self._wish
        return self._wish
