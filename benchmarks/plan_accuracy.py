"""Compare the peak worker memory that `verl-like plan` predicts with what a run of two steps reaches."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from step_time import HERE, processor

from verl_like import load_config
from verl_like.preflight.plan import make_plan

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]


def compare(model: str, overrides: list[str]) -> tuple[float, float]:
    """Return the planned and the measured peak, in GiB."""
    with tempfile.TemporaryDirectory() as scratch:
        # A plan assumes the longest sequences, so prompts are truncated at the limit and responses ignore EOS.
        data = Path(scratch, "prompts.json")
        data.write_text(
            json.dumps([{"prompt": f"Count on from {start}: " + "and one more, " * 99} for start in range(16)])
        )
        settings = [f"model.path={model}", "algorithm=grpo", f"data.train_files={data}", "data.train_batch_size=4"]
        settings += [
            "data.max_prompt_length=128",
            "data.truncation=right",
            "data.max_response_length=48",
            "rollout.n=8",
        ]
        settings += ["rollout.ignore_eos=true", f"reward.custom_reward_function.path={HERE / 'workloads.py'}"]
        settings += ["trainer.total_training_steps=2", "trainer.save_freq=-1", f"trainer.default_local_dir={scratch}"]
        settings += overrides
        subprocess.run([sys.executable, "-m", "main_ppo", *settings], check=True, stdout=subprocess.DEVNULL)
        last = json.loads(Path(scratch, "metrics.jsonl").read_text().splitlines()[-1])
    planned = max(phase.total for phase in make_plan(load_config(settings)).phases)
    return planned / 2**30, last["perf/max_memory_allocated_gb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--overrides", nargs="+", default=[], metavar="key=value")
    options = parser.parse_args()
    print(f"{processor()}\n\n| model | planned (GiB) | measured (GiB) | error |\n|---|---|---|---|")
    for model in options.models:
        planned, measured = compare(model, options.overrides)
        print(f"| {model} | {planned:.2f} | {measured:.2f} | {planned / measured - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
