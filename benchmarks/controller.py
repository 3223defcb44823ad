"""Measure the driver's CPU time in a GRPO step with a KL loss: the real driver and Ray, against stand-in workers.

Each case runs in a process of its own. Prompts have about 256 tokens, and responses from 1 to 512.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import transformers
from stand_ins import stand_in_workers
from step_time import HERE, processor
from workloads import MODEL

from verl_like import load_config
from verl_like.dataflows.ppo import ppo
from verl_like.job import Job

GROUP_SIZE, PROMPT_WORDS, MAX_RESPONSE_TOKENS = 8, 226, 512
MINI_BATCHES = 2


class Measured(Exception):
    """Ends a run once its steps are measured."""


def write_inputs(directory: Path, num_prompts: int) -> None:
    """Save a one-layer Llama with a real tokenizer, and prompts of random words."""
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


def measure(sequences: int, steps: int, overrides: list[str]) -> dict[str, float]:
    """Train in this process, and return the medians of the steps after the first."""
    prompts = sequences // GROUP_SIZE
    readings: list[tuple[float, dict[int, float], float]] = []

    def on_step_end(metrics: Mapping[str, Any]) -> bool:
        readings.append((time.process_time(), read_reward_processes(), metrics["perf/response_tokens"]))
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
    pairs = list(pairwise(readings))
    return {
        "tokens": statistics.median(after[2] for _, after in pairs),
        "driver": statistics.median(after[0] - before[0] for before, after in pairs),
        "helper": statistics.median(
            max((seconds - before[1].get(pid, 0) for pid, seconds in after[1].items()), default=0)
            for before, after in pairs
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[4096, 40960], help="in a step")
    parser.add_argument("--steps", type=int, default=3, help="that are measured, after one that is not")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further settings")
    options = parser.parse_args()
    if options.in_process:
        print(json.dumps(measure(options.sequences[0], options.steps, options.set)))
        return
    print(
        f"{processor()}\n\n| Sequences | Response tokens | Driver (s) | Busiest helper process (s) |\n|---|---|---|---|"
    )
    for sequences in options.sequences:
        command = [sys.executable, __file__, *sys.argv[1:], "--in-process", "--sequences", str(sequences)]
        result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        print(f"| {sequences:,} | {result['tokens'] / 1e6:.1f} M | {result['driver']:.2f} | {result['helper']:.2f} |")


if __name__ == "__main__":
    main()
