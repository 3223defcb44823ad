"""The base of the agents that run in worker processes, and reach the policy through the gateway."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import partial

from verl_like.agents.conversation import Conversation
from verl_like.agents.gateway.server import Gateway
from verl_like.agents.processes import Worker, WorkerPool


class GatewayRunner(ABC):
    """Runs one agent's episodes. Those beyond `max_concurrent` wait, which is not their time."""

    def __init__(
        self, gateway: Gateway, workers: WorkerPool, *, metric_prefix: str, max_concurrent: int | None
    ) -> None:
        self._gateway, self._workers = gateway, workers
        self._metric_prefix = metric_prefix
        self._places = asyncio.Semaphore(max_concurrent) if max_concurrent else nullcontext()

    async def __call__(self, conversation: Conversation) -> None:
        """Run one episode, and record its reward or its failure."""
        async with self._places:
            await self._workers.run_episode(conversation, partial(self._try_episode, conversation))
        conversation.count_timeout()
        conversation.count_outcome(self._metric_prefix)

    def close(self) -> None:
        """Stop the processes."""
        self._workers.close()

    @abstractmethod
    async def _try_episode(self, conversation: Conversation, worker: Worker) -> None:
        """Run the episode in this process. Raises ChildLost if it must run again in another."""
