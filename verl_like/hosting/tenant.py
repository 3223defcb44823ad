"""A tenant: one LoRA run on a host, which the host advances one step at a time."""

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


class Tenant:
    """One run on the host's shared resources.

    Its dataflow is an ordinary loop, so it has a thread of its own, which is used as a coroutine: the thread runs only
    while the host waits in `step`.
    """

    def __init__(
        self,
        directory: Path,
        config: Config,
        dataflow: Dataflow,
        *,
        resources: ClusterResources,
        recoveries: Recoveries,
    ) -> None:
        self.directory = directory
        self._config = config
        self._dataflow = dataflow
        self._resources = resources
        self._recoveries = recoveries
        self._has_ended = False
        self._error: BaseException | None = None
        self._num_zero_grad_steps = 0
        # What the host wants at the end of the current step.
        self._should_stop = False
        self._abort_error: BaseException | None = None
        self._step_may_begin = threading.Semaphore(0)
        self._step_has_ended = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def has_ended(self) -> bool:
        """Whether the run has finished, failed or been stopped."""
        return self._has_ended

    @property
    def error(self) -> BaseException | None:
        """The error with which the run ended, if any."""
        return self._error

    @property
    def num_zero_grad_steps(self) -> int:
        """How many of the latest steps in a row gave no gradient."""
        return self._num_zero_grad_steps

    def step(self) -> None:
        """Let the run go on until it has completed one more step, or has ended."""
        if self._thread.ident is None:
            self._thread.start()
        self._step_may_begin.release()
        self._step_has_ended.acquire()

    def stop(self, reason: BaseException | None = None) -> None:
        """Have the run save and end. `reason` becomes its `error`, unless it fails with one of its own."""
        self._should_stop = True
        self._run_to_end()
        self._error = self._error or reason

    def abort(self, error: BaseException) -> None:
        """End the run by raising `error` in its training loop. After a lost worker, it saves nothing."""
        self._abort_error = error
        self._run_to_end()

    def _run_to_end(self) -> None:
        if self._thread.ident is None:  # It never began.
            self._has_ended = True
        while not self._has_ended:
            self.step()

    def _run(self) -> None:
        CURRENT_RUN_NAME.set(self.directory.name)
        self._step_may_begin.acquire()
        try:
            with Job(
                self._config, recoveries=self._recoveries, resources=self._resources, on_step_end=self._on_step_end
            ) as job:
                self._dataflow(job)
        except Interrupted:
            pass
        except BaseException as error:  # Whatever one run does, the others go on.
            self._error = error
        self._has_ended = True
        self._step_has_ended.release()

    def _on_step_end(self, metrics: Mapping[str, Any]) -> bool:
        """On the run's thread: hand control to the host until the next `step`, and return whether to stop."""
        grad_norms = [value for name, value in metrics.items() if name.endswith("/grad_norm")]
        self._num_zero_grad_steps = 0 if any(grad_norms) else self._num_zero_grad_steps + 1
        self._step_has_ended.release()
        self._step_may_begin.acquire()
        if self._abort_error:
            raise self._abort_error
        return self._should_stop
