"""An elastic fleet of remote inference servers (`verl-like serve`), which may join and leave during a run."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from verl_like.chat.constraints import ConstraintError
from verl_like.cluster import WorkerGroup
from verl_like.config.sections.inference import RemoteConfig
from verl_like.errors import UserError, WorkerError
from verl_like.fleet.balancer import Backend, LoadBalancer, State
from verl_like.fleet.base import Fleet, RequestDropped, WeightVersion
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.remote.server_calls import ServerCalls
from verl_like.fleet.remote.server_client import CONSTRAINT_FAILED
from verl_like.fleet.remote.server_pool import Server, ServerPool
from verl_like.fleet.speed import find_doubtful
from verl_like.fleet.weight_sync import WeightSync
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams
from verl_like.rpc.http import ServiceError

_MAX_REQUEST_FAILURES = 3
_OTHER_WEIGHTS, _BUSY, _SERVER_ERROR = 409, 429, 500  # HTTP statuses.
_WATCH_SECONDS_PER_SERVER = 1e-4  # Between two looks at all servers, so that a large pool's changes are taken together.
# A server is timed on a 32nd of the longest response, within these bounds.
_TIMED_SHARE, _MIN_TIMED_TOKENS, _MAX_TIMED_TOKENS = 32, 2, 16
_TIMED_BATCH_SIZE = 16
_MAX_TIMINGS, _MAX_DRIVER_SHARE = 3, 0.25  # A timing is repeated if the driver was busy for more than this share of it.


@dataclass
class _Member:
    """A server's place in the load balancer."""

    backend: Backend
    needs_timing: bool = True
    timing: asyncio.Task[None] | None = None
    is_busy: bool = False  # It has lately refused a request, since others' have filled it.


class RemoteFleet(Fleet):
    """Routes requests to the servers of a ServerPool, with a rate limit and failover.

    Servers may differ in speed, so each is timed on a few tokens before it gets its first group, and again after a
    weight version in which it was idle or lagged.
    """

    def __init__(self, config: RemoteConfig, spec: RolloutSpec) -> None:
        super().__init__(spec)
        self._config, self._balancer = config, LoadBalancer()
        self._pool = ServerPool(config, spec, is_needed=lambda: self._balancer.has_requests)
        self._calls = ServerCalls(self._pool.spawn)
        self._members: dict[Server, _Member] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._rate_queue, self._next_request_at = asyncio.Lock(), 0.0
        self._failures = Counter[int]()  # By the request's seed.
        self._failovers = 0
        self._timed_prompt: Sequence[int] = ()

    def connect(self, trainer: WorkerGroup, directory: Path | None) -> WeightSync:
        return self._pool.connect(trainer, directory)

    async def verify_weights(self, version: WeightVersion, probe: WeightProbe) -> None:
        """Start the uploads, without waiting. Each server takes requests again once it has passed the probe."""
        self._weight_version, self._timed_prompt = version, probe.token_ids[:1]
        members = self._members.values()
        for member, is_doubtful in zip(members, find_doubtful([each.backend.speed for each in members]), strict=True):
            member.needs_timing = is_doubtful or not member.backend.speed.latency
        self._balancer.end_period()
        self._failures.clear()
        self._pool.publish(version, probe)
        self._watcher = self._watcher or self._pool.spawn(self._watch_servers())
        self._update_members()

    def _route(
        self, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams], is_asynchronous: bool
    ) -> list[list[Generate]]:
        num_servers = len(self._pool.servers) or len(self._config.urls) or 1
        return self._balancer.route(len(prompt_lengths), sampling_params, num_servers)

    async def pause(self) -> None:
        await super().pause()
        self._balancer.drop_waiting()

    async def drop_requests(self) -> None:
        await self.pause()
        for server in self._pool.servers.values():
            for request in server.requests:
                request.cancel()

    def take_metrics(self) -> dict[str, float]:
        failovers, self._failovers = self._failovers, 0
        return self._pool.take_metrics() | {"rollout/failovers": failovers}

    async def close(self) -> None:
        """Stop the background tasks and close the connections. The servers go on."""
        await self._pool.close()

    async def _attempt(self, server: Server, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        version = self._weight_version
        await self._wait_for_turn()
        if not (version and version == self._weight_version and self._has_current_weights(server)):
            self._update_member(server)
            raise RequestDropped
        try:
            if generation := await self._calls.generate(server, version, prompt_ids, params):
                return generation
        except ServiceError as error:
            if error.status == CONSTRAINT_FAILED:  # No server could do better, and this one is healthy.
                raise ConstraintError(f"{server.client.url} refuses a request: {error}") from None
            self._handle_error(error, server, params.seed)
        self._update_member(server)
        self._failovers += 1
        raise RequestDropped

    async def _wait_for_turn(self) -> None:
        if max_rate := self._config.max_rate:
            async with self._rate_queue:
                await asyncio.sleep(self._next_request_at - time.monotonic())
                self._next_request_at = time.monotonic() + 1 / max_rate

    def _handle_error(self, error: ServiceError, server: Server, seed: int) -> None:
        if error.status == _OTHER_WEIGHTS:  # It has restarted, or another run has used it.
            self._pool.resync(server)
        elif error.status == _BUSY:
            if (member := self._members.get(server)) and not member.is_busy:
                member.is_busy = True
                self._pool.spawn(self._try_again_later(server, member))
        else:
            if error.status and error.status <= _SERVER_ERROR:
                self._failures[seed] += 1
                if self._failures[seed] >= _MAX_REQUEST_FAILURES:  # Then it is the request, and not the server.
                    raise WorkerError(
                        f"A request has failed {_MAX_REQUEST_FAILURES} times, last on {server.client.url}: {error}"
                    )
            server.mark_down(str(error))

    async def _try_again_later(self, server: Server, member: _Member) -> None:
        await asyncio.sleep(self._config.check_interval / 5)
        member.is_busy = False
        self._update_member(server)

    def _has_current_weights(self, server: Server) -> bool:
        is_current = self._weight_version is not None and server.weight_version == self._weight_version
        return is_current and server.is_up and server.is_listed

    async def _watch_servers(self) -> None:
        while True:
            await self._pool.changed.wait()
            self._pool.changed.clear()
            self._update_members()
            await asyncio.sleep(_WATCH_SECONDS_PER_SERVER * len(self._members))

    def _update_members(self) -> None:
        """Tell the balancer of the servers that have come, gone or changed."""
        try:
            self._pool.ready(self._weight_version)
        except (UserError, WorkerError) as error:
            self._balancer.set_error(error)
        else:
            self._balancer.set_error(None)
        for server in self._pool.servers.values():
            if server not in self._members:
                limit = self._config.max_concurrent
                self._members[server] = _Member(Backend(partial(self._attempt, server), limit, limit))
        for server in list(self._members):
            self._update_member(server)
            if self._pool.servers.get(server.client.url) is not server:
                del self._members[server]
        if any(member.timing for member in self._members.values()):
            self._balancer.replan()

    def _update_member(self, server: Server) -> None:
        if not (member := self._members.get(server)):
            return
        state: State = "expected"
        if member.is_busy or not (server.is_up and server.is_listed):
            state = "gone"
        elif self._has_current_weights(server) and not member.timing:
            if member.needs_timing and len(self._members) > 1:
                member.timing = self._pool.spawn(self._time_server(server, member))
            else:
                state, member.needs_timing = "ready", False
        member.backend.max_num_seqs = min(
            server.max_num_seqs or self._config.max_concurrent, self._config.max_concurrent
        )
        self._balancer.set_state(member.backend, state)

    async def _time_server(self, server: Server, member: _Member) -> None:
        """Time one request, a batch, and one again. If that fails, the server's first real request will show why."""
        speed, config = member.backend.speed, self._config
        batch_size = 1 if config.max_rate else min(_TIMED_BATCH_SIZE, config.max_concurrent)
        with suppress(ServiceError):
            if latency := await self._time_batch(server, 1):
                speed.set_latency(latency)
                self._pool.changed.set()  # Groups may have been kept for it that it is too slow for.
                if batch_size > 1 and (batch_latency := await self._time_batch(server, batch_size)):
                    # A first request may be slow for other reasons, which would hide what the batch adds.
                    speed.set_latency(min(latency, batch_latency, await self._time_batch(server, 1) or latency))
                    speed.set_batch_latency(batch_latency, batch_size)
        member.needs_timing, member.timing = False, None
        self._pool.changed.set()

    async def _time_batch(self, server: Server, batch_size: int) -> float | None:
        """The seconds for each token of so many short requests at once, unless they are cut short."""
        wanted = min(max(self._balancer.lengths.max_tokens // _TIMED_SHARE, _MIN_TIMED_TOKENS), _MAX_TIMED_TOKENS)
        params = SamplingParams(max_tokens=min(wanted, self.spec.max_model_len - 1))
        loop, timings = asyncio.get_running_loop(), list[float]()
        while len(timings) < _MAX_TIMINGS and (version := server.weight_version):
            await self._wait_for_turn()
            started, cpu_at_start = loop.time(), time.thread_time()
            requests = (self._calls.generate(server, version, self._timed_prompt, params) for _ in range(batch_size))
            if not all(each and each.finish_reason != "abort" for each in await asyncio.gather(*requests)):
                break
            timings.append(loop.time() - started)
            if time.thread_time() - cpu_at_start < _MAX_DRIVER_SHARE * timings[-1]:
                break
        return min(timings) / params.max_tokens if timings else None
