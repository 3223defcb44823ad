"""An elastic fleet of remote inference servers (`verl-like serve`), which may join and leave during a run."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from verl_like.cluster import WorkerGroup
from verl_like.config.sections.inference import RemoteConfig
from verl_like.errors import ConfigError, WorkerError
from verl_like.fleet.base import Fleet, RequestDropped, WeightVersion
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.remote_sync import FileWeightSync
from verl_like.fleet.server_client import ServerClient, resolve_servers
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams
from verl_like.rpc.http import ServiceError

logger = logging.getLogger(__name__)

_RETRY_REFUSED_SECONDS = _REMINDER_SECONDS = 60.0
_MAX_MISSED_CHECKS, _MAX_REQUEST_FAILURES = 2, 3
_OTHER_WEIGHTS, _BUSY, _SERVER_ERROR = 409, 429, 500  # HTTP statuses.


@dataclass(eq=False)
class _Server:
    """What the fleet knows of one server."""

    client: ServerClient
    is_listed: bool = True
    is_up: bool = False
    missed_checks: int = 0
    weight_version: WeightVersion | None = None  # Of the weights that have passed the probe there.
    status: str = "it has not answered yet"
    refused_at: float = -math.inf
    checking: asyncio.Task[None] | None = None
    updating: asyncio.Task[None] | None = None
    requests: set[asyncio.Task[Generation]] = field(default_factory=set)

    @property
    def is_refused(self) -> bool:
        """Whether it was lately found unfit for this run, and is not to be tried again yet."""
        return time.monotonic() - self.refused_at < _RETRY_REFUSED_SECONDS

    def mark_up(self) -> None:
        """Record a health check that passed."""
        if not self.is_up:
            logger.info("The server %s joins", self.client.url)
        self.is_up, self.missed_checks = True, 0

    def mark_down(self, cause: str, warn: bool = True) -> None:
        """Stop using the server. Its requests are cancelled, and so fail over."""
        if self.is_up and warn:
            logger.warning("The server %s is lost: %s. Its requests go to the others.", self.client.url, cause)
        self.is_up, self.weight_version, self.status = False, None, cause
        for task in filter(None, (*self.requests, self.updating)):
            task.cancel()

    def miss_check(self, timeout: float) -> None:
        """Record a health check that timed out. One alone may be the fault of this process, which was busy."""
        self.missed_checks += 1
        if self.missed_checks >= _MAX_MISSED_CHECKS:
            self.mark_down(f"it has not answered within rollout.remote.timeout={timeout:g} s")

    def refuse(self, cause: str) -> None:
        """Stop using a server that answers, but is unfit for this run."""
        if not self.is_refused:
            logger.warning("The server %s is not used: %s", self.client.url, cause)
        self.mark_down(cause, warn=False)
        self.refused_at = time.monotonic()


@dataclass
class _GroupRoute:
    """The sticky route of a group: its samples keep to one server, which prefills their prompt once."""

    server: _Server | None = None
    failures: dict[int, int] = field(default_factory=dict)  # By seed.


class RemoteFleet(Fleet):
    """Servers found by URL or DNS, with health checks, weight uploads, rate limits and failover."""

    def __init__(self, config: RemoteConfig, spec: RolloutSpec) -> None:
        super().__init__(spec)
        self._config, self._token = config, os.environ.get(config.api_key_env, "").strip()
        self._servers: dict[str, _Server] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._queue, self._changed = asyncio.Lock(), asyncio.Event()  # Only the queue's head watches for a change.
        self._next_request_at, self._reminded_at, self._has_served = 0.0, -math.inf, False
        self._failovers, self._is_discovering = 0, False
        self._directory: Path
        self._probe: WeightProbe

    def connect(self, trainer: WorkerGroup, directory: Path | None) -> FileWeightSync:
        assert directory
        return FileWeightSync(trainer, self.spec, directory, self._on_new_folder)

    def _on_new_folder(self, directory: Path) -> None:
        self._directory = directory
        for server in self._servers.values():
            if server.updating:
                server.updating.cancel()

    async def verify_weights(self, version: WeightVersion, probe: WeightProbe) -> None:
        """Start the uploads, without waiting. Each server takes requests again once it has passed the probe."""
        self._weight_version, self._probe = version, probe
        if not self._is_discovering:
            self._is_discovering = True
            self._spawn(self._discover_and_check())
        for server in self._servers.values():
            self._sync_if_stale(server)
        self._changed.set()

    def _route(self, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams]) -> list[list[Generate]]:
        return [[partial(self._attempt, _GroupRoute())] * len(sampling_params) for _ in prompt_lengths]

    async def drop_requests(self) -> None:
        await self.pause()
        for server in self._servers.values():
            for request in server.requests:
                request.cancel()

    def take_metrics(self) -> dict[str, float]:
        failovers, self._failovers = self._failovers, 0
        usable = sum(server.is_up and server.is_listed for server in self._servers.values())
        return {"rollout/servers": usable, "rollout/failovers": failovers}

    async def close(self) -> None:
        """Stop the background tasks and close the connections. The servers go on."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for server in self._servers.values():
            await server.client.close()

    async def _attempt(self, group: _GroupRoute, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        owner = self._weight_version and self._weight_version.owner
        async with self._queue:
            await asyncio.sleep(self._next_request_at - time.monotonic())
            group.server = server = await self._choose_server(group.server, owner)
            self._next_request_at = time.monotonic() + 1 / (self._config.max_rate or math.inf)
            assert server.weight_version
            server.requests.add(
                request := self._spawn(server.client.generate(server.weight_version, prompt_ids, params))
            )
        try:
            await asyncio.wait([request])
        finally:
            request.cancel()
            server.requests.discard(request)
            self._changed.set()
        if not request.cancelled():
            try:
                return request.result()
            except ServiceError as error:
                await self._handle_error(error, server, group, params.seed)
        self._failovers += 1
        raise RequestDropped

    async def _choose_server(self, preferred: _Server | None, owner: str | None) -> _Server:
        while True:
            if self._weight_version and self._weight_version.owner != owner:  # Another run has the servers now.
                raise RequestDropped
            listed = [server for server in self._servers.values() if server.is_listed]
            ready = [
                server
                for server in listed
                if server.is_up and self._weight_version and server.weight_version == self._weight_version
            ]
            if free := [server for server in ready if len(server.requests) < self._config.max_concurrent]:
                return preferred if preferred in free else min(free, key=lambda server: len(server.requests))
            if listed and not self._has_served and all(server.is_refused for server in listed):
                raise ConfigError(f"No server of rollout.remote can be used. {self._describe_servers()}")
            self._changed.clear()
            await self._changed.wait()

    async def _handle_error(self, error: ServiceError, server: _Server, group: _GroupRoute, seed: int) -> None:
        if error.status == _OTHER_WEIGHTS:  # It has restarted, or another run has used it.
            server.weight_version = None
            self._sync_if_stale(server)
        elif error.status == _BUSY:
            group.server = None
            await asyncio.sleep(self._config.check_interval / 5)
        else:
            if error.status and error.status <= _SERVER_ERROR:
                group.failures[seed] = group.failures.get(seed, 0) + 1
                if group.failures[seed] >= _MAX_REQUEST_FAILURES:  # Then it is the request, and not the server.
                    raise WorkerError(
                        f"A request has failed {_MAX_REQUEST_FAILURES} times, last on {server.client.url}: {error}"
                    )
            server.mark_down(str(error))

    def _refuse(self, server: _Server, cause: str) -> None:
        server.refuse(cause)
        self._changed.set()

    def _drop_server(self, server: _Server, error: ServiceError) -> None:
        """A 4xx status means that the server is unfit, and any other failure that it is down."""
        if error.status and error.status < _SERVER_ERROR:
            self._refuse(server, str(error))
        else:
            server.mark_down(str(error))

    async def _discover_and_check(self) -> None:
        listed = set(self._config.urls)
        while True:
            try:
                listed = set(self._config.urls) | (
                    await resolve_servers(self._config) if self._config.dns_name else set()
                )
            except OSError as error:
                logger.warning("%s cannot be resolved (%r), so the servers stay.", self._config.dns_name, error)
            for url in sorted(listed - self._servers.keys()):
                self._servers[url] = _Server(ServerClient(url, self._token, self._config.timeout))
            for url, server in list(self._servers.items()):
                server.is_listed = url in listed
                if not server.is_listed and not server.requests:  # One that leaves finishes what it has.
                    self._servers.pop(url).mark_down("it has left", warn=False)
                    await server.client.close()
                elif not server.is_refused and (server.checking is None or server.checking.done()):
                    server.checking = self._spawn(self._health_check(server))
            await asyncio.sleep(self._config.check_interval)
            if any(server.is_up and server.is_listed for server in self._servers.values()):
                self._reminded_at = -math.inf
            elif self._queue.locked() and time.monotonic() - self._reminded_at > _REMINDER_SECONDS:
                self._reminded_at = time.monotonic()
                logger.warning("There is no server to generate, so the run waits for one. %s", self._describe_servers())

    async def _health_check(self, server: _Server) -> None:
        try:
            info = await asyncio.wait_for(server.client.info(), self._config.timeout)
        except TimeoutError:
            server.miss_check(self._config.timeout)
        except ServiceError as error:
            self._drop_server(server, error)
        else:
            if info["max_length"] < (longest := self.spec.max_model_len):
                return self._refuse(server, f"it takes {info['max_length']} tokens. Set serve.max_length={longest}.")
            server.mark_up()
            self._sync_if_stale(server)
            self._changed.set()

    def _sync_if_stale(self, server: _Server) -> None:
        is_updating = server.updating and not server.updating.done() and not server.updating.cancelling()
        if server.is_up and self._weight_version and server.weight_version != self._weight_version and not is_updating:
            server.updating = self._spawn(
                self._upload_weights(server, self._directory, self._weight_version, self._probe)
            )

    async def _upload_weights(
        self, server: _Server, directory: Path, version: WeightVersion, probe: WeightProbe
    ) -> None:
        try:
            reply = await server.client.upload_weights(directory, version, probe.token_ids)
        except ServiceError as error:
            return self._drop_server(server, error)
        for log_probs in reply["probe"]:
            if mismatch := probe.mismatch(log_probs, reply["dtype"]):
                return self._refuse(server, f"it {mismatch}")
        server.weight_version, self._has_served = version, True
        self._changed.set()

    def _describe_servers(self) -> str:
        causes = [f"{url}: {server.status.rstrip('.')}." for url, server in self._servers.items() if server.is_listed]
        return " ".join(causes[:3]) or f"{self._config.dns_name} has no address."

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
