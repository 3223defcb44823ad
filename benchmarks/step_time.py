"""Time a GRPO step in verl_like and in TRL, one after the other, on the same prompts."""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import psutil
from workloads import MODEL, WORKLOADS, format_ratio, format_spread, prompts

HERE = Path(__file__).parent
DTYPES = ("auto", "bfloat16", "float32")


def build_verl_like_command(
    launcher: str, name: str, data: Path, directory: Path, options: argparse.Namespace
) -> list[str]:
    """Build the command that runs the workload `name` in verl_like."""
    workload = WORKLOADS[name]
    settings = {
        "algorithm": "grpo",
        "model.path": options.model,
        "model.dtype": options.dtype,
        "data.train_files": data,
        "data.shuffle": False,
        "data.train_batch_size": workload.prompts * options.scale,
        "data.max_prompt_length": 2048,
        "data.max_response_length": workload.response_tokens,
        "rollout.n": workload.samples,
        "reward.custom_reward_function.path": HERE / "workloads.py",
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": options.steps,
        "trainer.launcher": launcher,
        "trainer.save_freq": -1,
        "trainer.default_local_dir": directory,
    }
    return [
        sys.executable,
        "-m",
        "main_ppo",
        *(f"{key}={value}" for key, value in settings.items()),
        *options.overrides,
    ]


def build_trl_command(
    generation: str, name: str, data: Path, directory: Path, options: argparse.Namespace
) -> list[str]:
    """Build the command that runs the workload `name` in TRL, with the given generation backend."""
    python = options.vllm_python if generation == "vllm" else sys.executable
    arguments = (
        options.model,
        json.dumps(asdict(WORKLOADS[name])),
        generation,
        options.dtype,
        data,
        options.steps,
        directory,
    )
    return [str(part) for part in (python, HERE / "trl_peer.py", *arguments)]


PEERS = {"trl": "transformers", "trl_vllm": "vllm", "trl_continuous": "continuous"}
SYSTEMS = {
    "verl_like": partial(build_verl_like_command, "ray"),
    "verl_like_local": partial(build_verl_like_command, "local"),
}
SYSTEMS |= {name: partial(build_trl_command, generation) for name, generation in PEERS.items()}


def run_measuring_memory(arguments: list[str], log: Path) -> int:
    """Run a command, and return the peak bytes of its process tree: an upper bound, as each process's peak is added."""
    with log.open("w") as output:
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)
    peaks: dict[int, int] = {}
    max_total = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peaks = {member.pid: read_peak_rss(member) for member in [process, *process.children(recursive=True)]}
        max_total = max(max_total, sum(peaks.values()))
        time.sleep(1)
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{log.read_text()[-4000:]}")
    return max_total


def read_peak_rss(process: psutil.Process) -> int:
    """Return a process's peak resident set size, or where that is unknown, its current one."""
    with suppress(OSError):
        if high_water := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
            return int(high_water[1]) * 1024
    return process.memory_info().rss


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One system's timed steps on one workload."""

    seconds: list[float]
    rates: list[float]  # Response tokens per second.
    peak_gib: float
    floor: float  # The compute-bound time's fraction of the steps, or 0 if the system does not report it.

    def format_cells(self) -> str:
        floor = f"{self.floor:.0%}" if self.floor else ""
        return f"{format_spread(self.seconds, 1)} | {format_spread(self.rates, 1)} | {self.peak_gib:.2f} | {floor}"


def measure(system: str, name: str, options: argparse.Namespace) -> Measurement:
    """Run a workload in a system. The first step is warm-up."""
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as scratch:
        directory, data = Path(scratch), Path(scratch, "prompts.json")
        data.write_text(json.dumps(prompts(workload, options.gsm8k, options.steps * options.scale)))
        peak = run_measuring_memory(SYSTEMS[system](name, data, directory, options), directory / "log")
        steps = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()][1:]
    seconds = [step["timing_s/step"] for step in steps]
    responses = workload.prompts * workload.samples * options.scale
    return Measurement(
        seconds=seconds,
        rates=[responses * step["response_length/mean"] / step["timing_s/step"] for step in steps],
        peak_gib=peak / 2**30,
        floor=sum(step.get("perf/floor_s", 0) for step in steps) / sum(seconds),
    )


def processor() -> str:
    """Describe this machine's CPU."""
    with suppress(OSError):
        info = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        bf16 = "with" if "avx512_bf16" in info.get("flags", "") else "without"
        return f"{info.get('model name')}, family {info.get('cpu family')}, {bf16} native bf16"
    return platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["verl_like", *PEERS])
    parser.add_argument("--vllm-python", default=HERE.parent / ".venv-vllm/bin/python", help="one with vLLM and TRL")
    parser.add_argument("--scale", type=int, default=1, help="this many times the prompts, for verl_like alone")
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up, and is not counted")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="of compute, in every system")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="key=value", help="for verl_like")
    options = parser.parse_args()
    if not options.gsm8k.is_file() or options.steps < 2:
        parser.error("give the path of GSM8K's train.jsonl, and at least 2 steps")
    if options.scale != 1 and PEERS.keys() & options.systems:
        parser.error("--scale needs --systems verl_like")

    print(f"{options.model} on {processor()}, {psutil.cpu_count()} cores, dtype {options.dtype}.")
    print(f"Medians and ranges of {options.steps - 1} step(s), after a warm-up step.\n")
    print("| workload | system | step (s) | response tokens/s | peak memory (GiB) | floor |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in options.workloads:
        rates = {}
        for system in options.systems:
            measurement = measure(system, name, options)
            rates[system] = measurement.rates
            print(f"| {name} | {system} | {measurement.format_cells()} |", flush=True)
        if "verl_like" in rates and (peer_rates := [rates[peer] for peer in PEERS if peer in rates]):
            speedup = format_ratio(rates["verl_like"], max(peer_rates, key=statistics.median))
            print(f"| {name} | against the fastest peer | | {speedup} | | |", flush=True)


if __name__ == "__main__":
    main()
