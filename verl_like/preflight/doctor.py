"""`verl-like doctor`: tests whether this machine or cluster can train, in under two minutes and with no download."""

import importlib
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from verl_like.compat.guard import untested_warning
from verl_like.config import Config
from verl_like.config.sections.model import has_lora
from verl_like.preflight.doctor_report import CheckFailed, DoctorReport
from verl_like.preflight.versions import read_installed_versions

_SCRATCH_PREFIX = "verl-like-doctor-"


def doctor(config: Config, worker_timeout: float | None = None) -> DoctorReport:
    """Run every check and return the results. `worker_timeout` replaces the short limit on each call to a worker."""
    report = DoctorReport(Path(config.doctor.output).expanduser() if config.doctor.output else None)
    remedy = "Reinstall it in a new environment: pip install --constraint constraints.txt ."
    if not report.run("versions", lambda: _check_versions(config), remedy):
        return report
    from verl_like.preflight.machine import MachineChecks  # Only now is torch known to import.
    from verl_like.preflight.sandbox import report_sandboxes

    report_sandboxes(config, report)
    directory = _create_scratch_directory(config, report)
    try:
        with closing(MachineChecks(config, directory, report, worker_timeout)) as checks:
            checks.run()
    finally:
        # Keep the directory if a failure points to a log in it.
        if not any(str(directory) in failure.detail for failure in report.failures):
            shutil.rmtree(directory, ignore_errors=True)
    return report


def _check_versions(config: Config) -> str:
    """Check that the libraries which this config needs are installed and can be imported."""
    versions = read_installed_versions()
    needed = {"torch": ".", "transformers": "."}  # Each with the argument of `pip install` that brings it.
    if config.trainer.launcher == "ray":
        needed["ray"] = "."
    if config.actor.strategy == "megatron":
        needed["megatron-core"] = ".[megatron]"
    if has_lora(config.model):
        needed["peft"] = ".[lora]"
    for name, requirement in needed.items():
        if name not in versions:
            raise CheckFailed(f"{name} is not installed. Run pip install '{requirement}' in the checkout.")
    for module in ("torch", "transformers", "verl_like.preflight.machine"):
        importlib.import_module(module)
    listed = ", ".join(f"{name} {versions[name]}" for name in ("Python", *needed))
    warnings = filter(None, (untested_warning(name, versions[name]) for name in needed))
    return " ".join([f"{listed}.", *(f"Warning: {warning}" for warning in warnings)])


def _create_scratch_directory(config: Config, report: DoctorReport) -> Path:
    """Check that the run directory's disk is writable, and create a directory there, or else in the temporary one."""
    run = Path(config.trainer.default_local_dir).expanduser().absolute()
    try:
        nearest = next(path for path in (run, *run.parents) if path.exists())
        directory = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=nearest))
    except OSError as error:
        detail = f"{run} cannot be written: {error.strerror}. Set trainer.default_local_dir to a directory that can."
        report.add("run directory", "failed", detail)
        return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
    report.add("run directory", "passed", f"{nearest} has {shutil.disk_usage(nearest).free / 2**30:.0f} GiB free")
    return directory
