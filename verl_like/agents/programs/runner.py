"""The controller's side of a program: it runs each episode in a worker process, against the gateway."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.gateway.runner import GatewayRunner
from verl_like.agents.gateway.server import Endpoint, Gateway
from verl_like.agents.processes import Worker, WorkerPool
from verl_like.agents.programs.spec import ProgramSpec
from verl_like.agents.replies import to_openai_message
from verl_like.rpc.children import ChildFailed, ChildProcess
from verl_like.tracking.recoveries import Recoveries


class ProgramRunner(GatewayRunner):
    """Runs the episodes of one program."""

    def __init__(self, name: str, spec: ProgramSpec, gateway: Gateway, logs: Path, recoveries: Recoveries) -> None:
        self._name, self._log = name, logs / f"{name}.log"
        workers = WorkerPool(
            f"the program {name}",
            partial(ChildProcess, f"{__package__}.process"),
            (f"rollout.agent.programs.{name}", spec),
            num_workers=spec.count_workers(),
            log=self._log,
            recoveries=recoveries,
        )
        max_concurrent = spec.count_concurrent_episodes()
        super().__init__(gateway, workers, metric_prefix=f"program/{name}", max_concurrent=max_concurrent)

    async def _try_episode(self, conversation: Conversation, worker: Worker) -> None:
        row, calls = conversation.row, []

        def call_program(endpoint: Endpoint) -> asyncio.Future[Any]:
            task = {
                "messages": list(map(to_openai_message, row.messages)),
                "ground_truth": row.ground_truth,
                "extra_info": dict(row.extra_info),
                "seed": conversation.seed % 2**31,  # NumPy's and many servers' seeds have 32 bits.
            }
            calls.append(worker.child.call("run", vars(endpoint) | task))
            return calls[0]

        try:
            conversation.score = await self._gateway.run_episode(conversation, call_program)
        except ChildFailed as error:
            conversation.fail(f"The program {self._name}, whose output is in {self._log}, failed:\n{error}")
        if calls[0].cancelled():
            await worker.retire()
