"""The link between the two pools of a weight sync: a store for messages, and process groups for the buckets.

Either pool may lose a process or a node at any moment, and the other must go on. So no wait here blocks: each polls,
and ends as soon as any rank, or the controller, has aborted the link.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.errors import WorkerError, describe_error
from verl_like.platforms import Platform

_ABORTED_KEY = "aborted"
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.0005, 0.02
_ABORT_CHECK_SECONDS = 0.1
# A group's own timeout must never come first, since NCCL's would end the process.
_GROUP_TIMEOUT_MARGIN_SECONDS = 60


class LinkBroken(WorkerError):
    """A rank at either end is lost or has failed. The link cannot be used again."""


def abort_link(store: dist.Store, reason: str) -> None:
    """End every wait on a link, in all its ranks. The first reason is kept."""
    with suppress(RuntimeError):  # If the store is gone, so is every wait.
        store.compare_set(_ABORTED_KEY, "", reason)


def find_group_device(platform: Platform) -> torch.device:
    """Return the device whose tensors the platform's own process groups take."""
    group, device = platform.process_group(dist.HashStore(), 0, 1, timedelta(seconds=_GROUP_TIMEOUT_MARGIN_SECONDS))
    group.shutdown()
    return device


class Link:
    """One rank's end. Every method raises LinkBroken if the link fails, and then aborts it for all the others."""

    def __init__(self, platform: Platform, store: dist.Store, timeout: float) -> None:
        self._platform, self._store, self._timeout = platform, store, timeout
        self._groups: dict[str, Any] = {}
        self._posted: list[str] = []
        self.device = find_group_device(platform)

    def join_group(self, name: str, rank: int, size: int) -> None:
        """Join a process group, and wait for its other ranks."""
        joined = Future[Any]()

        def join(store: dist.Store) -> None:
            timeout = timedelta(seconds=self._timeout + _GROUP_TIMEOUT_MARGIN_SECONDS)
            try:
                group, _ = self._platform.process_group(store, rank, size, timeout)
                # NCCL connects at the first collective, and would block there if a peer had gone by then.
                group.broadcast(torch.zeros(1, dtype=torch.uint8, device=self.device), 0)
                joined.set_result(group)
            except Exception as error:
                joined.set_exception(error)

        with self.aborting_on_error():
            # A rendezvous cannot be interrupted, so it gets a thread and a connection that can be left behind.
            own_keys = dist.PrefixStore(f"groups/{name}", self._store.clone())  # type: ignore[attr-defined]
            threading.Thread(target=join, args=[own_keys], daemon=True).start()
            self._wait_until(joined.done)
            self._groups[name] = joined.result()

    def start_broadcast(self, group: str, tensor: Tensor, root: int) -> Callable[[], None]:
        """Launch a broadcast, and return a function that waits for its end."""
        with self.aborting_on_error():
            work = self._groups[group].broadcast(tensor, root)

        def wait() -> None:
            with self.aborting_on_error():
                self._wait_until(work.is_completed)
                work.wait()

        return wait

    def post(self, key: str, message: Any) -> None:
        """Leave a message of JSON for any number of ranks."""
        with self.aborting_on_error():
            self._store.set(key, json.dumps(message))
        self._posted.append(key)

    def fetch(self, key: str) -> Any:
        """Wait for a message."""
        with self.aborting_on_error():
            self._wait_until(lambda: self._store.check([key]))
            return json.loads(self._store.get(key))

    def acknowledge(self, key: str) -> None:
        """Tell a message's sender that this rank has finished with it."""
        with self.aborting_on_error():
            self._store.add(f"{key}/acks", 1)

    def wait_for_acks(self, key: str, count: int) -> None:
        """Wait until this many ranks have acknowledged a message."""
        with self.aborting_on_error():
            self._wait_until(lambda: self._store.add(f"{key}/acks", 0) >= count)
            self._store.delete_key(f"{key}/acks")

    def delete_messages(self) -> None:
        """Take this rank's messages off the store, once every rank has read them."""
        with self.aborting_on_error():
            while self._posted:
                self._store.delete_key(self._posted.pop())

    def abort(self, reason: str) -> None:
        """End every other rank's waits, and close this end."""
        abort_link(self._store, reason)
        self.close()

    def close(self) -> None:
        """Leave the process groups. That happens on a thread, since gloo first waits for any transfer in flight."""
        groups, self._groups = self._groups, {}
        if groups:
            threading.Thread(target=_abort_groups, args=[groups], daemon=True).start()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        started = checked = time.monotonic()
        while not is_ready():
            now = time.monotonic()
            if now - started > self._timeout:
                raise LinkBroken(f"no answer within trainer.worker_timeout={self._timeout:g} s")
            if now - checked > _ABORT_CHECK_SECONDS:
                checked = now
                if self._store.check([_ABORTED_KEY]):
                    raise LinkBroken(self._store.get(_ABORTED_KEY).decode())
            time.sleep(min(max((now - started) / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """Within the block, an error of a connection or of another rank's memory breaks the link."""
        try:
            yield
        except (RuntimeError, OSError) as error:
            reason = str(error) if isinstance(error, LinkBroken) else describe_error(error)
            self.abort(reason)
            raise LinkBroken(reason) from None


def _abort_groups(groups: dict[str, Any]) -> None:
    while groups:
        with suppress(RuntimeError):
            groups.popitem()[1].abort()
