"""Speed on one device, with random weights of Qwen3-0.6B's shape. It needs no download.

step: a GRPO step. peer: that step in plain Transformers. trainer: SFT on long sequences that share nothing.
decode: the built-in engine on long contexts that share nothing, beside the time to read them at a copy's bandwidth.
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
from verl_like.cli.bench import table, timed_steps
from verl_like.models.loading import ModelSource
from verl_like.platforms import get_platform
from verl_like.preflight.random_model import save_random_model
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.requests import SamplingParams

QWEN3_0_6B = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_0_6B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
PARTS = ("step", "trainer", "decode", "peer")


@dataclass(frozen=True)
class Sizes:
    steps: int = 4  # Of which the first is warm-up.
    prompts: int = 32
    samples: int = 8
    prompt_tokens: int = 256
    response_tokens: int = 256
    trained_rows: int = 4
    trained_tokens: int = 16384
    decoded_rows: int = 256
    context_tokens: int = 2048
    decoded_tokens: int = 64


SMALL = Sizes(2, 2, 4, 32, 8, 1, 64, 2, 32, 8)


class Benchmark:
    def __init__(self, scratch: Path, sizes: Sizes, overrides: list[str]) -> None:
        self._scratch, self._sizes, self._overrides, self._model = scratch, sizes, overrides, scratch / "model"
        self.platform = get_platform(load_config(overrides).trainer.device)
        self.platform.prepare_worker(1)
        save_random_model(self._model, "qwen3", string.ascii_letters, device=str(self.platform.device), **QWEN3_0_6B)
        # The template adds one token.
        self._batches = [[letters(sizes.prompt_tokens - 1) for _ in range(sizes.prompts)] for _ in range(sizes.steps)]

    def step(self) -> str:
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
        given = self._model, self._batches, self._sizes.samples, self._sizes.response_tokens, self.platform
        return self._grpo_result(list(transformers_peer.step_times(*given))[1:])

    def trainer(self) -> str:
        rows, tokens = self._sizes.trained_rows, self._sizes.trained_tokens
        # With the template's token, and the one that ends the text.
        data = [{"prompt": letters(1), "completion": letters(tokens - 3)} for _ in range(rows * self._sizes.steps)]
        steps = self._train(data, {"algorithm": "sft", "data.train_batch_size": rows, "data.max_length": tokens})
        seconds, trained = [step["timing_s/step"] for step in steps], steps[0]["perf/total_num_tokens"]
        return f"{spread(seconds)} s, {trained / statistics.median(seconds):.0f} tokens/s: {rows} x {tokens}"

    def decode(self) -> str:
        rows, context, tokens = self._sizes.decoded_rows, self._sizes.context_tokens, self._sizes.decoded_tokens
        bandwidth, weights = self._copy_bandwidth(), load_file(self._model / "model.safetensors")
        engine = HFEngine(RolloutSpec(ModelSource(self._model), "bfloat16", rows, memory_share=0.9), self.platform)

        async def pass_times() -> list[float]:
            await engine.load_weights(weights.items(), 0)
            prompts = [random.choices(range(1000), k=context - tokens // 2) for _ in range(rows)]
            answers, times = asyncio.gather(*(engine.generate(each, SamplingParams(tokens)) for each in prompts)), []
            while not answers.done():  # The engine makes one pass in each turn of the event loop.
                times.append(time.perf_counter())
                await asyncio.sleep(0)
            answers.result()
            return [later - earlier for earlier, later in pairwise(times)][tokens // 4 + 2 : tokens * 3 // 4 + 2]

        seconds, shape = asyncio.run(pass_times()), QWEN3_0_6B
        engine.close()
        cached = rows * context * shape["num_hidden_layers"] * 2 * shape["num_key_value_heads"] * shape["head_dim"]
        bound = 2 * (cached + sum(weight.numel() for weight in weights.values())) / bandwidth
        return (
            f"{spread([1000 * each for each in seconds])} ms a pass, {bound / statistics.median(seconds):.0%} of the "
            f"bound at {bandwidth / 1e12:.2f} TB/s: {rows} x {context}"
        )

    def _train(self, rows: list[dict[str, str]], settings: dict[str, Any]) -> list[dict[str, Any]]:
        (data := self._scratch / f"{settings['algorithm']}.json").write_text(json.dumps(rows))
        settings |= {"model.path": self._model, "data.train_files": data, "trainer.launcher": "local"}
        config = load_config([*(f"{key}={value}" for key, value in settings.items()), *self._overrides])
        print(table(steps := timed_steps(config, self._sizes.steps)), end="\n\n")
        return steps

    def _grpo_result(self, seconds: list[float]) -> str:
        sizes = self._sizes
        rate = sizes.prompts * sizes.samples * sizes.response_tokens / statistics.median(seconds)
        workload = f"{sizes.prompts} prompts of {sizes.prompt_tokens} x {sizes.samples} of {sizes.response_tokens}"
        return f"{spread(seconds)} s, {rate:.0f} response tokens/s: {workload}"

    def _copy_bandwidth(self) -> float:
        """Bytes read and written in a second."""
        source, copies = torch.rand(self.platform.memory() // 256, device=self.platform.device), 20
        target = source.clone()
        self.platform.synchronize()
        started = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        self.platform.synchronize()
        return 2 * copies * source.nbytes / (time.perf_counter() - started)


def letters(count: int) -> str:
    return "".join(random.choices(string.ascii_letters, k=count))


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="batches that a CPU can take")
    parser.add_argument("--part", choices=PARTS, action="append", help="by default all")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for step and trainer, and the device for all"
    )
    options, results = parser.parse_intermixed_args(), []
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
