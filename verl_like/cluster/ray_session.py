"""The connection to Ray: the user's own, the cluster at RAY_ADDRESS, or a private one on this machine."""

import logging
import os
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import ray

from verl_like.compat.ray import (
    LOW_OVERHEAD_ENVIRONMENT,
    bind_to_loopback,
    init_minimal_ray,
    prepare_private_home,
    reset_auth_token_cache,
    shut_down_immediately,
)
from verl_like.errors import UserError
from verl_like.platforms.network import choose_socket_directory
from verl_like.rpc.environment import override_environment

# A private Ray's processes must not see the user's HOME, and Ray changes the thread count. Workers get these back.
_RESTORED_IN_WORKERS = ("HOME", "OMP_NUM_THREADS")
# Whether the current connection is to a private Ray. Nested sessions share the outermost one's connection.
_is_private = False


@contextmanager
def ray_session(devices: Mapping[str, int] | None = None) -> Iterator[Mapping[str, str | None]]:
    """Connect to Ray unless already connected, and yield the environment variables that workers must set first.

    `devices` counts this machine's accelerators by Ray resource name. A private Ray is told of them, since it detects
    only some vendors' devices.
    """
    global _is_private
    with ExitStack() as stack:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local")
            _is_private = address in ("", "local")
            stack.callback(_reset_is_private)
            stack.enter_context(_start_private_ray(devices or {}) if _is_private else _join_cluster(address))
        yield {name: os.environ.get(name) for name in _RESTORED_IN_WORKERS} if _is_private else {}


def _reset_is_private() -> None:
    global _is_private
    _is_private = False


@contextmanager
def _start_private_ray(devices: Mapping[str, int]) -> Iterator[None]:
    """Run a Ray that listens on loopback only, needs a fresh auth token, makes no web request and dies with us."""
    home = Path(tempfile.mkdtemp(prefix="vl-ray-", dir=choose_socket_directory(len("/vl-ray-12345678"))))
    prepare_private_home(home)
    environment = {
        **{name: os.environ.get(name, value) for name, value in LOW_OVERHEAD_ENVIRONMENT.items()},
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # It would move with HOME.
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR") or str(home),  # Anyone can replace the sockets in Ray's default.
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), str(os.getpid()), str(home)]
    with ExitStack() as stack:
        with _block_sigterm():
            janitor = stack.enter_context(Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, start_new_session=True))
        assert janitor.stdin and janitor.stdout
        janitor.stdout.readline()
        environment |= stack.enter_context(bind_to_loopback())
        reset_auth_token_cache()
        stack.callback(reset_auth_token_cache)
        stack.callback(shut_down_immediately)
        with override_environment(environment), _block_sigterm():
            init_minimal_ray(devices)
        janitor.stdin.write(b"\n")
        yield


@contextmanager
def _block_sigterm() -> Iterator[None]:
    """Block SIGTERM in the processes that start inside the block, which inherit the signal mask.

    A job scheduler sends SIGTERM to all of a job's processes, and the driver needs Ray's to save a checkpoint.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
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
