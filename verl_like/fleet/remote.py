"""An elastic pool: engines behind `verl-like serve`, which may come and go."""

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
from verl_like.config.sections.serving import RemoteConfig
from verl_like.errors import ConfigError, WorkerError
from verl_like.fleet.base import Dropped, Engines, Probe, Stamp
from verl_like.fleet.server_client import ServerLink, resolve
from verl_like.fleet.weight_sync import WeightDrop
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.requests import Generate, Generation, SamplingParams
from verl_like.rpc.http import ServiceError

logger = logging.getLogger(__name__)

_SECONDS_TO_REMIND, _MOST_MISSES, _MOST_FAULTS = 60.0, 2, 3
_OTHER_WEIGHTS, _BUSY, _FAULT = 409, 429, 500


@dataclass(eq=False)
class _Server:
    link: ServerLink
    is_listed: bool = True
    is_up: bool = False
    misses: int = 0
    stamp: Stamp | None = None  # Of the weights that have passed the probe there.
    trouble: str = "it has not answered yet"
    refused_at: float = -math.inf
    checking: asyncio.Task[None] | None = None
    updating: asyncio.Task[None] | None = None
    requests: set[asyncio.Task[Generation]] = field(default_factory=set)

    @property
    def is_refused(self) -> bool:
        return time.monotonic() - self.refused_at < _SECONDS_TO_REMIND


@dataclass
class _Group:
    """Its samples keep to one server, which computes their prompt once."""

    server: _Server | None = None
    faults: dict[int, int] = field(default_factory=dict)  # By seed.


class Servers(Engines):
    def __init__(self, config: RemoteConfig, spec: RolloutSpec) -> None:
        super().__init__(spec)
        self._config, self._token = config, os.environ.get(config.api_key_env, "").strip()
        self._servers: dict[str, _Server] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._queue, self._changed = asyncio.Lock(), asyncio.Event()  # Only the queue's head watches for a change.
        self._next_request_at, self._reminded_at, self._has_served = 0.0, -math.inf, False
        self._failovers, self._watching = 0, False
        self._directory: Path
        self._probe: Probe

    def link(self, source: WorkerGroup, files: Path | None) -> WeightDrop:
        assert files
        return WeightDrop(source, self.spec, files, self._replace_files)

    def _replace_files(self, directory: Path) -> None:
        self._directory = directory
        for server in self._servers.values():
            if server.updating:
                server.updating.cancel()

    async def accept(self, stamp: Stamp, probe: Probe) -> None:
        """It does not wait for the servers. Each takes requests again as soon as it has the weights."""
        self.stamp, self._probe = stamp, probe
        if not self._watching:
            self._watching = True
            self._spawn(self._watch())
        for server in self._servers.values():
            self._bring_up_to_date(server)
        self._changed.set()

    def assign(self, prompt_lengths: Sequence[int], samples: Sequence[SamplingParams]) -> list[list[Generate]]:
        return [[partial(self._attempt, _Group())] * len(samples) for _ in prompt_lengths]

    async def abandon(self) -> None:
        await self.pause()
        for server in self._servers.values():
            for request in server.requests:
                request.cancel()

    def take_metrics(self) -> dict[str, float]:
        failovers, self._failovers = self._failovers, 0
        usable = sum(server.is_up and server.is_listed for server in self._servers.values())
        return {"rollout/servers": usable, "rollout/failovers": failovers}

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for server in self._servers.values():
            await server.link.close()

    async def _attempt(self, group: _Group, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        owner = self.stamp and self.stamp.owner
        async with self._queue:
            await asyncio.sleep(self._next_request_at - time.monotonic())
            group.server = server = await self._choose(group.server, owner)
            self._next_request_at = time.monotonic() + 1 / (self._config.max_rate or math.inf)
            assert server.stamp
            server.requests.add(request := self._spawn(server.link.generate(server.stamp, prompt_ids, params)))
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
                await self._answer_to(error, server, group, params.seed)
        self._failovers += 1
        raise Dropped

    async def _choose(self, preferred: _Server | None, owner: str | None) -> _Server:
        while True:
            if self.stamp and self.stamp.owner != owner:  # Another run has the servers now.
                raise Dropped
            listed = [server for server in self._servers.values() if server.is_listed]
            ready = [server for server in listed if server.is_up and self.stamp and server.stamp == self.stamp]
            if free := [server for server in ready if len(server.requests) < self._config.max_concurrent]:
                return preferred if preferred in free else min(free, key=lambda server: len(server.requests))
            if listed and not self._has_served and all(server.is_refused for server in listed):
                raise ConfigError(f"No server of rollout.remote can be used. {self._troubles()}")
            self._changed.clear()
            await self._changed.wait()

    async def _answer_to(self, error: ServiceError, server: _Server, group: _Group, seed: int) -> None:
        if error.status == _OTHER_WEIGHTS:  # It has restarted, or another run has used it.
            server.stamp = None
            self._bring_up_to_date(server)
        elif error.status == _BUSY:
            group.server = None
            await asyncio.sleep(self._config.check_interval / 5)
        else:
            if error.status and error.status <= _FAULT:
                group.faults[seed] = group.faults.get(seed, 0) + 1
                if group.faults[seed] >= _MOST_FAULTS:  # Then it is the request, and not the server.
                    raise WorkerError(f"A request has failed {_MOST_FAULTS} times, last on {server.link.url}: {error}")
            self._lose(server, str(error))

    def _lose(self, server: _Server, cause: str) -> None:
        if server.is_up:
            logger.warning("The server %s is lost: %s. Its requests go to the others.", server.link.url, cause)
        server.is_up, server.stamp, server.trouble = False, None, cause
        for task in filter(None, (*server.requests, server.updating)):
            task.cancel()

    def _refuse(self, server: _Server, cause: str) -> None:
        if not server.is_refused:
            logger.warning("The server %s is not used: %s", server.link.url, cause)
        server.is_up = False
        self._lose(server, cause)
        server.refused_at = time.monotonic()
        self._changed.set()

    async def _watch(self) -> None:
        listed = set(self._config.urls)
        while True:
            try:
                listed = set(self._config.urls) | (await resolve(self._config) if self._config.dns_name else set())
            except OSError as error:
                logger.warning("%s cannot be resolved (%r), so the servers stay.", self._config.dns_name, error)
            for url in sorted(listed - self._servers.keys()):
                self._servers[url] = _Server(ServerLink(url, self._token, self._config.timeout))
            for url, server in list(self._servers.items()):
                server.is_listed = url in listed
                if not server.is_listed and not server.requests:  # One that leaves finishes what it has.
                    server.is_up = False
                    self._lose(self._servers.pop(url), "it has left")
                    await server.link.close()
                elif not server.is_refused and (server.checking is None or server.checking.done()):
                    server.checking = self._spawn(self._check(server))
            await asyncio.sleep(self._config.check_interval)
            if any(server.is_up and server.is_listed for server in self._servers.values()):
                self._reminded_at = -math.inf
            elif self._queue.locked() and time.monotonic() - self._reminded_at > _SECONDS_TO_REMIND:
                self._reminded_at = time.monotonic()
                logger.warning("There is no server to generate, so the run waits for one. %s", self._troubles())

    async def _check(self, server: _Server) -> None:
        try:
            about = await asyncio.wait_for(server.link.about(), self._config.timeout)
        except TimeoutError:  # Once may be this process, which was busy.
            server.misses += 1
            if server.misses >= _MOST_MISSES:
                self._lose(server, f"it has not answered within rollout.remote.timeout={self._config.timeout:g} s")
        except ServiceError as error:
            (self._refuse if error.status and error.status < _FAULT else self._lose)(server, str(error))
        else:
            if about["max_length"] < (longest := self.spec.longest_sequence):
                return self._refuse(server, f"it takes {about['max_length']} tokens. Set serve.max_length={longest}.")
            if not server.is_up:
                logger.info("The server %s joins", server.link.url)
            server.is_up, server.misses = True, 0
            self._bring_up_to_date(server)
            self._changed.set()

    def _bring_up_to_date(self, server: _Server) -> None:
        is_updating = server.updating and not server.updating.done() and not server.updating.cancelling()
        if server.is_up and self.stamp and server.stamp != self.stamp and not is_updating:
            server.updating = self._spawn(self._update(server, self._directory, self.stamp, self._probe))

    async def _update(self, server: _Server, directory: Path, stamp: Stamp, probe: Probe) -> None:
        try:
            answer = await server.link.update(directory, stamp, probe.token_ids)
        except ServiceError as error:
            return (self._refuse if error.status and error.status < _FAULT else self._lose)(server, str(error))
        if faults := [fault for scores in answer["probe"] if (fault := probe.fault(scores, answer["dtype"]))]:
            return self._refuse(server, f"it {faults[0]}")
        server.stamp, self._has_served = stamp, True
        self._changed.set()

    def _troubles(self) -> str:
        causes = [f"{url}: {server.trouble.rstrip('.')}." for url, server in self._servers.items() if server.is_listed]
        return " ".join(causes[:3]) or f"{self._config.dns_name} has no address."

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
