"""Time the hf engine on one batch with and without speculative decoding, from the same seeds."""

import argparse
import asyncio
import json
import time
from pathlib import Path
from typing import Any

from step_time import processor
from workloads import MODEL, WORKLOADS, prompts

from verl_like.config.sections.inference import SpeculationConfig
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.platforms import get_platform
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.requests import Generation, SamplingParams

Requests = list[tuple[list[int], SamplingParams]]


def short(tokenizer: Any, gsm8k: Path, stop_ids: frozenset[int]) -> Requests:
    """Build the requests of the `short` workload."""
    workload = WORKLOADS["short"]
    return [
        (ids, SamplingParams(workload.response_tokens, stop_ids=stop_ids).with_derived_seed(index, number))
        for index, row in enumerate(prompts(workload, gsm8k, 1))
        for ids in [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]]
        for number in range(workload.samples)
    ]


def copying(tokenizer: Any, gsm8k: Path, stop_ids: frozenset[int]) -> Requests:
    """Build requests whose responses mostly repeat the prompt, as in editing: each continues a copy of a text."""
    solutions = [json.loads(line)["answer"] for line in gsm8k.read_text().splitlines()[:4]]
    return [
        (ids, SamplingParams(len(tokenizer.encode(text)), 0.7, stop_ids=stop_ids).with_derived_seed(index, number))
        for index, text in enumerate(solutions)
        for ids in [tokenizer.encode(f"Text:\n{text}\n\nThe same text again:\n{' '.join(text.split()[:2])}")]
        for number in range(2)
    ]


async def time_generation(engine: HFEngine, requests: Requests) -> tuple[float, list[Generation]]:
    """Generate all requests at once, and return the seconds and the generations."""
    started = time.perf_counter()
    generations = await asyncio.gather(*(engine.generate(*request) for request in requests))
    return time.perf_counter() - started, generations


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="the two take turns, and the fastest of each counts")
    options = parser.parse_args()
    platform = get_platform()
    platform.prepare_worker(1)
    source = ModelSource(options.model)
    tokenizer, model = source.tokenizer(), source.load("lm")[0]
    engines = [HFEngine(RolloutSpec(source, speculation=each), platform) for each in (None, SpeculationConfig(True))]
    for engine in engines:
        await engine.load_weights(weight_views(model).items(), 0)
    print(f"{options.model} on {processor()}\n")
    print("| workload | without (s) | with (s) | speed | tokens | drafted | accepted | equal samples |")
    print("|---" * 8 + "|")
    for workload in (copying, short):
        requests = workload(tokenizer, options.gsm8k, frozenset(source.stop_ids(tokenizer)))
        rounds = [[await time_generation(engine, requests) for engine in engines] for _ in range(options.rounds)]
        baseline, speculative = (min(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
        (_, expected), (_, found) = rounds[0]
        counts = [sum(len(each.token_ids) for each in found)]
        counts += [sum(each.drafted for each in found), sum(each.accepted for each in found)]
        equal = sum(one.token_ids == other.token_ids for one, other in zip(expected, found, strict=True))
        cells = [workload.__name__, f"{baseline:.2f}", f"{speculative:.2f}", f"{baseline / speculative:.2f}x", *counts]
        print("|", " | ".join(map(str, cells)), f"| {equal} of {len(found)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
