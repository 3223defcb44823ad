"""Run every check of a GPU host, with no network and no install, in under ten minutes.

It runs doctor, the contract suites in bfloat16, a model that learns from scratch, and the benchmark with its
baselines. A stage that fails or is late stops no other. Logs and results.json are written as it goes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
sys.path.insert(0, str(ROOT))  # It may not be installed.

from verl_like.output import always_replace, move_to_backup, write_text  # noqa: E402

BUNDLE = ROOT / "dist/dependencies.tar.xz"
# The fraction of the time for the stages that share the device. The benchmark then has the device to itself.
UNTIMED_STAGES_FRACTION = 0.45
SECONDS_TO_STOP = 5


class StageRunner:
    """Runs each stage's command in a process group of its own, and keeps results.json up to date."""

    def __init__(self, output: Path, environment: dict[str, str]) -> None:
        self._output = output
        self._environment = environment
        self._lock = threading.Lock()
        self.results: dict[str, dict[str, object]] = {}

    def run(self, name: str, arguments: list[str], deadline: float) -> None:
        """Run Python with these arguments, until `deadline` on the monotonic clock."""
        started = time.monotonic()
        log = self._output / f"{name}.log"
        self._record(name, {"status": "running"})
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            status = "failed" if process.wait(max(deadline - started, 0)) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            os.killpg(process.pid, signal.SIGINT)  # pytest then still prints its failures.
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        last = [line for line in log.read_text(errors="replace").splitlines() if line.strip()][-1:]
        self._record(name, {"status": status, "seconds": round(time.monotonic() - started), "last_line": "".join(last)})
        print(f"{status}: {name}, after {time.monotonic() - started:.0f} s. {''.join(last)}", flush=True)

    def _record(self, name: str, result: dict[str, object]) -> None:
        with self._lock:
            self.results[name] = result
            write_text(self._output / "results.json", json.dumps(self.results, indent=1) + "\n", always_replace)


def build_commands(device: str, output: Path, scratch: Path) -> dict[str, list[str]]:
    """Return Python's arguments for each stage, by name. The last stage is the timed one."""
    on_device = f"trainer.device={device}"
    cores = len(os.sched_getaffinity(0))
    doctor = ["doctor", on_device, f"doctor.output={output / 'doctor.json'}", f"trainer.default_local_dir={scratch}"]
    doctor.append("trainer.worker_timeout=240")  # Its workers start beside the other stages'.
    pytest = ["-m", "pytest", "-m", "contract and not engines and not cluster", "--exhaustive", "-v", "--tb=short"]
    pytest += ["--device", device, "--dtype", "bfloat16", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    # Each of pytest's processes has a CUDA context, and the other stages need cores too.
    pytest += ["-n", str(min(max(cores * 5 // 8, 2), 10)), "--basetemp", str(scratch / "tests")]
    return {
        "doctor": ["-c", "from verl_like.cli import command; command()", *doctor],
        "contract": pytest,
        "learning": ["benchmarks/from_scratch.py", on_device],
        # A CPU would need hours for the GPU's batch.
        "step_time": ["benchmarks/random_weights.py", *(["--small"] if device == "cpu" else []), on_device],
    }


def main() -> None:
    """Run the stages, and exit with status 1 unless all pass."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/check_gpu"), help="a directory for the results")
    parser.add_argument("--device", default="cuda", help="cpu is a rehearsal, with small batches in the benchmark")
    parser.add_argument("--bundle", type=Path, help=f"what bundle_dependencies.sh wrote; {BUNDLE.name} if that exists")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all stages")
    parser.add_argument("--stages", nargs="+", choices=list(build_commands("", ROOT, ROOT)), help="by default all")
    options = parser.parse_args()
    started = time.monotonic()
    output = options.output.absolute()
    bundle = options.bundle or (BUNDLE if BUNDLE.exists() else None)
    if bundle and not bundle.is_file():
        parser.error(f"there is no {bundle}. Make it with scripts/bundle_dependencies.sh.")
    output.mkdir(parents=True, exist_ok=True)
    names = ["results.json", "doctor.json", *(f"{stage}.log" for stage in build_commands("", ROOT, ROOT))]
    move_to_backup([output / name for name in names], output)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, ThreadPoolExecutor() as threads:
        scratch = Path(name)
        if bundle:
            with tarfile.open(bundle) as archive:
                archive.extractall(scratch, filter="data")
        path = os.pathsep.join(filter(None, [str(ROOT), str(scratch / "site"), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of many processes would compile the bundle.
        stages = StageRunner(output, environment)
        seconds = options.minutes * 60 - SECONDS_TO_STOP
        commands = build_commands(options.device, output, scratch)
        selected = {stage: args for stage, args in commands.items() if not options.stages or stage in options.stages}
        timed = selected.pop("step_time", None)
        deadline = started + seconds * (UNTIMED_STAGES_FRACTION if timed else 1)
        for running in [threads.submit(stages.run, *stage, deadline) for stage in selected.items()]:
            running.result()
        if timed:
            stages.run("step_time", timed, started + seconds)
    print(f"The logs and results.json are in {output}")
    sys.exit(any(result["status"] != "passed" for result in stages.results.values()))


if __name__ == "__main__":
    main()
