"""Time the built-in engine on 32 sequences of tiny random models of today's families, beside two peers.

transformers calls `generate` on one padded batch. With --baseline, another checkout of verl_like runs the same steps.
Tiny models show the cost of an engine's own work for each token, and say nothing of a large model's GEMMs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from step_time import processor
from workloads import format_ratio

ROOT = Path(__file__).parents[1]
FAMILIES = (
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "deepseek_v32"),
    *("llama4_text", "granitemoehybrid", "nemotron_h", "lfm2"),
)
NUM_SEQUENCES = 32


def build_prompts(count: int) -> list[str]:
    """Return different prompts of 24 to 55 letters."""
    return [
        (f"{chr(97 + index % 26)} count the {'birds ' * (index // 26)}hens " * 4)[: 24 + index]
        for index in range(count)
    ]


def time_checkout(checkout: Path, model: str, scratch: Path, arguments: argparse.Namespace) -> list[float]:
    """Return `timing_s/gen` of each step after the first, in a GRPO run by the code in `checkout`."""
    prompts, run = build_prompts(NUM_SEQUENCES // arguments.samples), Path(tempfile.mkdtemp(dir=scratch))
    rows = [{"data_source": "letters", "prompt": text, "reward_model": {"ground_truth": ""}} for text in prompts]
    (run / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (run / "reward.py").write_text("def compute_score(solution_str):\n    return 0.0\n")
    settings = {
        "algorithm": "grpo" if arguments.samples > 1 else "reinforce_plus_plus",
        "model.path": model,
        "model.dtype": "float32",
        "data.train_files": run / "data.jsonl",
        "data.train_batch_size": len(prompts),
        "data.max_response_length": arguments.tokens,
        "rollout.name": "hf",
        "rollout.n": arguments.samples,
        "rollout.ignore_eos": True,
        "reward.custom_reward_function.path": run / "reward.py",
        "trainer.launcher": "local",
        "trainer.total_epochs": 1 + arguments.steps,
        "trainer.default_local_dir": run / "run",
    }
    command = [
        sys.executable,
        "-P",
        str(checkout / "main_ppo.py"),
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True, stdout=subprocess.DEVNULL)
    steps = [json.loads(line) for line in (run / "run" / "metrics.jsonl").read_text().splitlines()]
    assert all(step["response_length/mean"] == arguments.tokens for step in steps)
    return [step["timing_s/gen"] for step in steps[1:]]


def time_transformers(path: str, arguments: argparse.Namespace) -> list[float]:
    """Return the time of each call of `generate` after the first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    prompts = build_prompts(NUM_SEQUENCES // arguments.samples) * arguments.samples
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    times = []
    for _ in range(1 + arguments.steps):
        start = time.perf_counter()
        model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=arguments.tokens, eos_token_id=None)
        times.append(time.perf_counter() - start)
    return times[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=FAMILIES)
    parser.add_argument("--baseline", type=Path, help="another checkout of verl_like")
    parser.add_argument("--samples", type=int, default=8, choices=(1, 2, 4, 8, 16, 32), help="of each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="of each response")
    parser.add_argument("--steps", type=int, default=3, help="to time, after one of warm-up")
    arguments = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    from tests.support import tiny

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(processor())
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as scratch:
            model = tiny.save_model(Path(scratch, "model"), family)
            ours = time_checkout(ROOT, model, Path(scratch), arguments)
            peers = {"transformers": time_transformers(model, arguments)}
            if arguments.baseline:
                peers["baseline"] = time_checkout(arguments.baseline.absolute(), model, Path(scratch), arguments)
        ratios = "; ".join(f"{format_ratio(times, ours)} as fast as {name}" for name, times in peers.items())
        print(f"{family}: {statistics.median(ours):.3f} s; {ratios}", flush=True)


if __name__ == "__main__":
    main()
