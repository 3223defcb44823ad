"""Doctor's checks of the devices, the workers and the engine. Each skips if one that it needs has failed."""

import copy
import math
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from verl_like.cluster import Pool, WorkerGroup
from verl_like.compat.guard import untested_warning
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.errors import describe_error
from verl_like.job import Job
from verl_like.job.placement import pool_shape
from verl_like.job.resources import ClusterResources
from verl_like.platforms import get_platform
from verl_like.preflight import trial, versions
from verl_like.preflight.findings import Failure, Findings
from verl_like.preflight.worker import DoctorWorker
from verl_like.roles.specs import model_source
from verl_like.rollout.engine import REMOTE
from verl_like.rollout.selection import build_rollout_spec

T = TypeVar("T")

_SECONDS_TO_ANSWER, _SECONDS_FOR_AN_ENGINE = 75.0, 600.0  # At its first start, an engine compiles kernels.
_LOG_PROB_GAPS = {"float32": 0.01, "bfloat16": 0.1, "fp8": 0.3}  # Means, far above what rounding gives this model.
_RESUME_GAP = 0.2  # Of how far an update moves the log-probs. A lost optimizer state goes above it.
_NETWORK = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface by which all the nodes reach each other, or unset "
    "them, and let them through the firewall."
)
_ORDER = ("device", "workers", "collective", "kernels", "weight sync", "train and save", "resume")


class MachineChecks:
    def __init__(self, user: Config, directory: Path, findings: Findings, worker_timeout: float | None) -> None:
        self._directory, self._findings, self._is_patient = directory, findings, worker_timeout is not None
        self._config = trial.trial_config(user, directory)
        self._config.trainer.worker_timeout = worker_timeout or _SECONDS_TO_ANSWER
        self._resources: ClusterResources | None = None
        self._workers: list[WorkerGroup] = []

    def run(self) -> None:
        needed = (
            ("device", self._device, "Check the driver, and that torch is built for it."),
            ("workers", self._start_workers, _NETWORK),
            ("collective", self._collective, f"{_NETWORK} NCCL_DEBUG=INFO shows what it tried."),
        )
        for name, check, remedy in needed:
            if not self._findings.run(name, check, remedy):
                return self._skip_after(name)
        self._kernels()
        if self._config.rollout.name == REMOTE:
            self._findings.add("weight sync", "skipped", "remote servers hold your own model, and not a trial's")
            self._use_our_engine()
        elif not self._findings.run("weight sync", self._weight_sync, "See the engine's log, or set rollout.name=hf."):
            self._use_our_engine()
        remedy = "Try actor.strategy=fsdp and model.dtype=float32 to tell the backend from the kernels."
        if not self._findings.run("train and save", self._train, remedy):
            return self._skip_after("train and save")
        self._findings.run("resume", self._resume, "Put trainer.default_local_dir on a disk that every node shares.")

    def close(self) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def _skip_after(self, failed: str) -> None:
        for name in _ORDER[_ORDER.index(failed) + 1 :]:
            self._findings.add(name, "skipped", f"it needs {failed} to pass")

    def _use_our_engine(self) -> None:
        """Training is still tried, and on new workers, since a failure may have left these in a collective."""
        self.close()
        self._config.rollout.name, self._config.rollout.python = "hf", None

    def _device(self) -> str:
        trainer, platform = self._config.trainer, get_platform(self._config.trainer.device)
        if trainer.launcher == "ray" and os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            return f"{platform.name}, on the cluster at {os.environ['RAY_ADDRESS']}"
        fell_back = trainer.device == AUTO and platform.is_cpu
        if fault := (get_platform("cuda") if fell_back else platform).diagnose_unusable_device():
            raise Failure(f"{fault} To train on the CPU, set trainer.device=cpu.")
        if not (count := platform.device_count()):
            platform.prepare_worker(1)  # For its error.
        return f"{count} of {platform.name}"

    def _pools(self) -> list[Pool]:
        self._resources = resources = self._resources or ClusterResources(self._config)
        return [resources.pool(name) for name in ("trainer", "rollout") if getattr(self._config, name).n_gpus_per_node]

    def _start_workers(self) -> str:
        trial.write_inputs(self._config, get_platform(self._config.trainer.device), self._directory)
        self._workers = [WorkerGroup(pool, "doctor", DoctorWorker) for pool in self._pools()]
        ranks = [rank for group in self._workers for rank in group.describe(self._directory / "prompts.json")]
        ours = versions.installed()
        for host, _, theirs, sees_file in ranks:
            if not sees_file:
                raise Failure(
                    f"{host} does not see {self._directory.parent}. Put trainer.default_local_dir on a disk that every "
                    "node shares."
                )
            for name in ("torch", "transformers"):  # Their objects travel between the two.
                if ours[name].partition("+")[0] != theirs.get(name, "").partition("+")[0]:
                    raise Failure(
                        f"{host} has {name} {theirs.get(name)}, and the driver {ours[name]}. Install one version on "
                        "every node."
                    )
        devices = Counter(device for _, device, *_ in ranks)
        return "; ".join(f"{count} on {device}" for device, count in devices.items())

    def _collective(self) -> str:
        if not all(is_right for group in self._workers for is_right in group.all_reduce()):
            raise Failure(
                "An all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1; if that mends it, turn off ACS in the BIOS."
            )
        pools = [group.pool for group in self._workers]
        sizes = " and ".join(str(pool.size) for pool in pools)
        return f"an all-reduce over {sizes} rank(s), by {pools[0].platform.collective_backend}"

    def _kernels(self) -> None:
        is_cpu = self._workers[0].pool.platform.is_cpu
        remedy = (
            "Install g++, or name a C++17 compiler in CXX, and empty ~/.cache/verl-like."
            if is_cpu
            else "Reinstall its package for this torch and this device, or uninstall it."
        )
        try:
            ranks = [rank for group in self._workers for rank in group.check_kernels(self._config.model.path)]
        except Exception as error:  # A kernel may crash its process.
            self.close()
            return self._findings.add("kernels", "failed", f"{describe_error(error)}. {remedy}")
        for name in dict.fromkeys(name for faults in ranks for name in faults):
            if faulty := [(rank, faults[name]) for rank, faults in enumerate(ranks) if faults.get(name)]:
                advice = "Install tested versions of torch and Transformers." if name == "sequence packing" else remedy
                detail = "On rank {}: {}. Training would take a slower path.".format(*faulty[0])
                self._findings.add(f"kernel ({name})", "failed", f"{detail} {advice}")
            else:
                self._findings.add(f"kernel ({name})", "passed", "it matches its reference")

    def _job(self, dataflow: Callable[[Job], T], config: Config) -> T:
        """Every job shares the workers and one engine, whose start takes longer than all else."""
        pools = self._pools()
        resources = self._resources
        assert resources
        if not resources.shared_fleet:
            shape = pool_shape(config, "rollout", resources.platform)
            spec = build_rollout_spec(config, model_source(config), resources.platform, shape, trial.LONGEST_SEQUENCE)
            for pool in () if self._is_patient or not spec.python else pools:
                pool.timeout = _SECONDS_FOR_AN_ENGINE
            resources.start_shared_fleet(spec)
        with Job(config, resources=resources) as job:
            return dataflow(job)

    def _weight_sync(self) -> str:
        config = copy.deepcopy(self._config)
        config.trainer.default_local_dir += "_of_weight_sync"
        config.trainer.save_freq, config.trainer.final_model = -1, False
        gap = self._job(trial.sync_weights, config)
        assert self._resources and self._resources.shared_fleet
        spec = self._resources.shared_fleet.spec
        version = (
            spec.python and spec.engine in versions.TESTED_VERSIONS and versions.installed_in(spec.python, spec.engine)
        )
        engine = f"{spec.engine} {version}" if version else spec.engine
        detail = f"{engine} took two updates, and its log-probs are off by {gap:.2g}"
        warning = version and untested_warning(spec.engine, version)
        return f"{detail}. Warning: {warning}" if warning else detail

    def _train(self) -> str:
        self._unbroken = ending = self._job(trial.train, self._config)
        if not all(0 < norm < math.inf for norm in ending.grad_norms):
            raise Failure(f"The gradient's norms were {ending.grad_norms}. Try model.dtype=float32, or another torch.")
        expected = trial.reference_log_probs(Path(self._config.trainer.default_local_dir, "final_model"))
        allowed = _LOG_PROB_GAPS["fp8" if self._config.actor.megatron.fp8 else ending.dtype]
        if not (gap := (ending.log_probs - expected).abs().mean().item()) < allowed:
            raise Failure(
                f"The trainer's log-probs are off by {gap:.2g} from those of Transformers with the saved weights. Try "
                "model.dtype=float32 and actor.strategy=fsdp to tell the kernels from the backend."
            )
        backend = self._config.actor.strategy
        return f"{trial.STEPS} steps of GRPO on {backend} in {ending.dtype}, off by {gap:.2g} from Transformers"

    def _resume(self) -> str:
        resumed, unbroken = self._job(trial.train, self._config), self._unbroken
        moved = (unbroken.updated - unbroken.log_probs).abs().mean()
        if resumed.grad_norms or not (resumed.updated - unbroken.updated).abs().mean() < _RESUME_GAP * moved:
            raise Failure(
                "After loading its checkpoint, the model did not go on as the one that saved it. Put "
                "trainer.default_local_dir on another disk, and install a tested version of torch."
            )
        return "the loaded model's next update is the saved one's"
