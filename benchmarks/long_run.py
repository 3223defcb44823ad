"""Measure how soon a million rows start training, and whether the driver's memory stays flat over many steps."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.parquet
import transformers
from step_time import processor
from workloads import MODEL


def write_rows(path: Path, count: int) -> None:
    """Write a Parquet file of generated word problems in GSM8K's format."""

    def row(number: int) -> dict[str, object]:
        question = f"A farm has {number} hens, and buys {number % 97} more. " + "How many does it have by then? " * 6
        return {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": str(number + number % 97)},
            "extra_info": {"split": "train", "index": number},
        }

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(row, range(count)))), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **shape)).save_pretrained(scratch)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(scratch)
        write_rows(Path(scratch, "rows.parquet"), options.rows)
        settings = [
            f"model.path={scratch}",
            f"data.train_files={scratch}/rows.parquet",
            "algorithm=grpo",
            "rollout.n=2",
        ]
        settings += ["data.train_batch_size=2", "data.max_response_length=4", "data.filter_overlong_prompts=true"]
        settings += [f"trainer.total_training_steps={options.steps}", f"trainer.default_local_dir={scratch}/run"]
        settings += ["actor.entropy_coeff=0.01", "trainer.save_freq=50", "trainer.max_actor_ckpt_to_keep=1"]
        metrics = Path(scratch, "run/metrics.jsonl")
        sizes: dict[int, tuple[float, int]] = {}  # By step: the seconds since the command, and the driver's RSS.
        started = time.monotonic()
        driver = psutil.Popen([sys.executable, "-m", "main_ppo", *settings], stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            if metrics.exists() and (lines := metrics.read_text().split("\n")[:-1]):
                sizes.setdefault(json.loads(lines[-1])["step"], (time.monotonic() - started, driver.memory_info().rss))
            time.sleep(0.25)
    if driver.returncode:
        sys.exit("The run failed.")
    print(f"{options.rows} rows; {processor()}\n\n| step | seconds since the command | driver (MiB) |\n|---|---|---|")
    targets = range(0, options.steps + 1, options.steps // 5)
    nearest_steps = (min(sizes, key=lambda seen: abs(seen - target)) for target in targets)
    for step in dict.fromkeys(nearest_steps):
        print(f"| {step} | {sizes[step][0]:.0f} | {sizes[step][1] / 2**20:.0f} |")


if __name__ == "__main__":
    main()
