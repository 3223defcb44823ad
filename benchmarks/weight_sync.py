"""Time a weight sync against one plain copy of the same bytes, and measure the memory that it adds."""

import argparse
import asyncio
import re
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch
from step_time import processor

from verl_like.cluster import Pool
from verl_like.config.sections.rollout import RolloutConfig
from verl_like.config.sections.training import FrozenRoleConfig, OptimConfig
from verl_like.fleet import ReplicaFleet
from verl_like.models.loading import ModelSource
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import Platform, get_platform
from verl_like.roles import Model, Rollout
from verl_like.rollout.engine import RolloutSpec
from verl_like.tracking.metrics import StepMetrics
from verl_like.training.engine import TrainEngineSpec

ROOT = Path(__file__).parents[1]
INTERPRETERS = {"hf": None, "hf-process": sys.executable}
INTERPRETERS |= {engine: str(ROOT / f".venv-{engine}/bin/python") for engine in ("vllm", "sglang")}


def plain_copy(platform: Platform, size: int) -> Callable[[], float]:
    """Build a function that times a copy, on every core, between two buffers whose pages are already mapped."""
    source, target = torch.ones(2, size // 4, device=platform.device)

    def seconds() -> float:
        platform.synchronize()
        started = time.perf_counter()
        target.copy_(source)
        platform.synchronize()
        return time.perf_counter() - started

    return seconds


def added_memory(work: Callable[[], None]) -> int:
    """Run `work`, and sum the rise in each process's peak RSS. A shared page counts once, and only if it is new."""

    def total(field: str, file: str = "status") -> int:
        found = 0
        for process in processes:
            with suppress(OSError, TypeError):
                found += int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{process.pid}/{file}").read_text())[1])
        return found * 1024

    def counted_twice() -> int:
        return total("RssShmem") - total("Pss_Shmem", "smaps_rollup")

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    for process in processes:
        with suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = total("VmRSS") - counted_twice()
    work()
    return total("VmHWM") - counted_twice() - before


def measure(engine: str, options: argparse.Namespace) -> str:
    """Measure the weight sync to one engine, and return a row of the table."""
    platform = get_platform()
    source = ModelSource(options.model)
    metrics = StepMetrics()
    launcher = "ray" if options.workers > 1 or options.apart else "local"
    bucket, dtype = int(options.bucket_megabytes * 2**20), platform.compute_dtype(options.dtype)
    with ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        num_pools = 2 if options.apart else 1
        pools = [
            stack.enter_context(Pool(platform, loop, options.workers, launcher=launcher)) for _ in range(num_pools)
        ]
        actor = Model.start(
            "actor",
            pools[0],
            TrainEngineSpec(
                source,
                "lm",
                OptimConfig(),
                options.dtype,
                parallel=ParallelDims.from_config("actor", FrozenRoleConfig(), options.workers),
                has_remote_reader=options.apart or INTERPRETERS[engine] is not None,
            ),
            config=FrozenRoleConfig(),
            total_steps=1,
            metrics=metrics,
        )
        spec = RolloutSpec(
            source,
            options.dtype,
            max_num_seqs=4,
            gpu_memory_utilization=0.3,
            engine=engine.removesuffix("-process"),
            python=INTERPRETERS[engine],
            max_model_len=64,
            enable_sleep_mode=not options.apart,
            bucket_bytes=bucket,
        )
        rollout = Rollout(actor, ReplicaFleet("rollout", pools[-1], spec), probe_ids=range(100, 116), metrics=metrics)
        rollout.fleet.start()
        extra = added_memory(lambda: rollout.weight_sync.send(0))  # The first, which makes the buffers.
        size = actor.workers.info()[0].parameters * dtype.itemsize
        copy, rounds = plain_copy(platform, size), []
        for _ in range(options.rounds):
            actor.restore_version(actor.version + 1)
            metrics.take()
            rollout.sync_weights()
            timings = metrics.take()
            rounds.append((timings["timing_s/update_weights"], copy(), timings["timing_s/probe"]))
    sync, plain, probe = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
    memory = f"{extra / 2**20:.0f} ({extra / bucket:.2f} buckets)" if platform.name == "cpu" else "not measured"
    return (
        f"| {engine} | {size / 2**20:.0f} | {sync:.1f} | {plain:.1f} | {sync / plain:.2f}x | {probe:.0f} | {memory} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--engines", nargs="+", choices=INTERPRETERS, default=["hf", "vllm", "sglang"])
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--workers", type=int, default=1, help="in the trainer's pool, and as many replicas")
    parser.add_argument("--apart", action="store_true", help="disaggregated: generate on a separate pool")
    parser.add_argument("--bucket-megabytes", type=float, default=RolloutConfig().update_weights_bucket_megabytes)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{options.model} on {get_platform().name}; {processor()}, {psutil.cpu_count()} cores\n")
    print("| engine | MiB | sync (ms) | plain copy (ms) | ratio | probe (ms) | added memory (MiB) |")
    print("|---" * 7 + "|")
    for engine in options.engines:
        print(measure(engine, options), flush=True)


if __name__ == "__main__":
    main()
