"""The members of a remote fleet: discovery, health checks, and keeping each server's weights current."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl_like.cluster import WorkerGroup
from verl_like.config.sections.inference import RemoteConfig
from verl_like.errors import ConfigError, WorkerError
from verl_like.fleet.base import WeightVersion
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.remote.server_client import ServerClient, resolve_servers
from verl_like.fleet.remote.uploader import Upload
from verl_like.fleet.remote.weight_sync import RemoteWeightSync
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.delta import DELTA_FORMAT
from verl_like.rpc.http import ServiceError

logger = logging.getLogger(__name__)

_RETRY_REFUSED_SECONDS = _REMINDER_SECONDS = 60.0
_MAX_MISSED_CHECKS = 2
_OTHER_WEIGHTS, _SERVER_ERROR = 409, 500  # HTTP statuses.


@dataclass(eq=False)
class Server:
    """What the fleet knows of one server."""

    client: ServerClient
    is_listed: bool = True
    is_up: bool = False
    missed_checks: int = 0
    takes_deltas: bool = False
    max_num_seqs: int | None = None  # How many requests it runs at once. An older server does not say.
    weight_version: WeightVersion | None = None  # Of the weights that have passed the probe there.
    last_sent: WeightVersion | None = None  # What it was last told to load, and so the likely base for a delta.
    status: str = "it has not answered yet"
    refused_at: float = -math.inf
    checking: asyncio.Task[None] | None = None
    updating: asyncio.Task[None] | None = None
    requests: set[asyncio.Task[Any]] = field(default_factory=set)

    @property
    def is_refused(self) -> bool:
        """Whether it was lately found unfit for this run, and is not to be tried again yet."""
        return time.monotonic() - self.refused_at < _RETRY_REFUSED_SECONDS

    def mark_up(self, takes_deltas: bool) -> None:
        """Record a health check that passed."""
        if not self.is_up:
            note = "" if takes_deltas else ". It is of another release, so it gets whole weights and no deltas"
            logger.info("The server %s joins%s", self.client.url, note)
        self.is_up, self.missed_checks, self.takes_deltas = True, 0, takes_deltas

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
class _Traffic:
    """The uploads that have ended since the metrics were last taken."""

    sent_bytes: int = 0
    full_bytes: int = 0  # What they would have sent with no deltas.
    num_whole: int = 0


class ServerPool:
    """Servers found by URL or DNS, each of which is brought to the published weights and probed in the background.

    `is_needed` tells whether any request waits for a server. `changed` is set whenever `ready` may answer differently.
    """

    def __init__(self, config: RemoteConfig, spec: RolloutSpec, is_needed: Callable[[], bool]) -> None:
        self._config, self._spec, self._is_needed = config, spec, is_needed
        self._token = os.environ.get(config.api_key_env, "").strip()
        self.servers: dict[str, Server] = {}
        self.changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_discovering = self._has_served = False
        self._sync: RemoteWeightSync | None = None  # The one that sent last.
        self._version: WeightVersion | None = None  # Of its snapshot, once published.
        self._base: WeightVersion | None = None  # What that snapshot's deltas are against.
        self._probe: WeightProbe
        self._trainer_error: WorkerError | None = None
        self._traffic = _Traffic()

    def connect(self, trainer: WorkerGroup, directory: Path | None) -> RemoteWeightSync:
        """Set up the weight sync from a trainer, whose ranks keep their snapshots in `directory`."""
        assert directory
        return RemoteWeightSync(trainer, self._spec, directory, self._before_send, self._before_close)

    def publish(self, version: WeightVersion, probe: WeightProbe) -> None:
        """Start bringing every server to the weights that were just sent, without waiting."""
        self._version, self._probe = version, probe
        if not self._is_discovering:
            self._is_discovering = True
            self.spawn(self._discover_and_check())
        for server in self.servers.values():
            self._sync_if_stale(server)
        self.changed.set()

    def ready(self, version: WeightVersion | None) -> list[Server]:
        """The servers that have passed the probe with these weights. Raises if waiting for one cannot help."""
        if self._trainer_error:
            raise self._trainer_error
        listed = [server for server in self.servers.values() if server.is_listed]
        if listed and not self._has_served and all(server.is_refused for server in listed):
            raise ConfigError(f"No server of rollout.remote can be used. {self._describe_servers()}")
        return [server for server in listed if server.is_up and version and server.weight_version == version]

    def resync(self, server: Server) -> None:
        """Send whole weights to a server that has others: it has restarted, or another run has used it."""
        server.weight_version = server.last_sent = None
        self._sync_if_stale(server)

    def take_metrics(self) -> dict[str, float]:
        """The number of usable servers, and the uploads that have ended since the last call."""
        traffic, self._traffic = self._traffic, _Traffic()
        metrics: dict[str, float] = {
            "rollout/servers": self._count_usable(),
            "rollout/weight_upload/bytes": traffic.sent_bytes,
            "rollout/weight_upload/whole": traffic.num_whole,
        }
        if traffic.full_bytes:
            metrics["rollout/weight_upload/share"] = traffic.sent_bytes / traffic.full_bytes
        return metrics

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that `close` will cancel."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """Stop the background tasks and close the connections. The servers go on."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for server in self.servers.values():
            await server.client.close()

    def _before_send(self, sync: RemoteWeightSync) -> bool:
        base, last_sync = self._version if sync is self._sync else None, self._sync
        self._withdraw()
        if last_sync and last_sync is not sync:
            last_sync.discard()
        self._sync = sync
        has_base = any(server.takes_deltas and server.last_sent == base for server in self.servers.values())
        self._base = base if has_base else None
        return self._base is not None

    def _before_close(self, sync: RemoteWeightSync) -> None:
        if sync is self._sync:
            self._withdraw()

    def _withdraw(self) -> None:
        self._sync = self._version = self._trainer_error = None
        for server in self.servers.values():
            if server.updating:
                server.updating.cancel()

    async def _discover_and_check(self) -> None:
        listed, reminded_at = set(self._config.urls), -math.inf
        while True:
            try:
                listed = set(self._config.urls) | (
                    await resolve_servers(self._config) if self._config.dns_name else set()
                )
            except OSError as error:
                logger.warning("%s cannot be resolved (%r), so the servers stay.", self._config.dns_name, error)
            for url in sorted(listed - self.servers.keys()):
                self.servers[url] = Server(ServerClient(url, self._token, self._config.timeout))
            for url, server in list(self.servers.items()):
                server.is_listed = url in listed
                if not server.is_listed and not server.requests:  # One that leaves finishes what it has.
                    self.servers.pop(url).mark_down("it has left", warn=False)
                    await server.client.close()
                elif not server.is_refused and (server.checking is None or server.checking.done()):
                    server.checking = self.spawn(self._health_check(server))
            await asyncio.sleep(self._config.check_interval)
            if self._count_usable():
                reminded_at = -math.inf
            elif self._is_needed() and time.monotonic() - reminded_at > _REMINDER_SECONDS:
                reminded_at = time.monotonic()
                logger.warning("There is no server to generate, so the run waits for one. %s", self._describe_servers())

    async def _health_check(self, server: Server) -> None:
        try:
            info = await asyncio.wait_for(server.client.info(), self._config.timeout)
        except TimeoutError:
            server.miss_check(self._config.timeout)
        except ServiceError as error:
            self._drop_server(server, error)
        else:
            if info["max_length"] < (longest := self._spec.max_model_len):
                return self._refuse(server, f"it takes {info['max_length']} tokens. Set serve.max_length={longest}.")
            server.max_num_seqs = info.get("max_num_seqs")
            server.mark_up(takes_deltas=info.get("delta_format") == DELTA_FORMAT)
            self._sync_if_stale(server)
            self.changed.set()

    def _sync_if_stale(self, server: Server) -> None:
        is_updating = server.updating and not server.updating.done() and not server.updating.cancelling()
        if server.is_up and self._version and server.weight_version != self._version and not is_updating:
            server.updating = self.spawn(self._update(server, self._version, self._probe))

    async def _update(self, server: Server, version: WeightVersion, probe: WeightProbe) -> None:
        try:
            reply = await self._try_delta(server, version, probe) or await self._load(server, version, probe, None)
        except ServiceError as error:
            return self._drop_server(server, error)
        except WorkerError as error:  # Requests would wait for these weights for ever.
            self._trainer_error = error
            return self.changed.set()
        for log_probs in reply["probe"]:
            if mismatch := probe.mismatch(log_probs, reply["dtype"]):
                return self._refuse(server, f"it {mismatch}")
        server.weight_version, self._has_served = version, True
        self.changed.set()

    async def _try_delta(self, server: Server, version: WeightVersion, probe: WeightProbe) -> dict[str, Any] | None:
        """As `_load`, or None if the server needs whole weights."""
        if not (server.takes_deltas and self._base and server.last_sent == self._base):
            return None
        try:
            return await self._load(server, version, probe, self._base)
        except ServiceError as error:
            if not _is_refusal(error):
                raise
            if error.status != _OTHER_WEIGHTS:
                logger.warning("The server %s gets whole weights, since a delta failed: %s", server.client.url, error)
            return None

    async def _load(
        self, server: Server, version: WeightVersion, probe: WeightProbe, base: WeightVersion | None
    ) -> dict[str, Any]:
        """Have the ranks upload, and the server load. Its reply has its log-probs of the probe."""
        sync = self._sync
        assert sync
        upload = Upload(server.client.url, self._token, self._config.timeout, sync.snapshot, is_delta=bool(base))
        sent = await sync.upload(upload)
        self._traffic.sent_bytes += sent.num_bytes
        self._traffic.full_bytes += sync.full_bytes
        self._traffic.num_whole += not base
        server.last_sent = version  # Already, since the server goes on loading even if this task is cancelled.
        num_parts = sent.num_parts if server.takes_deltas else None  # An older server would refuse it.
        return await server.client.load_update(upload.update_id, version, probe.token_ids, base, num_parts)

    def _refuse(self, server: Server, cause: str) -> None:
        server.refuse(cause)
        self.changed.set()

    def _drop_server(self, server: Server, error: ServiceError) -> None:
        if _is_refusal(error):
            self._refuse(server, str(error))
        else:
            server.mark_down(str(error))

    def _count_usable(self) -> int:
        return sum(server.is_up and server.is_listed for server in self.servers.values())

    def _describe_servers(self) -> str:
        causes = [f"{url}: {server.status.rstrip('.')}." for url, server in self.servers.items() if server.is_listed]
        return " ".join(causes[:3]) or f"{self._config.dns_name} has no address."


def _is_refusal(error: ServiceError) -> bool:
    """A 4xx status means that the server is unfit for what it was sent, and any other failure that it is down."""
    return error.status is not None and error.status < _SERVER_ERROR
