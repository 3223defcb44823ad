"""Compare the throughput of asynchronous off-policy RL and synchronous RL, with slow tools and with instant ones."""

import argparse
import asyncio
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from step_time import processor

PROMPTS, SAMPLES = 4, 4
DELAY_SIGMA = 1.2
MAX_DELAY_SECONDS = 50.0


class SlowTool:
    """An environment that stands in for a tool with log-normal latency, fixed by the episode's seed.

    It replies to every turn, since a model this small makes no tool calls.
    """

    def __init__(self, median: float) -> None:
        self.median = median

    def reset(self, seed: int) -> None:
        self.rng = random.Random(seed)

    async def step(self, response: str) -> tuple[str, float, bool]:
        await asyncio.sleep(min(self.median * math.exp(self.rng.gauss(0, DELAY_SIGMA)), MAX_DELAY_SECONDS))
        reward = zlib.crc32(response.encode()) / 2**32  # It varies within a group, so no group is skipped.
        return "Check it.", reward, False


def measure(median: float, staleness: int, steps: int) -> tuple[float, float, float]:
    """Return the samples per second, and the fractions of time in which the trainer and the engine are idle.

    All steps count, so that filling the pipeline does too.
    """
    with tempfile.TemporaryDirectory() as scratch:
        tool = "+rollout.agent.environments.tool"
        settings = [f"{tool}.class_name={Path(__file__).absolute()}:SlowTool", f"{tool}.config.median={median}"]
        settings += [f"data.train_batch_size={PROMPTS}", f"rollout.n={SAMPLES}", f"rollout.max_staleness={staleness}"]
        settings += ["data.max_response_length=32", "rollout.multi_turn.max_assistant_turns=2", "data.val_files=null"]
        settings += [f"trainer.total_training_steps={steps}", "trainer.save_freq=-1", "actor.optim.lr=1e-6"]
        command = [sys.executable, "-m", "main_ppo", "--config-name", "quickstart", *settings]
        subprocess.run([*command, f"trainer.default_local_dir={scratch}"], check=True, stdout=subprocess.DEVNULL)
        lines = [json.loads(line) for line in Path(scratch, "metrics.jsonl").read_text().splitlines()]
    seconds = [line["timing_s/step"] for line in lines]
    trainer, engine = (
        statistics.fmean([line[f"perf/idle/{side}"] for line in lines], seconds) for side in ("trainer", "rollout")
    )
    return steps * PROMPTS * SAMPLES / sum(seconds), trainer, engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--medians", nargs="+", type=float, default=[2.0, 0.0], help="median delays, in seconds")
    parser.add_argument("--staleness", nargs="+", type=int, default=[0, 4], help="the ratios are to the first")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    print(f"{processor()}\n\n| median delay (s) | staleness | samples/s | trainer idle | engine idle |")
    print("|---" * 5 + "|")
    for median in options.medians:
        first = 0.0
        for staleness in options.staleness:
            rate, trainer, engine = measure(median, staleness, options.steps)
            first = first or rate
            row = f"| {median:g} | {staleness} | {rate:.2f} ({rate / first:.2f}x) | {trainer:.0%} | {engine:.0%} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
