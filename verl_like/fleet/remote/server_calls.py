"""Requests to remote servers. A group's samples share one HTTP call, since each call is costly for the driver."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from verl_like.fleet.base import WeightVersion
from verl_like.fleet.remote.server_client import MAX_SEEDS_PER_CALL
from verl_like.fleet.remote.server_pool import Server
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rpc.http import ServiceError


@dataclass
class _Call:
    """Requests that differ only in their seeds."""

    prompt_ids: Sequence[int]
    params: SamplingParams
    seeds: list[int] = field(default_factory=list)
    replies: list[asyncio.Future[Generation | None]] = field(default_factory=list)
    task: asyncio.Task[None] = field(init=False)


class ServerCalls:
    """Joins a group's requests that are made in one iteration of the event loop. Each gets its reply as it ends.

    `spawn` starts a call's task, which is among the server's `requests` while it runs.
    """

    def __init__(self, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        self._spawn = spawn
        self._unsent: dict[Hashable, _Call] = {}

    async def generate(
        self, server: Server, version: WeightVersion, prompt_ids: Sequence[int], params: SamplingParams
    ) -> Generation | None:
        """Make one attempt at a request. Returns None if its call was cancelled, or raises ServiceError."""
        # A server that does not tell its batch size is of a release that takes one seed a call.
        seed = None if server.max_num_seqs else params.seed
        key = (server, version, id(prompt_ids), *(vars(params) | {"seed": seed, "hints": id(params.hints)}).values())
        call = self._unsent.get(key)
        if call is None or seed is not None or len(call.seeds) == MAX_SEEDS_PER_CALL:
            call = self._unsent[key] = _Call(prompt_ids, params)
            call.task = self._spawn(self._send(server, version, key, call))
            call.task.add_done_callback(partial(self._end, server, key, call))
            server.requests.add(call.task)
        call.seeds.append(params.seed)
        call.replies.append(reply := asyncio.get_running_loop().create_future())
        try:
            return await reply
        except asyncio.CancelledError:
            if all(each.done() for each in call.replies):  # Closing the connection aborts the requests on the server.
                self._close(key, call)
                call.task.cancel()
            raise

    async def _send(self, server: Server, version: WeightVersion, key: Hashable, call: _Call) -> None:
        self._close(key, call)
        if len(call.seeds) == 1:
            return _resolve(call, 0, await server.client.generate(version, call.prompt_ids, call.params))
        await server.client.generate_group(version, call.prompt_ids, call.params, call.seeds, partial(_resolve, call))

    def _close(self, key: Hashable, call: _Call) -> None:
        """Let no further request join a call."""
        if self._unsent.get(key) is call:
            del self._unsent[key]

    def _end(self, server: Server, key: Hashable, call: _Call, task: asyncio.Task[None]) -> None:
        """Answer the requests that have no reply yet, as the call ended."""
        self._close(key, call)
        server.requests.discard(task)
        outcome = None if task.cancelled() else task.exception() or ServiceError("its reply ended early")
        for index in range(len(call.replies)):
            _resolve(call, index, outcome)


def _resolve(call: _Call, index: int, outcome: Generation | BaseException | None) -> None:
    if (reply := call.replies[index]).done():
        return
    if isinstance(outcome, BaseException):
        reply.set_exception(outcome)
    else:
        reply.set_result(outcome)
