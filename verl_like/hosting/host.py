"""Admitting runs, giving each a step in turn, and evicting those that fail."""

import logging
import time
import traceback
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from verl_like.config.files.limits import MOST_BYTES
from verl_like.config.load import Origin
from verl_like.config.schema import max_rollout_length
from verl_like.config.secrets import safe_text
from verl_like.dataflows import chosen_dataflow
from verl_like.errors import ConfigError, Interrupted, UserError, WorkerError, WorkerLost, describe_user_code_error
from verl_like.hosting.guest import Guest
from verl_like.hosting.runs import EVICTED_FILE, RUN_FILE, run_config
from verl_like.job.placement import pool_shape
from verl_like.job.resources import ClusterResources
from verl_like.job.restarts import retry_on_worker_loss
from verl_like.job.signals import StopRequest
from verl_like.output import lock_directory, never_replace, write_text
from verl_like.roles.specs import model_source
from verl_like.rollout.selection import build_rollout_spec
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1.0


def host(origin: Origin) -> None:
    """If a worker is lost, all are restarted, and every run goes on from its last checkpoint."""
    with closing(_Runs(origin)) as runs:

        def report(error: WorkerLost, _: int) -> None:
            for recoveries in runs.recoveries.values():
                recoveries.count("restarts")
            logger.warning("%s\nRestarting the workers. Every run goes on from its last checkpoint.", error)

        retry_on_worker_loss(
            runs.serve,
            max_restarts=runs.config.trainer.max_restarts,
            saved_progress=lambda: sum(each.saved_step for each in runs.recoveries.values()),
            on_restart=report,
        )


class _Runs:
    def __init__(self, origin: Origin) -> None:
        self._origin, self.config = origin, replace(origin, trains=False).load()
        if not self.config.host.directory:
            raise ConfigError(f"host.directory is not set. Name the directory whose NAME/{RUN_FILE} are the runs.")
        if self.config.actor.param_offload or self.config.actor.strategy == "megatron":
            raise ConfigError("A host keeps one base on its devices, under FSDP. Remove param_offload and megatron.")
        self._directory = Path(self.config.host.directory).expanduser().absolute()
        try:
            lock = lock_directory(self._directory)
        except OSError as error:
            raise ConfigError(f"host.directory={self._directory} cannot be made: {error.strerror}.") from None
        if not lock:
            raise UserError(f"Another host is using {self._directory}. Give this one its own host.directory.")
        self.close = lock.close
        self.config.trainer.default_local_dir = str(self._directory)  # For the engines' logs.
        self.recoveries = defaultdict[Path, Recoveries](Recoveries)
        self._guests: dict[Path, Guest] = {}
        self._read: dict[Path, bytes] = {}  # Each run's file, as it was when the run was admitted.

    def serve(self) -> None:
        config, stop = self.config, StopRequest()
        with closing(ClusterResources(config)) as resources:
            source, longest = model_source(config), max_rollout_length(config, config.data.max_prompt_length)
            spec = build_rollout_spec(
                config, source, resources.platform, pool_shape(config, "rollout", resources.platform), longest
            )
            # On this thread, since Ray's processes end with the one that started them.
            resources.start_shared_fleet(spec)
            if config.critic.n_gpus_per_node:
                resources.pool("critic")
            logger.info("Each %s is a run", self._directory / "NAME" / RUN_FILE)
            with stop.listening():
                stop.arm(lambda: logger.info("Saving every run, and then stopping. Ctrl-C again stops at once."))
                try:
                    self._take_turns(resources, stop)
                except WorkerLost as error:
                    for directory in list(self._guests):
                        self._guests.pop(directory).leave(error)
                        del self._read[directory]
                    raise
        if stop.signal:
            raise Interrupted(stop.signal)

    def _take_turns(self, resources: ClusterResources, stop: StopRequest) -> None:
        while not stop.signal:
            self._look(resources)
            if not self._guests:
                if not self.config.host.stay:
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            for guest in list(self._guests.values()):
                if not stop.signal:
                    guest.take_turn()
                    self._judge(guest, resources)
        for guest in list(self._guests.values()):
            self._dismiss(guest, resources)

    def _look(self, resources: ClusterResources) -> None:
        """A run whose file has changed saves, and joins again with its new settings."""
        files = {}
        for file in sorted(self._directory.glob(f"*/{RUN_FILE}")):
            with suppress(OSError):
                if not file.with_name(EVICTED_FILE).exists() and (content := _head(file)).strip():
                    files[file.parent] = content
        for directory in [each for each, content in self._read.items() if files.get(each) != content]:
            if directory in self._guests:
                self._dismiss(self._guests[directory], resources)
            self._read.pop(directory, None)
            self.recoveries.pop(directory, None)
        for directory in [each for each in files if each not in self._read]:
            try:
                config = run_config(directory, self._origin, self.config)
                guest = Guest(directory, config, chosen_dataflow(config), resources, self.recoveries[directory])
            except Exception as error:  # Whatever one run's file holds, the others go on.
                self._evict(directory, _reason(error))
                continue
            self._guests[directory], self._read[directory] = guest, files[directory]
            logger.info("%s joins", directory.name)

    def _dismiss(self, guest: Guest, resources: ClusterResources) -> None:
        guest.leave()
        guest.has_ended = True
        self._judge(guest, resources)

    def _judge(self, guest: Guest, resources: ClusterResources) -> None:
        if not guest.has_ended and guest.useless_steps >= (most := self.config.host.max_useless_steps):
            guest.leave()
            guest.error = guest.error or UserError(
                f"{most} steps in a row gave no gradient (host.max_useless_steps). The samples of each group may all "
                "have one score: check the reward, and that the task is neither too hard nor too easy."
            )
        if isinstance(error := guest.error, WorkerLost):
            raise error
        if not guest.has_ended:
            return
        del self._guests[guest.directory]
        if error is None:
            return logger.info("%s leaves", guest.directory.name)
        self._evict(guest.directory, _reason(error))
        if isinstance(error, WorkerError) and resources.pool("trainer").size > 1:
            raise WorkerLost(f"{guest.directory.name} may have left workers waiting in a collective.")

    def _evict(self, directory: Path, reason: str) -> None:
        logger.warning("%s is evicted: %s", directory.name, reason)
        with suppress(OSError):
            if directory.is_dir():
                write_text(
                    directory / EVICTED_FILE, f"{reason}\n\nRemove this file to let the run go on.\n", never_replace
                )
        if not (directory / EVICTED_FILE).exists():  # Or it would be tried again at once.
            with suppress(OSError):
                self._read[directory] = _head(directory / RUN_FILE)


def _reason(error: BaseException) -> str:
    if isinstance(error, UserError):
        return safe_text(str(error))
    return safe_text(describe_user_code_error(error) or "".join(traceback.format_exception(error)))


def _head(file: Path) -> bytes:
    """All of one that is within the limit."""
    with file.open("rb") as stream:
        return stream.read(MOST_BYTES + 1)
