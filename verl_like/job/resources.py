"""Where a job runs: an event loop, pools of workers, and engines. Several jobs may take turns on one."""

import asyncio
import logging
from contextlib import ExitStack
from pathlib import Path

from verl_like.cluster import Pool
from verl_like.config import Config
from verl_like.fleet.base import Engines
from verl_like.fleet.remote import Servers
from verl_like.fleet.replicas import Replicas
from verl_like.job.placement import pool_shape, runs_megatron
from verl_like.platforms import get_platform
from verl_like.rollout.engine import REMOTE, RolloutSpec

logger = logging.getLogger(__name__)


class Site:
    def __init__(self, config: Config) -> None:
        self._config, self._cleanup = config, ExitStack()
        self.platform = get_platform(config.trainer.device)
        self.loop = self._cleanup.enter_context(asyncio.Runner()).get_loop()
        self.pools: dict[str, Pool] = {}
        self.shared_engines: Engines | None = None

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            trainer, (nodes, per_node) = self._config.trainer, pool_shape(self._config, name, self.platform)
            timeouts = trainer.worker_timeout, trainer.heartbeat_timeout
            logs = Path(trainer.default_local_dir).expanduser().absolute() / "logs" / name
            environment = self.platform.megatron_environment if runs_megatron(self._config, name) else {}
            pool = Pool(self.platform, self.loop, per_node, nodes, trainer.launcher, *timeouts, str(logs), environment)
            self.pools[name] = self._cleanup.enter_context(pool)
        return self.pools[name]

    def start_engines(self, name: str, spec: RolloutSpec, beside: Pool) -> Engines:
        """On the given pool, unless the config gives them another place."""
        if spec.engine == REMOTE:
            servers = Servers(self._config.rollout.remote, spec)
            self._cleanup.callback(lambda: self.loop.run_until_complete(servers.close()))
            return servers
        pool = self.pool("rollout") if self._config.rollout.n_gpus_per_node else beside
        logger.info("Starting %d replica(s) of the %s engine", pool.size // spec.tensor_parallel, spec.engine)
        return Replicas(name, pool, spec)

    def close(self) -> None:
        self._cleanup.close()
