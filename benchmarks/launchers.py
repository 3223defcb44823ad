"""Compare the CPU seconds of a one-worker run under Ray and under the local launcher, over all their processes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from step_time import DTYPES, build_verl_like_command, processor
from workloads import MODEL, WORKLOADS, format_spread, prompts

LAUNCHERS = ("ray", "local")
# Each look takes a core from the run for a moment. A process's time after the last look at it is not counted.
SAMPLE_SECONDS = 0.2
# A process has the first of these kinds whose word is in its command line.
KINDS = {
    "--raylet_socket_name": "raylet",
    "gcs_server": "GCS",
    "_worker.py": "worker",
    "ray::_RankActor": "worker",
    "ray::IDLE": "worker",
    "Agent": "Ray's agents",
    "agent": "Ray's agents",
    "log_monitor": "log monitor",
    "janitor": "janitor",
    "verl_like.rewards": "reward processes",
}


class ProcessTree:
    """The CPU seconds of a command and of all its descendants, with those that have exited."""

    def __init__(self, driver: psutil.Process) -> None:
        self._driver = driver
        self._kinds = {driver: "driver"}
        self._seconds: dict[psutil.Process, float] = {}

    def sample(self) -> Counter[str]:
        """Read every process's clock, and return the seconds so far by kind."""
        with suppress(psutil.Error):
            for process in self._driver.children(recursive=True):
                self._kinds.setdefault(process, "others")
        for process in self._kinds:
            with suppress(psutil.Error):
                if process.is_running():
                    self._seconds[process] = sum(process.cpu_times()[:2])
                    if self._kinds[process] == "others":
                        command = " ".join(process.cmdline())
                        self._kinds[process] = next((KINDS[word] for word in KINDS if word in command), "others")
        by_kind: Counter[str] = Counter()
        for process, seconds in self._seconds.items():
            by_kind[self._kinds[process]] += seconds
        return by_kind


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One run's CPU seconds by kind of process, and the time that it took to start."""

    step: Counter[str]  # The mean of the steps after the first.
    command: Counter[str]
    start_up_seconds: float  # By the wall clock, from the command to the start of the first step.


def measure(launcher: str, options: argparse.Namespace) -> Measurement:
    """Run the workload under a launcher."""
    with tempfile.TemporaryDirectory() as scratch:
        directory, data, log = Path(scratch), Path(scratch, "prompts.json"), Path(scratch, "log")
        data.write_text(json.dumps(prompts(WORKLOADS[options.workload], options.gsm8k, options.steps)))
        command = build_verl_like_command(launcher, options.workload, data, directory, options)
        started = time.monotonic()
        with log.open("w") as output:
            driver = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        tree, metrics = ProcessTree(driver), directory / "metrics.jsonl"
        step_ends: list[tuple[float, Counter[str]]] = []
        is_running = True
        while is_running:
            time.sleep(SAMPLE_SECONDS)
            is_running = driver.status() != psutil.STATUS_ZOMBIE  # Until it is reaped, its clock can still be read.
            steps_done = metrics.read_text().count("\n") if metrics.exists() else 0
            so_far = tree.sample()
            step_ends += [(time.monotonic(), so_far)] * (steps_done - len(step_ends))
        if driver.wait():
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-4000:]}")
        first_step_seconds = json.loads(metrics.read_text().splitlines()[0])["timing_s/step"]
    (first_end, first), (_, last) = step_ends[0], step_ends[-1]
    return Measurement(
        step=Counter({kind: (last[kind] - first[kind]) / (options.steps - 1) for kind in last}),
        command=so_far,
        start_up_seconds=first_end - first_step_seconds - started,
    )


def print_comparison(runs: dict[str, list[Counter[str]]]) -> None:
    """Print each kind of process's seconds under each launcher, and how much more Ray takes in all."""
    print(f"| process | {' | '.join(LAUNCHERS)} |\n|---|---|---|")
    for kind, _ in sum((run for launcher in LAUNCHERS for run in runs[launcher]), Counter()).most_common():
        print(f"| {kind} | {' | '.join(format_spread([run[kind] for run in runs[name]]) for name in LAUNCHERS)} |")
    ray, local = ([run.total() for run in runs[launcher]] for launcher in LAUNCHERS)
    print(f"| all | {format_spread(ray)} | {format_spread(local)} |")
    pairs = ", ".join(f"{one / other - 1:+.1%}" for one, other in zip(ray, local, strict=True))
    print(f"\nRay against local: {statistics.median(ray) / statistics.median(local) - 1:+.1%}. Run by run: {pairs}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workload", choices=WORKLOADS, default="long")
    parser.add_argument("--runs", type=int, default=5, help="of each launcher")
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up, and counts only for the command")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="of compute")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="key=value")
    parser.set_defaults(scale=1)
    options = parser.parse_args()
    if not options.gsm8k.is_file() or options.steps < 2 or options.runs < 1:
        parser.error("give the path of GSM8K's train.jsonl, at least 2 steps and at least 1 run")

    print(f"{options.model} on {processor()}, {psutil.cpu_count()} cores, dtype {options.dtype}.")
    print(f"Medians and ranges of {options.runs} run(s) of {options.steps} steps of `{options.workload}`.", flush=True)
    results: dict[str, list[Measurement]] = {launcher: [] for launcher in LAUNCHERS}
    for _ in range(options.runs):
        for launcher in LAUNCHERS:
            results[launcher].append(measure(launcher, options))
    print("\nCPU seconds of a step:\n")
    print_comparison({launcher: [run.step for run in runs] for launcher, runs in results.items()})
    print("\nCPU seconds of the whole command:\n")
    print_comparison({launcher: [run.command for run in runs] for launcher, runs in results.items()})
    print("\nSeconds from the command to the start of the first step:")
    for launcher, runs in results.items():
        print(f"{launcher}: {format_spread([run.start_up_seconds for run in runs], 1)}")


if __name__ == "__main__":
    main()
