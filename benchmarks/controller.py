"""Measure the driver's CPU time in a GRPO step with a KL loss: the real driver and Ray, against stand-in workers.

Each case runs in a process of its own. Prompts have about 256 tokens, and responses from 1 to 512.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import transformers
from many_ranks import ManyRanks, many_ranks
from stand_ins import stand_in_workers
from step_time import HERE, processor
from workloads import MODEL

from verl_like import load_config
from verl_like.dataflows.ppo import ppo
from verl_like.job import Job

GROUP_SIZE, PROMPT_WORDS, MAX_RESPONSE_TOKENS = 8, 226, 512
MINI_BATCHES = 2
CASES = ["4096:1x1", "40960:1x1", "4096:32x1", "40960:32x1", "4096:32x8", "4096:32x32"]


class Measured(Exception):
    """Ends a run once its steps are measured."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The last step's tokens, and the CPU seconds and bytes up to its end."""

    response_tokens: int
    driver: float
    reward_processes: dict[int, float]
    relay: float
    bytes_sent: int

    def since(self, before: "Reading") -> dict[str, float]:
        """The figures of one step."""
        rewards = (seconds - before.reward_processes.get(pid, 0) for pid, seconds in self.reward_processes.items())
        return {
            "response_tokens": self.response_tokens,
            "driver": self.driver - before.driver,
            "reward_process": max(rewards, default=0),
            "relay": self.relay - before.relay,
            "bytes_sent": self.bytes_sent - before.bytes_sent,
        }


def write_inputs(directory: Path, num_prompts: int) -> None:
    """Save a one-layer Llama with a real tokenizer, and prompts of random words."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(directory)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    words = sorted(token[1:] for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())
    generator = random.Random(0)
    with (directory / "rows.jsonl").open("w") as file:
        for _ in range(num_prompts):
            question = " ".join(generator.choices(words, k=PROMPT_WORDS))
            print(json.dumps({"prompt": [{"role": "user", "content": question}]}), file=file)


def read_reward_processes() -> dict[int, float]:
    """The CPU seconds so far of each process that scores for the driver."""
    children = (each for each in psutil.Process().children() if "verl_like.rewards.process" in each.cmdline())
    return {child.pid: sum(child.cpu_times()[:2]) for child in children}


def measure(sequences: int, steps: int, overrides: list[str], ranks: ManyRanks | None = None) -> dict[str, float]:
    """Train in this process, and return the medians of the steps after the first."""
    prompts = sequences // GROUP_SIZE
    readings: list[Reading] = []

    def on_step_end(metrics: Mapping[str, Any]) -> bool:
        readings.append(
            Reading(
                response_tokens=metrics["perf/response_tokens"],
                driver=time.process_time(),
                reward_processes=read_reward_processes(),
                relay=ranks.read_relay_seconds() if ranks else 0,
                bytes_sent=ranks.count_bytes_sent() if ranks else job.actor().workers.pool.bytes_sent,
            )
        )
        if len(readings) > steps:
            raise Measured
        return False

    with tempfile.TemporaryDirectory() as scratch, stand_in_workers(), suppress(Measured):
        write_inputs(Path(scratch), prompts * 2)
        settings = {
            "algorithm": "grpo",
            "model.path": scratch,
            "data.train_files": f"{scratch}/rows.jsonl",
            "data.train_batch_size": prompts,
            "data.max_response_length": MAX_RESPONSE_TOKENS,
            "rollout.n": GROUP_SIZE,
            "rollout.name": "hf",
            "actor.use_kl_loss": True,
            "actor.ppo_mini_batch_size": prompts // MINI_BATCHES,
            "reward.custom_reward_function.path": HERE / "workloads.py",
            "trainer.total_training_steps": steps + 2,
            "trainer.save_freq": -1,
            "trainer.default_local_dir": f"{scratch}/run",
        }
        config = load_config([*(f"{key}={value}" for key, value in settings.items()), *overrides])
        with Job(config, on_step_end=on_step_end) as job:
            ppo(job)
    by_step = [after.since(before) for before, after in pairwise(readings)]
    return {name: statistics.median(step[name] for step in by_step) for name in by_step[0]}


def measure_case(case: str, steps: int, overrides: list[str]) -> dict[str, float]:
    """Measure a case such as `4096:32x8`, which has 32 data-parallel shares of 8 ranks each."""
    sequences, dp_size, model_parallel = map(int, re.split("[:x]", case))
    if dp_size * model_parallel == 1:
        return measure(sequences, steps, overrides)
    with many_ranks(dp_size, model_parallel) as ranks:
        return measure(sequences, steps, [*ranks.overrides, *overrides], ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="SEQUENCES:DPxMODEL_PARALLEL")
    parser.add_argument("--steps", type=int, default=3, help="that are measured, after one that is not")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further settings")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        print(json.dumps(measure_case(options.cases[0], options.steps, options.set)))
        return
    print(f"{processor()}\n")
    print("| Case | Response tokens | Driver (s) | Busiest reward process (s) | Busiest relay (s) | Sent (MB) |")
    print("|---" * 6 + "|")
    for case in options.cases:
        command = [sys.executable, __file__, case, "--in-process", f"--steps={options.steps}", "--set", *options.set]
        result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        seconds = " | ".join(f"{result[name]:.2f}" for name in ("driver", "reward_process", "relay"))
        tokens, megabytes = result["response_tokens"] / 1e6, result["bytes_sent"] / 1e6
        print(f"| {case} | {tokens:.1f} M | {seconds} | {megabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
