"""Time generation on four `verl-like serve`, one of them three times slower, against a perfect split of the groups.

The run, the servers and their weight updates are real. Only the engines' decoding is simulated, by sleeping, so that
four of them need no cores. A decode step takes a fixed time plus a time for each sequence, up to a batch limit.
"""

import argparse
import asyncio
import heapq
import json
import logging
import multiprocessing
import os
import random
import secrets
import socket
import string
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch  # noqa: TID251

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from verl_like import load_config, train
from verl_like.algorithms import PolicyGradient
from verl_like.errors import Interrupted
from verl_like.fleet.worker import RolloutWorker
from verl_like.job import Job
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.serving.server import serve

GROUP_SIZE, MAX_TOKENS, SLOWDOWNS = 8, 256, (3, 1, 1, 1)
VOCABULARY = ["<eos>", *string.ascii_letters]


@dataclass(frozen=True)
class Cost:
    """What a decode step costs an engine, in seconds, and how many sequences it may have."""

    per_step: float
    per_sequence: float
    max_num_seqs: int

    def scaled(self, factor: float) -> "Cost":
        return replace(self, per_step=self.per_step * factor, per_sequence=self.per_sequence * factor)

    def seconds_for(self, lengths: Sequence[int]) -> float:
        """The time for responses that are all submitted at once, and admitted in order."""
        ends = [0] * self.max_num_seqs
        for length in lengths:
            heapq.heapreplace(ends, ends[0] + length)
        return self.per_step * max(ends) + self.per_sequence * sum(lengths)


CASES = {  # The cost on a fast server, and the groups in a step. A step takes about 5 s.
    "latency": (Cost(0.02, 0, 256), 32),
    "batch_limit": (Cost(0.004, 0, 16), 64),
    "throughput": (Cost(0, 0.0005, 256), 32),
    "mixed": (Cost(0.003, 0.00005, 64), 128),
}


class SimulatedEngine:
    """Continuous batching in which a response only takes its time."""

    def __init__(self, cost: Cost) -> None:
        self._cost, self._arrivals = cost, count()
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._running: list[tuple[float, int, asyncio.Future[None]]] = []  # A heap, by the step at which each ends.
        self._steps = self._counted_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def decode(self, length: int) -> None:
        """Return once so many tokens would have been sampled."""
        self._waiting.append((length, done := asyncio.get_running_loop().create_future()))
        self._advance()
        await done

    def _advance(self) -> None:
        loop = asyncio.get_running_loop()
        if self._running:
            self._steps += (loop.time() - self._counted_at) / self._step_seconds
        self._counted_at = loop.time()
        while self._running and self._running[0][0] <= self._steps + 0.01:
            if not (done := heapq.heappop(self._running)[2]).done():
                done.set_result(None)
        while self._waiting and len(self._running) < self._cost.max_num_seqs:
            length, done = self._waiting.popleft()
            heapq.heappush(self._running, (self._steps + length, next(self._arrivals), done))
        if self._timer:
            self._timer.cancel()
        if self._running:
            self._timer = loop.call_later((self._running[0][0] - self._steps) * self._step_seconds, self._advance)

    @property
    def _step_seconds(self) -> float:
        return self._cost.per_step + self._cost.per_sequence * len(self._running)


def find_best_split(costs: Sequence[Cost], groups: Sequence[Sequence[int]]) -> float:
    """The seconds of the best split of whole groups that is found with every length and speed known beforehand.

    The longest groups are placed first, and then groups leave the last server to finish while that helps.
    """

    def seconds(server: int, indices: set[int]) -> float:
        return costs[server].seconds_for([length for index in sorted(indices) for length in groups[index]])

    servers = range(len(costs))
    shares: list[set[int]] = [set() for _ in servers]
    for index in sorted(range(len(groups)), key=lambda index: -sum(groups[index])):
        shares[min(servers, key=lambda server: seconds(server, shares[server] | {index}))].add(index)
    while True:
        longest, last = max((seconds(server, shares[server]), server) for server in servers)
        moves = (
            (index, other)
            for index in shares[last]
            for other in servers
            if other != last
            and max(seconds(last, shares[last] - {index}), seconds(other, shares[other] | {index})) < longest
        )
        if not (move := next(moves, None)):
            return longest
        shares[last].remove(move[0])
        shares[move[1]].add(move[0])


def run_server(model: Path, port: int, cost: Cost, equal_lengths: bool) -> None:
    """Run `verl-like serve` with simulated decoding, until SIGTERM."""
    engine = SimulatedEngine(cost)

    async def generate(version: int, _: Sequence[int], params: SamplingParams) -> Generation:
        can_stop = params.stop_ids and not equal_lengths
        length = random.Random(params.seed).randint(1, params.max_tokens) if can_stop else params.max_tokens
        await engine.decode(length)
        return Generation([1] * (length - 1) + [0], [-1.0] * length, "stop", version)

    class Worker(RolloutWorker):
        async def load_weights(self, weights: Any, version: int, *more: Any) -> Any:
            vars(self.engine)["generate"] = partial(generate, version)
            return await super().load_weights(weights, version, *more)

    settings = [f"model.path={model}", f"serve.port={port}", f"rollout.max_num_seqs={cost.max_num_seqs}"]
    with patch("verl_like.fleet.replicas.RolloutWorker", Worker), suppress(Interrupted):
        serve(load_config([*settings, "rollout.name=hf", "model.dtype=float32", "trainer.launcher=local"]))


@contextmanager
def start_servers(model: Path, costs: Sequence[Cost], equal_lengths: bool) -> Iterator[list[str]]:
    """Start a server on loopback for each cost, and yield their URLs once all listen."""
    ports, processes = [], []
    try:
        for cost in costs:
            with socket.create_server(("127.0.0.1", 0)) as free:
                ports.append(free.getsockname()[1])
            processes.append(start_process(run_server, model, ports[-1], cost, equal_lengths))
            while not is_listening(ports[-1]):
                if not processes[-1].is_alive():
                    raise RuntimeError("A server has not started.")
                time.sleep(0.1)
        yield [f"http://127.0.0.1:{port}" for port in ports]
    finally:
        for process in processes:
            process.terminate()
            process.join()


def start_process(function: Any, *arguments: Any) -> Any:
    """Fork, so that the imports are paid for once."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))


def write_inputs(directory: Path) -> None:
    """Save a one-layer Llama whose tokens are letters, prompts and a reward."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="c"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
    tokenizer.save_pretrained(directory)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(VOCABULARY), eos_token_id=0, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    prompts = [" ".join(random.Random(seed).choices(VOCABULARY[1:], k=64)) for seed in range(1024)]
    rows = [json.dumps({"prompt": [{"role": "user", "content": prompt}]}) for prompt in prompts]
    (directory / "rows.jsonl").write_text("\n".join(rows))
    (directory / "reward.py").write_text("def compute_score(solution_str):\n    return len(solution_str)\n")


def measure(name: str, model: Path, urls: list[str], costs: Sequence[Cost], num_groups: int, steps: int) -> None:
    """Train on the servers, and print a row of the table. The time includes the upload of each step's weights."""
    lengths: list[list[list[int]]] = []
    cpu_seconds: list[float] = []

    def dataflow(job: Job) -> None:
        actor = job.actor()
        started = time.process_time()
        for batch in job.steps(job.rollout(actor).sample(n=GROUP_SIZE)):
            cpu_seconds.append(time.process_time() - started)
            sizes = [len(each) for each in batch.split(batch.mask)]
            lengths.append([[sizes[row] for row in rows] for rows in batch.rows_by("group")])
            batch["advantages"] = batch["score"]
            actor.update(batch.select([0]), PolicyGradient())
            started = time.process_time()

    with tempfile.TemporaryDirectory() as directory:
        settings = {
            "algorithm": "grpo",
            "model.path": model,
            "model.dtype": "float32",
            "data.train_files": model / "rows.jsonl",
            "data.train_batch_size": num_groups,
            "data.max_response_length": MAX_TOKENS,
            "reward.custom_reward_function.path": model / "reward.py",
            "rollout.remote.urls": f"[{','.join(urls)}]",
            "trainer.launcher": "local",
            "trainer.logger": "[]",
            "trainer.total_training_steps": steps,
            "trainer.save_freq": -1,
            "trainer.default_local_dir": directory,
        }
        metrics = train(load_config([f"{key}={value}" for key, value in settings.items()]), dataflow).metrics
    best = [find_best_split(costs, groups) for groups in lengths]
    ratios = [f"{seconds / perfect:.2f}" for seconds, perfect in zip(metrics["timing_s/gen"], best, strict=True)]
    cpu_ms = 1000 * cpu_seconds[-1] / (num_groups * GROUP_SIZE)
    print(f"| {name} | {num_groups} | {best[-1]:.1f} | {', '.join(ratios)} | {cpu_ms:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--equal-lengths", action="store_true", help=f"otherwise from 1 to {MAX_TOKENS} tokens")
    parser.add_argument("--time-scale", type=float, default=1.0, help="slows every engine, for a busy machine")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    os.environ["VERL_LIKE_TOKEN"] = secrets.token_hex()
    print("| Servers | Groups | Perfect split (s) | Generation over that, by step | Driver CPU a sample (ms) |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(model := Path(scratch))
        for name in options.cases:
            cost, num_groups = CASES[name]
            costs = [cost.scaled(slowdown * options.time_scale) for slowdown in SLOWDOWNS]
            with start_servers(model, costs, options.equal_lengths) as urls:
                start_process(measure, name, model, urls, costs, num_groups, options.steps).join()


if __name__ == "__main__":
    main()
