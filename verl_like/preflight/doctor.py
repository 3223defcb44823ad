"""`verl-like doctor`: whether this machine or cluster can train, in under two minutes and with no download."""

import importlib
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from verl_like.compat.guard import untested_warning
from verl_like.config import Config
from verl_like.config.schema import has_lora
from verl_like.preflight import versions
from verl_like.preflight.findings import Failure, Findings

_PREFIX = "verl-like-doctor-"


def doctor(config: Config, worker_timeout: float | None = None) -> Findings:
    """Run every check. A call to a worker may take `worker_timeout`, which by default is short."""
    findings = Findings(Path(config.doctor.output).expanduser() if config.doctor.output else None)
    remedy = "Reinstall it in a new environment: pip install --constraint constraints.txt ."
    if not findings.run("versions", lambda: _check_versions(config), remedy):
        return findings
    from verl_like.preflight.machine import MachineChecks  # Only now is torch known to import.

    directory = _scratch_directory(config, findings)
    try:
        with closing(MachineChecks(config, directory, findings, worker_timeout)) as checks:
            checks.run()
    finally:
        if not any(str(directory) in failure.detail for failure in findings.failures):  # It may point to a log.
            shutil.rmtree(directory, ignore_errors=True)
    return findings


def _check_versions(config: Config) -> str:
    found = versions.installed()
    needed = {"torch": ".", "transformers": "."}
    if config.trainer.launcher == "ray":
        needed["ray"] = "."
    if config.actor.strategy == "megatron":
        needed["megatron-core"] = ".[megatron]"
    if has_lora(config.model):
        needed["peft"] = ".[lora]"
    for name, extra in needed.items():
        if name not in found:
            raise Failure(f"{name} is not installed. Run pip install '{extra}' in the checkout.")
    for module in ("torch", "transformers", "verl_like.preflight.machine"):
        importlib.import_module(module)
    listed = ", ".join(f"{name} {found[name]}" for name in ("Python", *needed))
    warnings = filter(None, (untested_warning(name, found[name]) for name in needed))
    return " ".join([f"{listed}.", *(f"Warning: {warning}" for warning in warnings)])


def _scratch_directory(config: Config, findings: Findings) -> Path:
    """A new directory on the disk that the run directory would be on, or else in the temporary one."""
    run = Path(config.trainer.default_local_dir).expanduser().absolute()
    try:
        nearest = next(path for path in (run, *run.parents) if path.exists())
        directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=nearest))
    except OSError as error:
        fault = f"{run} cannot be written: {error.strerror}. Set trainer.default_local_dir to a directory that can."
        findings.add("run directory", "failed", fault)
        return Path(tempfile.mkdtemp(prefix=_PREFIX))
    findings.add("run directory", "passed", f"{nearest} has {shutil.disk_usage(nearest).free / 2**30:.0f} GiB free")
    return directory
