"""Measure speed on one device, with random weights of Qwen3-0.6B's shape. It needs no download.

step: a GRPO step. peer: that step in plain Transformers. trainer: SFT on long sequences with no shared prefix.
decode: the built-in engine on long contexts with no shared prefix, against the memory-bandwidth bound.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import string
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers_peer
import workloads
from safetensors.torch import load_file

from verl_like import load_config
from verl_like.cli.bench import format_timing_table, run_timed_steps
from verl_like.models.loading import ModelSource
from verl_like.platforms import get_platform
from verl_like.preflight.random_model import save_random_model
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.requests import SamplingParams

QWEN3_0_6B = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_0_6B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
PARTS = ("step", "trainer", "decode", "peer")


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The sizes of the workloads."""

    steps: int = 4  # The first is warm-up.
    prompts: int = 32
    samples: int = 8
    prompt_tokens: int = 256
    response_tokens: int = 256
    trained_rows: int = 4
    trained_tokens: int = 16384
    decoded_rows: int = 256
    context_tokens: int = 2048
    decoded_tokens: int = 64


SMALL = Sizes(
    steps=2,
    prompts=2,
    samples=4,
    prompt_tokens=32,
    response_tokens=8,
    trained_rows=1,
    trained_tokens=64,
    decoded_rows=2,
    context_tokens=32,
    decoded_tokens=8,
)


class Benchmark:
    """One random model, and a method for each part, which returns a line of results."""

    def __init__(self, scratch: Path, sizes: Sizes, overrides: list[str]) -> None:
        self._scratch = scratch
        self._sizes = sizes
        self._overrides = overrides
        self._model = scratch / "model"
        self.platform = get_platform(load_config(overrides).trainer.device)
        self.platform.prepare_worker(1)
        save_random_model(self._model, "qwen3", string.ascii_letters, device=str(self.platform.device), **QWEN3_0_6B)
        # The template adds one token.
        self._batches = [
            [random_letters(sizes.prompt_tokens - 1) for _ in range(sizes.prompts)] for _ in range(sizes.steps)
        ]

    def step(self) -> str:
        """Time GRPO steps."""
        sizes = self._sizes
        settings = {
            "algorithm": "grpo",
            "data.train_batch_size": sizes.prompts,
            "data.max_prompt_length": sizes.prompt_tokens,
            "data.max_response_length": sizes.response_tokens,
            "rollout.n": sizes.samples,
            "rollout.ignore_eos": True,
            "reward.custom_reward_function.path": workloads.__file__,
        }
        steps = self._train([{"prompt": text} for batch in self._batches for text in batch], settings)
        return self._grpo_result([step["timing_s/step"] for step in steps])

    def peer(self) -> str:
        """Time the same GRPO steps in plain Transformers."""
        seconds = transformers_peer.step_times(
            self._model,
            self._batches,
            samples=self._sizes.samples,
            tokens=self._sizes.response_tokens,
            platform=self.platform,
        )
        return self._grpo_result(list(seconds)[1:])

    def trainer(self) -> str:
        """Time SFT steps on long sequences."""
        rows, tokens = self._sizes.trained_rows, self._sizes.trained_tokens
        # The other three tokens are the prompt, the template's token and EOS.
        data = [
            {"prompt": random_letters(1), "completion": random_letters(tokens - 3)}
            for _ in range(rows * self._sizes.steps)
        ]
        steps = self._train(data, {"algorithm": "sft", "data.train_batch_size": rows, "data.max_length": tokens})
        seconds, trained = [step["timing_s/step"] for step in steps], steps[0]["perf/total_num_tokens"]
        return f"{format_timing(seconds)} s, {trained / statistics.median(seconds):.0f} tokens/s: {rows} x {tokens}"

    def decode(self) -> str:
        """Time decode steps, against the time to read the weights and the KV cache at a copy's bandwidth."""
        rows, context, tokens = self._sizes.decoded_rows, self._sizes.context_tokens, self._sizes.decoded_tokens
        bandwidth, weights = self._copy_bandwidth(), load_file(self._model / "model.safetensors")
        engine = HFEngine(
            RolloutSpec(ModelSource(self._model), "bfloat16", rows, gpu_memory_utilization=0.9), self.platform
        )

        async def pass_times() -> list[float]:
            await engine.load_weights(weights.items(), 0)
            prompts = [random.choices(range(1000), k=context - tokens // 2) for _ in range(rows)]
            responses = asyncio.gather(*(engine.generate(each, SamplingParams(tokens)) for each in prompts))
            times = []
            while not responses.done():  # The engine runs one forward pass in each iteration of the event loop.
                times.append(time.perf_counter())
                await asyncio.sleep(0)
            responses.result()
            return [later - earlier for earlier, later in pairwise(times)][tokens // 4 + 2 : tokens * 3 // 4 + 2]

        seconds = asyncio.run(pass_times())
        engine.close()
        shape = QWEN3_0_6B
        kv_per_token = shape["num_hidden_layers"] * 2 * shape["num_key_value_heads"] * shape["head_dim"]
        kv_cache_elements = rows * context * kv_per_token
        bound = 2 * (kv_cache_elements + sum(weight.numel() for weight in weights.values())) / bandwidth
        return (
            f"{format_timing([1000 * each for each in seconds])} ms a pass, {bound / statistics.median(seconds):.0%} "
            f"of the bound at {bandwidth / 1e12:.2f} TB/s: {rows} x {context}"
        )

    def _train(self, rows: list[dict[str, str]], settings: dict[str, Any]) -> list[dict[str, Any]]:
        (data := self._scratch / f"{settings['algorithm']}.json").write_text(json.dumps(rows))
        settings |= {"model.path": self._model, "data.train_files": data, "trainer.launcher": "local"}
        config = load_config([*(f"{key}={value}" for key, value in settings.items()), *self._overrides])
        print(format_timing_table(steps := run_timed_steps(config, self._sizes.steps)), end="\n\n")
        return steps

    def _grpo_result(self, seconds: list[float]) -> str:
        sizes = self._sizes
        rate = sizes.prompts * sizes.samples * sizes.response_tokens / statistics.median(seconds)
        workload = f"{sizes.prompts} prompts of {sizes.prompt_tokens} x {sizes.samples} of {sizes.response_tokens}"
        return f"{format_timing(seconds)} s, {rate:.0f} response tokens/s: {workload}"

    def _copy_bandwidth(self) -> float:
        """Measure the bytes per second that a device-to-device copy reads and writes."""
        source, copies = torch.rand(self.platform.memory() // 256, device=self.platform.device), 20
        target = source.clone()
        self.platform.synchronize()
        started = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        self.platform.synchronize()
        return 2 * copies * source.nbytes / (time.perf_counter() - started)


def random_letters(count: int) -> str:
    return "".join(random.choices(string.ascii_letters, k=count))


def format_timing(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="batches that a CPU can take")
    parser.add_argument("--part", choices=PARTS, action="append", help="by default all")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for step and trainer, and the device for all"
    )
    options = parser.parse_intermixed_args()
    results = []
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        benchmark = Benchmark(Path(name), SMALL if options.small else Sizes(), options.overrides)
        for part in options.part or PARTS:
            gc.collect()
            benchmark.platform.release_memory()
            results.append(f"{part}: {getattr(benchmark, part)()}")
            print(results[-1], end="\n\n")
    print(f"Medians and ranges on {benchmark.platform.device_name()}. {'; '.join(results)}")


if __name__ == "__main__":
    main()
