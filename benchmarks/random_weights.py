"""Measure speed on one device, with random weights of Qwen3-0.6B's shape. It needs no download.

step: a GRPO step. peer: that step in plain Transformers. trl: that step in TRL, where it is installed.
turns: a GRPO step on episodes of 20 turns. turns_peer: that step in plain Transformers.
trainer: SFT on long sequences with no shared prefix.
decode: the built-in engine on long contexts with no shared prefix, against the memory-bandwidth bound.
"""

import argparse
import asyncio
import gc
import importlib.util
import json
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import multi_turn
import torch
import workloads
from safetensors.torch import load_file
from transformers_peer import MICRO_BATCH_TOKENS, TimedStep, TransformersGRPO
from workloads import Workload, format_ratio, format_spread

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
PARTS = ("step", "peer", "trainer", "decode", "turns", "turns_peer", "trl")
BASELINES = {"peer": "step", "trl": "step", "turns_peer": "turns"}  # The part of ours that each is compared with.


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The sizes of the workloads."""

    steps: int = 4  # The first is warm-up.
    prompts: int = 32
    samples: int = 8
    prompt_tokens: int = 256
    response_tokens: int = 256
    episode_prompts: int = 8
    turns: int = 20
    turn_tokens: int = 16
    reply_tokens: int = 20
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
    episode_prompts=1,
    turns=3,
    turn_tokens=2,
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
        config = load_config(overrides)
        self._dtype = config.model.dtype
        self.platform = get_platform(config.trainer.device)
        self.platform.prepare_worker(1)
        save_random_model(self._model, "qwen3", string.ascii_letters, device=str(self.platform.device), **QWEN3_0_6B)
        # The template adds one token.
        self._batches = [
            [random_letters(sizes.prompt_tokens - 1) for _ in range(sizes.prompts)] for _ in range(sizes.steps)
        ]
        self._episodes = multi_turn.Episodes(
            batches=[batch[: sizes.episode_prompts] for batch in self._batches],
            samples=sizes.samples,
            turns=sizes.turns,
            turn_tokens=sizes.turn_tokens,
            reply=random_letters(sizes.reply_tokens - 1),
        )
        self._step_seconds: dict[str, list[float]] = {}  # By part.
        self._needed_prefill_tokens: int | None = None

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
        return self._grpo_result("step", [step["timing_s/step"] for step in steps])

    def peer(self) -> str:
        """Time the same GRPO steps in plain Transformers."""
        sizes, dtype = self._sizes, self.platform.compute_dtype(self._dtype)
        peer = TransformersGRPO(
            self._model, self.platform, dtype, samples=sizes.samples, turn_tokens=sizes.response_tokens
        )
        return self._grpo_result("peer", [peer.step(batch).seconds for batch in self._batches][1:])

    def trl(self) -> str:
        """Time the same GRPO steps in TRL, with Transformers' generation."""
        sizes, data = self._sizes, self._scratch / "trl.json"
        rows_that_fit = MICRO_BATCH_TOKENS // (sizes.prompt_tokens + sizes.response_tokens)
        workload = Workload(
            prompts=sizes.prompts,
            samples=sizes.samples,
            response_tokens=sizes.response_tokens,
            shots=0,
            trl_micro_batch=min(rows_that_fit, sizes.prompts * sizes.samples),
            ignore_eos=True,
        )
        rows = [{"prompt": [{"role": "user", "content": text}]} for batch in self._batches for text in batch]
        data.write_text(json.dumps(rows))
        with tempfile.TemporaryDirectory() as directory:
            arguments = self._model, json.dumps(asdict(workload)), "transformers", self._dtype, data, sizes.steps
            script = Path(__file__).with_name("trl_peer.py")
            subprocess.run([sys.executable, script, *map(str, arguments), directory], check=True)
            steps = list(map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines()))[1:]
        if any(step["response_length/mean"] != sizes.response_tokens for step in steps):
            raise RuntimeError(f"TRL's responses do not have {sizes.response_tokens} tokens.")
        return self._grpo_result("trl", [step["timing_s/step"] for step in steps])

    def turns(self) -> str:
        """Time GRPO steps on episodes of many turns."""
        steps, self._needed_prefill_tokens = multi_turn.time_verl_like(self._model, self._episodes, self._overrides)
        return self._episodes_result("turns", steps)

    def turns_peer(self) -> str:
        """Time the same multi-turn steps in plain Transformers."""
        steps = multi_turn.time_transformers(self._model, self._episodes, self.platform, self._dtype)
        return self._episodes_result("turns_peer", steps)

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
        return f"{format_spread(seconds)} s, {trained / statistics.median(seconds):.0f} tokens/s: {rows} x {tokens}"

    def decode(self) -> str:
        """Time decode steps, against the time to read the weights and the KV cache at a copy's bandwidth."""
        rows, context, tokens = self._sizes.decoded_rows, self._sizes.context_tokens, self._sizes.decoded_tokens
        bandwidth, weights = self._copy_bandwidth(), load_file(self._model / "model.safetensors")
        spec = RolloutSpec(
            ModelSource(self._model), "bfloat16", rows, gpu_memory_utilization=0.9, max_model_len=context + tokens
        )
        engine = HFEngine(spec, self.platform)

        # The difference between a long call and a short one is only decode passes, around this context length.
        short, long = tokens // 4, tokens // 4 + tokens
        prompts = [random.choices(range(1000), k=context - (short + long) // 2) for _ in range(rows)]

        async def time_call(max_tokens: int) -> float:
            started = time.perf_counter()
            await asyncio.gather(*(engine.generate(each, SamplingParams(max_tokens)) for each in prompts))
            return time.perf_counter() - started

        async def pass_times() -> list[float]:
            await engine.load_weights(weights.items(), 0)
            await engine.wake()
            await time_call(long)  # The warm-up leaves the prompts in the prefix cache.
            return [(await time_call(long) - await time_call(short)) / tokens for _ in range(self._sizes.steps - 1)]

        try:
            seconds = asyncio.run(pass_times())
        finally:
            engine.close()
        shape = QWEN3_0_6B
        kv_per_token = shape["num_hidden_layers"] * 2 * shape["num_key_value_heads"] * shape["head_dim"]
        kv_cache_elements = rows * context * kv_per_token
        bound = 2 * (kv_cache_elements + sum(weight.numel() for weight in weights.values())) / bandwidth
        return (
            f"{format_spread([1000 * each for each in seconds])} ms a pass, {bound / statistics.median(seconds):.0%} "
            f"of the bound at {bandwidth / 1e12:.2f} TB/s: {rows} x {context}"
        )

    def _train(self, rows: list[dict[str, str]], settings: dict[str, Any]) -> list[dict[str, Any]]:
        (data := self._scratch / f"{settings['algorithm']}.json").write_text(json.dumps(rows))
        settings |= {"model.path": self._model, "data.train_files": data, "trainer.launcher": "local"}
        config = load_config([*(f"{key}={value}" for key, value in settings.items()), *self._overrides])
        print(format_timing_table(steps := run_timed_steps(config, self._sizes.steps)), end="\n\n")
        return steps

    def _grpo_result(self, part: str, seconds: list[float]) -> str:
        sizes = self._sizes
        rates = [sizes.prompts * sizes.samples * sizes.response_tokens / each for each in seconds]
        workload = f"{sizes.prompts} prompts of {sizes.prompt_tokens} x {sizes.samples} of {sizes.response_tokens}"
        return f"{self._record_times(part, seconds)}, {format_spread(rates, 0)} response tokens/s: {workload}"

    def _episodes_result(self, part: str, steps: list[TimedStep]) -> str:
        sizes, (early, late) = self._sizes, multi_turn.format_turn_times(steps)
        return (
            f"{self._record_times(part, [step.seconds for step in steps])}, {early} ms an early turn, {late} ms a late "
            f"one, prefilled {multi_turn.format_prefill(steps, self._needed_prefill_tokens)}: {sizes.episode_prompts} "
            f"x {sizes.samples} episodes of {sizes.turns} turns and {steps[-1].episode_tokens:.0f} tokens"
        )

    def _record_times(self, part: str, seconds: list[float]) -> str:
        """Keep a part's step times, and format them. A baseline's come with our speedup, if our part has run."""
        self._step_seconds[part] = seconds
        if own_seconds := self._step_seconds.get(BASELINES.get(part, "")):
            return f"{format_spread(seconds)} s, so verl_like's speedup is {format_ratio(seconds, own_seconds)}"
        return f"{format_spread(seconds)} s"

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="batches that a CPU can take")
    parser.add_argument("--part", choices=PARTS, action="append", help="by default all that can run here")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for our training runs, and the device and dtype for all"
    )
    options = parser.parse_intermixed_args()
    parts = options.part or [part for part in PARTS if part != "trl" or importlib.util.find_spec("trl")]
    results, has_failed = [], False
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        benchmark = Benchmark(Path(name), SMALL if options.small else Sizes(), options.overrides)
        for part in sorted(set(parts), key=PARTS.index):
            gc.collect()
            benchmark.platform.release_memory()
            try:
                results.append(f"{part}: {getattr(benchmark, part)()}")
            except Exception:  # Time on a GPU is scarce, so the other parts still run.
                traceback.print_exc()
                results.append(f"{part}: failed")
                has_failed = True
            print(results[-1], end="\n\n", flush=True)
    print(f"Medians and ranges on {benchmark.platform.device_name()}. {'; '.join(results)}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
