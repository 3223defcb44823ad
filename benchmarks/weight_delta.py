"""Train with GRPO through a real `verl-like serve`, and print each weight update's share of the full bytes.

At the end it compares the bits in the server's engine, after the whole chain of deltas, with the trainer's export.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from verl_like import load_config, train
from verl_like.cli.commands import run_serve
from verl_like.rollout.hf import HFEngine


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """A reward that differs within every group, so that every step has a gradient."""
    return hashlib.sha256(solution_str.encode()).digest()[0] / 255


def digest(weights: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Each tensor's SHA-256."""
    return {name: hashlib.sha256(each.detach().cpu().view(torch.uint8).numpy()).hexdigest() for name, each in weights}


def serve_and_record(directory: Path, overrides: list[str]) -> None:
    """`verl-like serve`, whose engine writes its parameters' digests to DIRECTORY/VERSION.json after each load."""
    load_weights = HFEngine.load_weights

    async def load_and_record(engine: HFEngine, weights: Any, version: int) -> None:
        await load_weights(engine, weights, version)
        parameters = engine._wrapper.model.named_parameters()  # noqa: SLF001
        (directory / f"{version}.json").write_text(json.dumps(digest(parameters)))

    HFEngine.load_weights = load_and_record
    run_serve(overrides)


@contextmanager
def start_server(directory: Path, overrides: list[str]) -> Iterator[str]:
    """Run the server in a subprocess, and yield its URL."""
    log = directory / "server.log"
    command = [sys.executable, __file__, "--serve", directory, *overrides, "serve.port=0", "serve.max_length=256"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not (found := re.search(r"Serving .* at (http\S+)\n", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            yield found[1]
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=8)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help="for the trainer, such as actor.optim.lr=1e-5")
    options = parser.parse_args()
    if options.serve:
        return serve_and_record(options.serve, options.overrides)

    common = [f"model.path={options.model}", "model.dtype=bfloat16", "trainer.launcher=local"]
    with (
        tempfile.TemporaryDirectory() as name,
        start_server(directory := Path(name), [*common, "rollout.name=hf"]) as url,
    ):
        settings = [
            "algorithm=grpo",
            "actor.optim.lr=1e-6",
            "data.train_files=generated:arithmetic/train",
            "data.train_batch_size=2",
            "data.max_prompt_length=128",
            "data.max_response_length=16",
            "rollout.n=4",
            f"rollout.remote.urls=[{url}]",
            f"reward.custom_reward_function.path={__file__}",
            f"trainer.total_training_steps={options.updates + 1}",  # An upload ends during the next step.
            f"trainer.save_freq={options.updates}",
            f"trainer.default_local_dir={directory / 'run'}",
        ]
        train(load_config([*common, *settings, *options.overrides]))

        steps = [json.loads(line) for line in (directory / "run/metrics.jsonl").read_text().splitlines()]
        print(f"{'update':>6} {'gradient norm':>14} {'bytes sent':>12} {'share':>8}")
        for update, step in enumerate(steps):
            norm = f"{steps[update - 1]['actor/grad_norm']:.3g}" if update else ""
            sent, share = step["rollout/weight_upload/bytes"], step["rollout/weight_upload/share"]
            print(f"{update:>6} {norm:>14} {sent:>12,} {share:>8.2%}")

        exported = {}
        for file in (directory / f"run/global_step_{options.updates}/actor/huggingface").glob("*.safetensors"):
            exported |= digest(safetensors.torch.load_file(file).items())
        first, last = (json.loads((directory / f"{version}.json").read_text()) for version in (0, options.updates))
    num_same = sum(exported.get(name) == value for name, value in last.items())
    num_changed = sum(first[name] != value for name, value in last.items())
    print(f"{num_same} of the engine's {len(last)} tensors have the trainer's bits. Training changed {num_changed}.")
    sys.exit(num_same != len(last))


if __name__ == "__main__":
    main()
