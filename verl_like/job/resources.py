"""ClusterResources: the event loop, worker pools and rollout fleets that a job runs on."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from verl_like.cluster import Pool
from verl_like.config import Config
from verl_like.fleet import Fleet, RemoteFleet, ReplicaFleet
from verl_like.job.driver_process import reuse_freed_memory
from verl_like.job.placement import pool_shape, rollout_pool, runs_megatron
from verl_like.platforms import get_platform
from verl_like.rollout.engine import REMOTE, RolloutSpec


class ClusterResources:
    """Starts pools on first use, as verl's ResourcePoolManager does. Several jobs may take turns on one of these."""

    def __init__(self, config: Config) -> None:
        self._config, self._cleanup = config, ExitStack()
        self.platform = get_platform(config.trainer.device)
        self.loop = self._cleanup.enter_context(asyncio.Runner()).get_loop()
        self.pools: dict[str, Pool] = {}
        self.shared_fleet: Fleet | None = None

    def pool(self, name: str) -> Pool:
        """The pool of `trainer`, `critic`, `rollout` or `roles.NAME`."""
        if name not in self.pools:
            trainer = self._config.trainer
            if trainer.launcher != "local" and not self.pools:
                self._cleanup.enter_context(reuse_freed_memory())
            nodes, per_node = pool_shape(self._config, name, self.platform)
            pool = Pool(
                self.platform,
                self.loop,
                per_node,
                nodes=nodes,
                launcher=trainer.launcher,
                timeout=trainer.worker_timeout,
                heartbeat=trainer.heartbeat_timeout,
                log_prefix=str(Path(trainer.default_local_dir).expanduser().absolute() / "logs" / name),
                environment=self.platform.megatron_environment if runs_megatron(self._config, name) else {},
            )
            self.pools[name] = self._cleanup.enter_context(pool)
        return self.pools[name]

    def create_fleet(self, name: str, spec: RolloutSpec, pool: str) -> Fleet:
        """Create a fleet of remote servers, or of engines on a pool. Those begin at `Fleet.start`."""
        if spec.engine == REMOTE:
            fleet = RemoteFleet(self._config.rollout.remote, spec)
            self._cleanup.callback(lambda: self.loop.run_until_complete(fleet.close()))
            return fleet
        return ReplicaFleet(name, self.pool(pool), spec, runs_concurrently=pool == "rollout")

    def start_shared_fleet(self, spec: RolloutSpec) -> None:
        """Start the one fleet that every job on these resources will use in place of its own."""
        self.pool("trainer")  # Here, since Ray's processes end with the thread that starts them.
        self.shared_fleet = self.create_fleet("rollout", spec, rollout_pool(self._config))
        self.shared_fleet.start()

    def close(self) -> None:
        """End every process that was started."""
        self._cleanup.close()
