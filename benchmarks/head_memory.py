"""Measure the peak memory of log-probs and their gradient: the chunked LM head against full logits."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from step_time import processor

from verl_like.models.lm_head.chunked import LMHeadShard, LogitTransform, chunked_lm_head
from verl_like.platforms import get_platform


def measure(kind: str, tokens: int, vocab_size: int, hidden_size: int) -> tuple[float, float]:
    """Return the peak GiB beyond the inputs, their gradients included, and the seconds. Run it in a fresh process."""
    platform = get_platform()
    tensor_options = {"device": platform.device, "dtype": platform.compute_dtype("auto")}
    hidden, weight = (
        torch.empty(rows, hidden_size, **tensor_options).normal_(std=0.1).requires_grad_()
        for rows in (tokens, vocab_size)
    )
    targets = torch.randint(vocab_size, (tokens,), device=platform.device)
    before, started = platform.peak_memory(), time.perf_counter()
    if kind == "plain":
        log_probs = -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")
    else:
        temperatures = torch.ones(tokens, device=platform.device)
        log_probs = chunked_lm_head(
            hidden,
            LMHeadShard(weight),
            LogitTransform(),
            targets=targets,
            temperatures=temperatures,
            chunk_numel=platform.lm_head_chunk_numel,
            kernels=platform.kernels,
        )[0]
    log_probs.sum().backward()
    platform.synchronize()
    return (platform.peak_memory() - before) / 2**30, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--plain-tokens", type=int, help="fewer for the plain head, which needs 28 GiB at 16k")
    parser.add_argument("--vocabulary", type=int, default=152064)
    parser.add_argument("--width", type=int, default=896, help="the hidden size; by default Qwen2.5-0.5B's")
    options = parser.parse_args()
    print(f"On {get_platform().name}; {processor()}\n\n| head | tokens | peak (GiB) | seconds |\n|---|---|---|---|")
    for kind, tokens in (("chunked", options.tokens), ("plain", options.plain_tokens or options.tokens)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, seconds = process.submit(measure, kind, tokens, options.vocabulary, options.width).result()
        print(f"| {kind} | {tokens} | {peak:.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
