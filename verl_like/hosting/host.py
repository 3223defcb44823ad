"""The host's scheduler: it admits tenants, steps them round-robin, and evicts those that fail."""

import json
import logging
import time
import traceback
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.config import Config
from verl_like.config.files.limits import MAX_FILE_BYTES
from verl_like.config.load import ConfigLoader
from verl_like.config.provenance import with_value
from verl_like.config.schema import max_rollout_length
from verl_like.config.secrets import sanitize_text
from verl_like.dataflows import load_dataflow
from verl_like.errors import ConfigError, Interrupted, UserError, WorkerError, WorkerLost, describe_user_code_error
from verl_like.hosting.tenant import Tenant
from verl_like.hosting.tenant_config import RUN_FILE, load_tenant_config
from verl_like.job.placement import pool_shape
from verl_like.job.resources import ClusterResources
from verl_like.job.restarts import retry_on_worker_loss
from verl_like.job.signals import StopRequest
from verl_like.models.inspection import untie_stored_head
from verl_like.output import always_replace, lock_directory, never_replace, write_text
from verl_like.roles.specs import model_source
from verl_like.rollout.selection import build_rollout_spec
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

_EVICTED_FILE = "evicted.txt"
_PINS_FILE = ".model_pins.json"
_IDLE_POLL_SECONDS = 1.0


def host(loader: ConfigLoader) -> None:
    """Run `verl-like host`: train every `NAME/run.yaml` in `host.directory` on one shared base model.

    If a worker is lost, all are restarted, and every run goes on from its last checkpoint.
    """
    with closing(_TenantScheduler(loader)) as scheduler:
        retry_on_worker_loss(
            scheduler.run,
            max_restarts=scheduler.config.trainer.max_restarts,
            saved_progress=scheduler.count_saved_steps,
            on_restart=scheduler.report_restart,
        )


class _TenantScheduler:
    """Watches the host's directory, which it locks, and gives each run in it one step in turn."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._loader = loader
        self.config = replace(loader, trains=False).load()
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
        self._lock = lock
        self.config.trainer.default_local_dir = str(self._directory)  # For the engines' logs.
        with ExitStack() as on_error:
            on_error.callback(lock.close)
            self._base_config = self._resolve_base_model()
            on_error.pop_all()
        # These three are keyed by a run's directory.
        self._tenants: dict[Path, Tenant] = {}
        self._recoveries = defaultdict[Path, Recoveries](Recoveries)  # They outlast a restart of the workers.
        self._seen_run_files: dict[Path, bytes] = {}  # As admitted. A run joins again only once its file changes.

    def _resolve_base_model(self) -> Config:
        """Resolve `model.path` once for all runs, and pin it, so that they resume on the same weights."""
        file, earlier = self._directory / _PINS_FILE, None
        with suppress(OSError, ValueError):
            earlier = json.loads(file.read_bytes()) if any(self._directory.glob("*/global_step_*")) else None
        resolver = ModelResolver(self.config, self._directory, earlier)
        if resolver.pins:
            write_text(file, json.dumps(resolver.pins), always_replace)
        return resolver.config

    def close(self) -> None:
        """Release the host's directory."""
        self._lock.close()

    def count_saved_steps(self) -> int:
        """Sum the last saved step of every run, as a measure of progress between restarts."""
        return sum(recoveries.saved_step for recoveries in self._recoveries.values())

    def report_restart(self, error: WorkerLost, _: int) -> None:
        """Log a restart of the workers, and count it in every run's metrics."""
        for recoveries in self._recoveries.values():
            recoveries.count("restarts")
        logger.warning("%s\nRestarting the workers. Every run goes on from its last checkpoint.", error)

    def run(self) -> None:
        """Start the shared workers, and train the tenants until all are done, a signal comes or a worker is lost."""
        stop = StopRequest()
        with closing(ClusterResources(self.config)) as resources:
            self._start_shared_workers(resources)
            logger.info("Each %s is a run", self._directory / "NAME" / RUN_FILE)
            with stop.listening():
                stop.arm(lambda: logger.info("Saving every run, and then stopping. Ctrl-C again stops at once."))
                try:
                    self._run_round_robin(resources, stop)
                except WorkerLost as error:
                    for directory in list(self._tenants):
                        self._tenants.pop(directory).abort(error)
                        del self._seen_run_files[directory]
                    raise
        if stop.signal:
            raise Interrupted(stop.signal)

    def _start_shared_workers(self, resources: ClusterResources) -> None:
        """Start the pools here and not on a tenant's thread: Ray's processes end with the thread that started them."""
        config = self._base_config
        source = untie_stored_head(model_source(config).pinned())
        max_model_len = max_rollout_length(config, config.data.max_prompt_length)
        shape = pool_shape(config, "rollout", resources.platform)
        resources.start_shared_fleet(build_rollout_spec(config, source, resources.platform, shape, max_model_len))
        if config.critic.n_gpus_per_node:
            resources.pool("critic")

    def _run_round_robin(self, resources: ClusterResources, stop: StopRequest) -> None:
        while not stop.signal:
            self._sync_tenants(resources)
            if not self._tenants:
                if not self.config.host.stay:
                    return
                time.sleep(_IDLE_POLL_SECONDS)
            for tenant in list(self._tenants.values()):
                if not stop.signal:
                    tenant.step()
                    self._stop_if_not_learning(tenant)
                    self._remove_if_ended(tenant, resources)
        for tenant in list(self._tenants.values()):
            self._stop_and_remove(tenant, resources)

    def _sync_tenants(self, resources: ClusterResources) -> None:
        """Stop the runs whose file has changed or gone, and admit those with a new file.

        So a run whose file has changed saves, and joins again with its new settings.
        """
        run_files = self._scan_run_files()
        changed = [directory for directory, seen in self._seen_run_files.items() if run_files.get(directory) != seen]
        for directory in changed:
            if directory in self._tenants:
                self._stop_and_remove(self._tenants[directory], resources)
            self._seen_run_files.pop(directory, None)
            self._recoveries.pop(directory, None)
        for directory, content in run_files.items():
            if directory not in self._seen_run_files:
                self._admit(directory, content, resources)

    def _scan_run_files(self) -> dict[Path, bytes]:
        """Read the file of each run that is not evicted. An empty file does not count."""
        run_files = {}
        for file in sorted(self._directory.glob(f"*/{RUN_FILE}")):
            with suppress(OSError):
                if not file.with_name(_EVICTED_FILE).exists() and (content := _read_run_file(file)).strip():
                    run_files[file.parent] = content
        return run_files

    def _admit(self, directory: Path, run_file: bytes, resources: ClusterResources) -> None:
        try:
            config = load_tenant_config(directory, self._loader, self.config)
            config = with_value(config, ("model", "path"), self._base_config.model.path, saved_as=config.model.path)
            dataflow = load_dataflow(config)
            tenant = Tenant(directory, config, dataflow, resources=resources, recoveries=self._recoveries[directory])
        except Exception as error:  # Whatever one run's file holds, the others go on.
            self._evict(directory, error)
            return
        self._tenants[directory] = tenant
        self._seen_run_files[directory] = run_file
        logger.info("%s joins", directory.name)

    def _stop_if_not_learning(self, tenant: Tenant) -> None:
        max_steps = self.config.host.max_useless_steps
        if not tenant.has_ended and tenant.num_zero_grad_steps >= max_steps:
            reason = UserError(
                f"{max_steps} steps in a row gave no gradient (host.max_useless_steps). The samples of each group may "
                "all have one score: check the reward, and that the task is neither too hard nor too easy."
            )
            tenant.stop(reason)

    def _stop_and_remove(self, tenant: Tenant, resources: ClusterResources) -> None:
        tenant.stop()
        self._remove_if_ended(tenant, resources)

    def _remove_if_ended(self, tenant: Tenant, resources: ClusterResources) -> None:
        """Remove a tenant that has ended, and evict it if it failed. Raises WorkerLost if the workers must restart."""
        error = tenant.error
        if isinstance(error, WorkerLost):
            raise error
        if not tenant.has_ended:
            return
        del self._tenants[tenant.directory]
        if error is None:
            logger.info("%s leaves", tenant.directory.name)
            return
        self._evict(tenant.directory, error)
        if isinstance(error, WorkerError) and resources.pool("trainer").size > 1:
            raise WorkerLost(f"{tenant.directory.name} may have left workers waiting in a collective.")

    def _evict(self, directory: Path, error: BaseException) -> None:
        """Write the error to the run's evicted.txt. The run is not admitted again while that file is there."""
        reason = _describe_eviction(error)
        logger.warning("%s is evicted: %s", directory.name, reason)
        marker = directory / _EVICTED_FILE
        with suppress(OSError):
            if directory.is_dir():
                write_text(marker, f"{reason}\n\nRemove this file to let the run go on.\n", never_replace)
        if not marker.exists():  # The run would otherwise be tried again at once.
            with suppress(OSError):
                self._seen_run_files[directory] = _read_run_file(directory / RUN_FILE)


def _describe_eviction(error: BaseException) -> str:
    if isinstance(error, UserError):
        return sanitize_text(str(error))
    return sanitize_text(describe_user_code_error(error) or "".join(traceback.format_exception(error)))


def _read_run_file(file: Path) -> bytes:
    """Read a file up to just past the size limit of a config file, so that a huge one costs no memory."""
    with file.open("rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)
