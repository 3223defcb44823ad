"""Measure what a checkpoint costs each rank: while training waits for it, and afterwards in the background."""

# ruff: noqa: SLF001

import argparse
import asyncio
import statistics
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from torch import Tensor

from verl_like.cluster import Pool, WorkerGroup, broadcast
from verl_like.config.sections.training import OptimConfig, TrainedRoleConfig
from verl_like.models.loading import ModelSource
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import Platform, get_platform
from verl_like.roles import Model
from verl_like.tracking.metrics import StepMetrics
from verl_like.training.engine import TrainEngineSpec


class SaveMeter:
    """A worker that times the saves of the model's worker on its rank."""

    def __init__(self, platform: Platform) -> None:
        pass

    @broadcast
    def save(self, worker: Any, directory: Path) -> tuple[float, float, float, float]:
        """Return the CPU seconds that training waits, the MiB staged and all-gathered then, and the later seconds."""
        writer, may_write = worker._checkpoint_writer, threading.Event()
        stage, weights, staged, gathered = writer.stage, worker.engine.weights, [], []

        def count_staged(*arguments: Any) -> Tensor:
            staged.append((copy := stage(*arguments)).nbytes)
            return copy

        writer.stage = count_staged
        worker.engine.weights = lambda: (gathered.append(pair[1].nbytes) or pair for pair in weights())
        # Holds the background work back, to time it apart. Not for ever: a save with no room to stage waits for it.
        writer._executor.submit(may_write.wait, 60)
        started = time.process_time()
        worker.save(directory)
        resumed = time.process_time()
        may_write.set()
        writer._executor.submit(lambda: None).result()
        del writer.stage, worker.engine.weights
        return resumed - started, sum(staged) / 2**20, sum(gathered) / 2**20, time.process_time() - resumed


def main() -> None:
    """Print a table with a row for each rank."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--layers", type=int, default=8, help="of 4.2M parameters each")
    parser.add_argument("--saves", type=int, default=3, help="after one that warms up")
    options = parser.parse_args()
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 1024}
    config = TrainedRoleConfig(optim=OptimConfig())
    with TemporaryDirectory() as scratch, asyncio.Runner() as runner:
        llama = transformers.LlamaConfig(num_hidden_layers=options.layers, **shape)
        transformers.LlamaForCausalLM(llama).save_pretrained(scratch)
        parallel = ParallelDims.from_config("actor", config, options.workers)
        spec = TrainEngineSpec(ModelSource(scratch), optim=config.optim, dtype="bfloat16", parallel=parallel)
        with Pool(get_platform(), runner.get_loop(), options.workers) as pool:
            actor = Model.start("actor", pool, spec, config=config, total_steps=1, metrics=StepMetrics())
            meters = WorkerGroup(pool, "meter", SaveMeter)
            saves = [meters.save(actor.workers, Path(scratch, str(number))) for number in range(options.saves + 1)]
    print("| Rank | CPU seconds while training waits | MiB staged | MiB all-gathered | CPU seconds afterwards |")
    print("|---|---|---|---|---|")
    for rank, measured in enumerate(zip(*saves[1:], strict=True)):
        waited, staged, gathered, later = map(statistics.median, zip(*measured, strict=True))
        print(f"| {rank} | {waited:.2f} | {staged:.0f} | {gathered:.0f} | {later:.2f} |")


if __name__ == "__main__":
    main()
