"""Ray's private API: what it takes to run a private, single-machine Ray that is closed to the network."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from verl_like.compat.guard import Library

RAY = Library("ray")

# Idle workers would only take memory, and at Ray's usual low priority our workers would yield to any busy process.
_SYSTEM_CONFIG = {"enable_worker_prestart": False, "prestart_worker_first_driver": False, "worker_niceness": 0}

# Bookkeeping for a dashboard and an autoscaler, which a private Ray does not have, and timers that need not fire ten
# times a second. On a CPU each wake-up stalls all the compute threads. Health checks and the memory monitor keep their
# pace. These are variables since Ray ignores one that it does not know, and aborts on such a key in `_system_config`.
LOW_OVERHEAD_ENVIRONMENT = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "1000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # It then looks for new log files twice a second.
}


def prepare_private_home(home: Path) -> None:
    """Write the files that a private Ray reads from its HOME: an empty cluster config, and a new auth token.

    Without the config Ray asks the cloud metadata addresses where it runs, even with usage stats off. No option
    turns that off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir(0o700)
    (home / ".ray/auth_token").touch(0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))


@contextmanager
def bind_to_loopback() -> Iterator[dict[str, str]]:
    """Make this process's Ray use the loopback address, and yield the environment that does so in Ray's processes.

    `ray.init` has no option for that. Despite its name, the switch for multi-node clusters is what decides, and this
    process has already read it on import.
    """
    constants = RAY.import_module("ray._private.ray_constants")
    with RAY.patched(constants, "ENABLE_RAY_CLUSTER", False):
        yield {RAY.get(constants, "ENABLE_RAY_CLUSTERS_ENV_VAR"): "0"}


def reset_auth_token_cache() -> None:
    """Make Ray read its auth token again. It caches the first one for the life of the process."""
    loader = RAY.get(RAY.import_module("ray._raylet"), "AuthenticationTokenLoader.instance")()
    RAY.get(loader, "reset_cache")()


def init_minimal_ray(resources: Mapping[str, int]) -> None:
    """Start a local Ray with these resources, and with no autoscaler, job server or prestarted workers.

    The autoscaler and the job server cost 180 MB and seconds, and `ray.init` has no switch for them.
    """

    def start_nothing(*_: Any, **__: Any) -> None:
        pass

    node_class = _get_node_class()
    with (
        RAY.patched(node_class, "start_monitor", start_nothing),
        RAY.patched(node_class, "start_api_server", start_nothing),
    ):
        ray.init(
            "local",
            num_gpus=resources.get("GPU"),
            resources={name: count for name, count in resources.items() if name != "GPU"},
            include_dashboard=False,
            logging_level=logging.ERROR,
            _system_config=dict(_SYSTEM_CONFIG),
        )


def shut_down_immediately() -> None:
    """Shut Ray down with SIGKILL. `ray.shutdown` alone would wait for processes that block its SIGTERM."""
    node_class = _get_node_class()
    kill_all_processes = RAY.get(node_class, "kill_all_processes")

    def kill_immediately(node: Any, **options: bool) -> None:
        kill_all_processes(node, **options | {"allow_graceful": False})

    with RAY.patched(node_class, "kill_all_processes", kill_immediately):
        ray.shutdown()


def _get_node_class() -> Any:
    return RAY.get(RAY.import_module("ray._private.node"), "Node")
