"""The connection to Ray: the user's own, the cluster at RAY_ADDRESS, or a private one on this machine."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader

from verl_like.errors import UserError
from verl_like.platforms.network import socket_directory

# Ray's processes must not see the user's HOME, and Ray changes the thread count. Workers get these back.
_RESTORED_IN_WORKERS = ("HOME", "OMP_NUM_THREADS")
_embedded = False


@contextmanager
def ray_session(devices: Mapping[str, int] | None = None) -> Iterator[Mapping[str, str | None]]:
    """Connect unless already connected. Gives the environment variables that workers must set first.

    A private Ray is told of `devices`, since it detects only some vendors'.
    """
    global _embedded
    with ExitStack() as stack:
        if not ray.is_initialized():
            _embedded = os.environ.get("RAY_ADDRESS", "local") in ("", "local")
            stack.callback(_forget)
            stack.enter_context(
                _private_ray(dict(devices or {})) if _embedded else _joined_ray(os.environ["RAY_ADDRESS"])
            )
        yield {name: os.environ.get(name) for name in _RESTORED_IN_WORKERS} if _embedded else {}


def _forget() -> None:
    global _embedded
    _embedded = False


@contextmanager
def _private_ray(devices: dict[str, int]) -> Iterator[None]:
    home = Path(tempfile.mkdtemp(prefix="vl-ray-", dir=socket_directory(len("/vl-ray-12345678"))))
    # Without this file Ray asks the cloud metadata addresses where it runs, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir(0o700)
    (home / ".ray/auth_token").touch(0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    private = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # It would move with HOME.
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR") or str(home),  # Ray lets anyone replace the sockets in its own.
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # Despite its name, this is what binds Ray to loopback.
    }
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), str(os.getpid()), str(home)]
    with ExitStack() as stack:
        with _sigterm_blocked():
            janitor = stack.enter_context(Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, start_new_session=True))
        assert janitor.stdin and janitor.stdout
        janitor.stdout.readline()
        # This process read the variable on import, and remembers the last token that it used.
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        tokens = AuthenticationTokenLoader.instance()
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)
        stack.callback(_shut_down)
        # Nothing here needs an autoscaler or a job server. They cost 180 MB and seconds, and `init` has no switch.
        idle = mock.patch.multiple(Node, create=True, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT)
        with _environment(private), idle, _sigterm_blocked():
            # Idle workers would only take memory, and at Ray's usual low priority ours would yield to any busy process.
            system = {"enable_worker_prestart": False, "prestart_worker_first_driver": False, "worker_niceness": 0}
            gpus = devices.pop("GPU", None)
            ray.init(
                "local",
                num_gpus=gpus,
                resources=devices,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _system_config=system,
            )
        janitor.stdin.write(b"\n")
        yield


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Processes inherit that. A scheduler sends SIGTERM to all of a job's, and the driver needs Ray's to save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _shut_down() -> None:
    """Left to itself, Ray would wait for its processes to answer a SIGTERM."""
    kill_all = Node.kill_all_processes

    def kill_at_once(node: Node, **options: bool) -> None:
        kill_all(node, **options | {"allow_graceful": False})

    with mock.patch.object(Node, "kill_all_processes", kill_at_once):
        ray.shutdown()


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}. Start it, or unset the variable. ({error})"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def set_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    set_environment(variables)
    try:
        yield
    finally:
        set_environment(before)
