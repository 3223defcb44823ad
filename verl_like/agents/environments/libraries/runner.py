"""The controller's side of a library's environment: it runs each episode in a worker process, against the gateway."""

import asyncio
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.libraries.adapter import EnvironmentHung
from verl_like.agents.environments.libraries.spec import TASK_KEY, LibraryEnvironment
from verl_like.agents.gateway.runner import GatewayRunner
from verl_like.agents.gateway.server import Endpoint, Gateway
from verl_like.agents.processes import Worker, WorkerPool
from verl_like.config.secrets import sanitize_text
from verl_like.rpc.children import ChildFailed
from verl_like.tracking.recoveries import Recoveries


class LibraryRunner(GatewayRunner):
    """Runs the episodes of one environment."""

    def __init__(
        self, name: str, environment: LibraryEnvironment, gateway: Gateway, logs: Path, recoveries: Recoveries
    ) -> None:
        self._name, self._log = name, logs / f"{name}.log"
        workers = WorkerPool(
            f"the environment {name}",
            environment.spawn,
            (environment.settings,),
            num_workers=environment.spec.num_workers,
            log=self._log,
            recoveries=recoveries,
        )
        super().__init__(gateway, workers, metric_prefix=f"env/{name}", max_concurrent=environment.max_concurrent)

    async def _try_episode(self, conversation: Conversation, worker: Worker) -> None:
        task, calls = conversation.row.extra_info[TASK_KEY], []

        def call_environment(endpoint: Endpoint) -> asyncio.Future[Any]:
            calls.append(worker.child.call("run_episode", task, endpoint.base_url, endpoint.api_key))
            return calls[0]

        try:
            score = await self._gateway.run_episode(conversation, call_environment)
            if score.is_absent:  # The gateway excuses an agent that fails at a limit, but these go on to score.
                raise ChildFailed("it kept calling the model past the episode's limits")
        except ChildFailed as error:
            cause = error if calls[0].cancelled() else calls[0].exception() or error
            self._log_failure(cause)
            conversation.fail(f"{cause}\nin the environment {self._name}")
            if calls[0].cancelled() or isinstance(cause, EnvironmentHung):
                await worker.retire()
            return
        conversation.add_reward("environment", score.value)
        metrics = {name: value for name, value in score.info.items() if math.isfinite(value)}
        conversation.record_metrics(self._metric_prefix, metrics | {"reward": score.value})

    def _log_failure(self, error: BaseException) -> None:
        with suppress(OSError), self._log.open("a") as log:
            print(sanitize_text("\n".join(getattr(error, "__notes__", [str(error)]))), file=log)
