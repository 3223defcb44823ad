"""Time SFT and DPO in verl_like and in TRL, one after the other, on the same GSM8K rows."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from step_time import HERE, processor, run_measuring_memory
from workloads import MODEL

BATCH_SIZES = {"sft": 16, "dpo": 8}


def _micro_batches(rows: int, steps: int, **settings: Any) -> dict[str, Any]:
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps, **settings}


# verl_like is compared with the fastest of these. TRL's DPO has no packing.
TRL_SETTINGS = {
    "sft": {
        "padded, 4 rows": _micro_batches(4, 4),
        "padding-free, 4 rows": _micro_batches(4, 4, padding_free=True, max_length=None),
        "packed, 512 tokens": _micro_batches(1, 6, packing=True, max_length=512),
        "packed, 1024 tokens": _micro_batches(1, 3, packing=True, max_length=1024),
    },
    "dpo": {"1 pair": _micro_batches(1, 8), "2 pairs": _micro_batches(2, 4)},
}


def build_rows(gsm8k: Path, algorithm: str, count: int) -> list[dict[str, Any]]:
    """Build SFT or DPO rows from GSM8K. A pair's rejected response is the next problem's solution."""
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()[: count + 1]]
    responses = [[{"role": "assistant", "content": problem["answer"]}] for problem in problems]
    return [
        {"prompt": [{"role": "user", "content": problem["question"]}]}
        | ({"completion": chosen} if algorithm == "sft" else {"chosen": chosen, "rejected": rejected})
        for problem, chosen, rejected in zip(problems, responses, responses[1:], strict=False)
    ]


def measure(algorithm: str, trl: dict[str, Any] | None, options: argparse.Namespace) -> tuple[float, float]:
    """Train in TRL with the settings `trl`, or without them in verl_like, and return tokens/s and the peak GiB.

    Padding and the first step are not counted. A pair's prompt counts twice.
    """
    size = BATCH_SIZES[algorithm]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.json")
        data.write_text(json.dumps(build_rows(options.gsm8k, algorithm, size * options.steps)))
        if trl is None:
            arguments = ["-m", "main_ppo", f"algorithm={algorithm}", f"model.path={options.model}"]
            arguments += [f"data.train_files={data}", f"data.train_batch_size={size}", "trainer.total_epochs=1"]
            arguments += ["trainer.n_gpus_per_node=1", "trainer.save_freq=-1", f"trainer.default_local_dir={scratch}"]
        else:
            arguments = [str(HERE / "trl_supervised_peer.py"), algorithm, options.model, str(data), scratch]
            arguments.append(json.dumps(trl | {"max_steps": options.steps}))
        peak = run_measuring_memory([sys.executable, *arguments], Path(scratch, "log"))
        steps = [json.loads(line) for line in Path(scratch, "metrics.jsonl").read_text().splitlines()][1:]
    tokens, seconds = (sum(step[name] for step in steps) for name in ("perf/total_num_tokens", "timing_s/step"))
    return tokens / seconds, peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--algorithms", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--steps", type=int, default=3, help="the first is not counted")
    parser.add_argument("--ours-only", action="store_true")
    options = parser.parse_args()
    if not options.gsm8k.is_file() or options.steps < 2:
        sys.exit("Give the path of GSM8K's train.jsonl, and at least 2 steps.")

    print(f"{options.model} on {processor()}\n\n| | system | tokens/s | peak memory (GiB) |\n|---|---|---|---|")
    for algorithm in options.algorithms:
        peers = {} if options.ours_only else {f"TRL, {name}": each for name, each in TRL_SETTINGS[algorithm].items()}
        rates = []
        for system, settings in {"verl_like": None, **peers}.items():
            rate, memory = measure(algorithm, settings, options)
            rates.append(rate)
            print(f"| {algorithm} | {system} | {rate:.1f} | {memory:.2f} |", flush=True)
        if peers:
            print(f"| {algorithm} | ratio | {rates[0] / max(rates[1:]):.2f}x | |", flush=True)


if __name__ == "__main__":
    main()
