"""Doctor's checks of the devices, the workers, the rollout engine, training and resuming."""

import copy
import math
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from verl_like.cluster import Pool, WorkerGroup
from verl_like.compat.guard import TESTED_VERSIONS, untested_warning
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.errors import describe_error
from verl_like.job import Job
from verl_like.job.placement import pool_shape
from verl_like.job.resources import ClusterResources
from verl_like.platforms import get_platform
from verl_like.preflight import smoke
from verl_like.preflight.doctor_report import CheckFailed, DoctorReport
from verl_like.preflight.versions import read_installed_versions, read_version_in
from verl_like.preflight.worker import PACKING_CHECK, DoctorWorker, RankEnvironment
from verl_like.roles.specs import model_source
from verl_like.rollout.engine import REMOTE
from verl_like.rollout.selection import build_rollout_spec
from verl_like.rollout.traits import BUILTIN_ENGINE

T = TypeVar("T")

_WORKER_TIMEOUT_SECONDS = 75.0
_ENGINE_TIMEOUT_SECONDS = 600.0  # At its first start, an engine compiles kernels.
# On the mean absolute difference, by dtype. Each is far above what rounding gives the smoke test's model.
_LOG_PROB_TOLERANCES = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.03, "fp8": 0.3}
# As a fraction of how far an update moves the log-probs. A lost optimizer state exceeds it.
_RESUME_TOLERANCE = 0.2
_NETWORK_REMEDY = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface by which all the nodes reach each other, or unset "
    "them, and let them through the firewall."
)
_SHARED_DISK_REMEDY = "Put trainer.default_local_dir on a disk that every node shares."
_CHECK_ORDER = ("device", "workers", "collective", "kernels", "weight sync", "train and save", "resume")


class MachineChecks:
    """Runs the checks that need torch, in order. A check is skipped if one that it depends on has failed.

    Each `_check_*` method that `DoctorReport.run` calls returns a description of what it found, or raises.
    """

    def __init__(
        self, user_config: Config, directory: Path, report: DoctorReport, worker_timeout: float | None
    ) -> None:
        self._directory = directory
        self._report = report
        self._has_user_timeout = worker_timeout is not None
        self._config = smoke.build_config(user_config, directory)
        self._config.trainer.worker_timeout = worker_timeout or _WORKER_TIMEOUT_SECONDS
        self._resources: ClusterResources | None = None
        self._worker_groups: list[WorkerGroup] = []
        self._first_run: smoke.SmokeTrainResult | None = None

    def run(self) -> None:
        """Run every check, and add its result to the report."""
        prerequisites = (
            ("device", self._check_device, "Check the driver, and that torch is built for it."),
            ("workers", self._check_workers, _NETWORK_REMEDY),
            ("collective", self._check_collective, f"{_NETWORK_REMEDY} NCCL_DEBUG=INFO shows what it tried."),
        )
        for name, check, remedy in prerequisites:
            if not self._report.run(name, check, remedy):
                self._skip_checks_after(name)
                return
        self._report_kernels()

        remedy = f"See the engine's log, or set rollout.name={BUILTIN_ENGINE}."
        if self._config.rollout.name == REMOTE:
            self._report.add("weight sync", "skipped", "remote servers hold your own model, and not the test's")
            self._fall_back_to_builtin_engine()
        elif not self._report.run("weight sync", self._check_weight_sync, remedy):
            self._fall_back_to_builtin_engine()

        remedy = "Try actor.strategy=fsdp and model.dtype=float32 to tell the backend from the kernels."
        if self._report.run("train and save", self._check_training, remedy):
            self._report.run("resume", self._check_resume, _SHARED_DISK_REMEDY)
        else:
            self._skip_checks_after("train and save")

    def close(self) -> None:
        """End the workers and the engine. A later check starts new ones."""
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def _skip_checks_after(self, failed: str) -> None:
        for name in _CHECK_ORDER[_CHECK_ORDER.index(failed) + 1 :]:
            self._report.add(name, "skipped", f"it needs {failed} to pass")

    def _fall_back_to_builtin_engine(self) -> None:
        """Let training still be tested, on new workers, since a failure may have left the old ones in a collective."""
        self.close()
        self._config.rollout.name = BUILTIN_ENGINE
        self._config.rollout.python = None

    def _check_device(self) -> str:
        trainer = self._config.trainer
        platform = get_platform(trainer.device)
        if trainer.launcher == "ray" and os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            return f"{platform.name}, on the cluster at {os.environ['RAY_ADDRESS']}"
        fell_back_to_cpu = trainer.device == AUTO and platform.is_cpu
        if reason := (get_platform("cuda") if fell_back_to_cpu else platform).diagnose_unusable_device():
            raise CheckFailed(f"{reason} To train on the CPU, set trainer.device=cpu.")
        if not (count := platform.device_count()):
            platform.prepare_worker(1)  # Raises the error that a worker would.
        return f"{count} of {platform.name}"

    def _start_pools(self) -> list[Pool]:
        """Return the trainer's pool and any disaggregated rollout pool, which start if they are not running."""
        self._resources = resources = self._resources or ClusterResources(self._config)
        return [resources.pool(name) for name in ("trainer", "rollout") if getattr(self._config, name).n_gpus_per_node]

    def _check_workers(self) -> str:
        """Start a worker on every rank, and check that each has the driver's disk and library versions."""
        smoke.write_inputs(self._config, get_platform(self._config.trainer.device), self._directory)
        self._worker_groups = [WorkerGroup(pool, "doctor", DoctorWorker) for pool in self._start_pools()]
        shared_file = self._directory / smoke.PROMPTS_FILE
        ranks: list[RankEnvironment] = [rank for group in self._worker_groups for rank in group.describe(shared_file)]
        driver_versions = read_installed_versions()
        for rank in ranks:
            if not rank.sees_shared_file:
                raise CheckFailed(f"{rank.hostname} does not see {self._directory.parent}. {_SHARED_DISK_REMEDY}")
            for name in ("torch", "transformers"):  # Their objects are pickled between the driver and the workers.
                if driver_versions[name].partition("+")[0] != rank.versions.get(name, "").partition("+")[0]:
                    raise CheckFailed(
                        f"{rank.hostname} has {name} {rank.versions.get(name)}, and the driver "
                        f"{driver_versions[name]}. Install one version on every node."
                    )
        devices = Counter(rank.device for rank in ranks)
        return "; ".join(f"{count} on {device}" for device, count in devices.items())

    def _check_collective(self) -> str:
        if not all(is_right for group in self._worker_groups for is_right in group.check_all_reduce()):
            raise CheckFailed(
                "An all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1; if that fixes it, turn off ACS in the BIOS."
            )
        pools = [group.pool for group in self._worker_groups]
        sizes = " and ".join(str(pool.size) for pool in pools)
        return f"an all-reduce over {sizes} rank(s), by {pools[0].platform.collective_backend}"

    def _report_kernels(self) -> None:
        """Test the kernels on every rank, and add a result for each kernel."""
        if self._worker_groups[0].pool.platform.is_cpu:
            remedy = "Install g++, or name a C++17 compiler in CXX, and empty ~/.cache/verl-like."
        else:
            remedy = "Reinstall its package for this torch and this device, or uninstall it."
        model_path = self._config.model.path
        try:
            errors_by_rank = [errors for group in self._worker_groups for errors in group.check_kernels(model_path)]
        except Exception as error:  # A kernel may crash its process.
            self.close()
            self._report.add("kernels", "failed", f"{describe_error(error)}. {remedy}")
            return
        for kernel in dict.fromkeys(kernel for errors in errors_by_rank for kernel in errors):
            failed_ranks = [rank for rank, errors in enumerate(errors_by_rank) if errors.get(kernel)]
            if not failed_ranks:
                self._report.add(f"kernel ({kernel})", "passed", "it matches its reference")
                continue
            rank = failed_ranks[0]
            advice = "Install tested versions of torch and Transformers." if kernel == PACKING_CHECK else remedy
            detail = f"On rank {rank}: {errors_by_rank[rank][kernel]}. Training would take a slower path. {advice}"
            self._report.add(f"kernel ({kernel})", "failed", detail)

    def _run_job(self, dataflow: Callable[[Job], T], config: Config) -> T:
        """Run a dataflow. All jobs share the workers and one engine, whose start takes longer than all else."""
        pools = self._start_pools()
        resources = self._resources
        assert resources
        if not resources.shared_fleet:
            spec = build_rollout_spec(
                config,
                model_source(config),
                resources.platform,
                pool=pool_shape(config, "rollout", resources.platform),
                max_model_len=smoke.MAX_MODEL_LEN,
            )
            if spec.python and not self._has_user_timeout:  # The engine has a process of its own to start.
                for pool in pools:
                    pool.set_call_timeout(_ENGINE_TIMEOUT_SECONDS)
            resources.start_shared_fleet(spec)
        with Job(config, resources=resources) as job:
            return dataflow(job)

    def _check_weight_sync(self) -> str:
        config = copy.deepcopy(self._config)
        config.trainer.default_local_dir += "_of_weight_sync"
        config.trainer.save_freq = -1
        config.trainer.final_model = False
        difference = self._run_job(smoke.run_weight_sync, config)

        assert self._resources and self._resources.shared_fleet
        spec = self._resources.shared_fleet.spec
        version = read_version_in(spec.python, spec.engine) if spec.python and spec.engine in TESTED_VERSIONS else None
        engine = f"{spec.engine} {version}" if version else spec.engine
        detail = f"{engine} took two updates, and its log-probs are off by {difference:.2g}"
        if version and (warning := untested_warning(spec.engine, version)):
            return f"{detail}. Warning: {warning}"
        return detail

    def _check_training(self) -> str:
        """Train and save, and compare the trainer's log-probs with those of the saved model in Transformers."""
        config = self._config
        self._first_run = result = self._run_job(smoke.run_training, config)
        if not all(0 < norm < math.inf for norm in result.grad_norms):
            raise CheckFailed(
                f"The gradient's norms were {result.grad_norms}. Try model.dtype=float32, or another torch."
            )
        expected = smoke.compute_expected_log_probs(Path(config.trainer.default_local_dir, "final_model"))
        difference = (result.log_probs - expected).abs().mean().item()
        tolerance = _LOG_PROB_TOLERANCES["fp8" if config.actor.megatron.fp8 else result.dtype]
        if not difference < tolerance:  # A NaN fails too.
            raise CheckFailed(
                f"The trainer's log-probs are off by {difference:.2g} from those of Transformers with the saved "
                "weights. Try model.dtype=float32 and actor.strategy=fsdp to tell the kernels from the backend."
            )
        return (
            f"{smoke.NUM_STEPS} steps of GRPO on {config.actor.strategy} in {result.dtype}, "
            f"off by {difference:.2g} from Transformers"
        )

    def _check_resume(self) -> str:
        """Resume from the first run's last checkpoint, and check that the next update is the same in both."""
        first = self._first_run
        assert first
        resumed = self._run_job(smoke.run_training, self._config)
        update_size = (first.updated_log_probs - first.log_probs).abs().mean()
        difference = (resumed.updated_log_probs - first.updated_log_probs).abs().mean()
        trained_again = bool(resumed.grad_norms)
        if trained_again or not difference < _RESUME_TOLERANCE * update_size:
            raise CheckFailed(
                "After loading its checkpoint, the model did not go on as the one that saved it. Put "
                "trainer.default_local_dir on another disk, and install a tested version of torch."
            )
        return "the loaded model's next update is the saved one's"
