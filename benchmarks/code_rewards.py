"""Measure how many short programs are scored a second, beside a bare subprocess for each, which isolates nothing."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from step_time import processor

from verl_like.rewards import compute_score

PROMPT = 'def triangle(n):\n    """Sum the numbers from 1 to n."""\n'
BODY = "    return sum(range(n + 1))\n"
TEST = "def check(candidate):\n" + "".join(f"    assert candidate({n}) == {n * (n + 1) // 2}\n" for n in range(8))
ASSERTS = {"prompt": PROMPT, "test": TEST, "entry_point": "triangle"}
OUTPUTS = {"inputs": ["1", "4", "9"], "outputs": ["1", "10", "45"]}


def run_bare() -> float:
    program = f"{PROMPT}{BODY}{TEST}check(triangle)"
    return float(subprocess.run([sys.executable, "-I", "-S", "-c", program], check=False).returncode == 0)


def measure_calls(score: Callable[[], float], count: int, threads: int) -> float:
    """Return the programs scored a second."""
    score()
    started_at = time.perf_counter()
    with ThreadPoolExecutor(threads) as executor:
        scores = list(executor.map(lambda _: score(), range(count)))
    assert scores == [1] * count
    return count / (time.perf_counter() - started_at)


def save_model(directory: str) -> None:
    """Save a model that writes the right body, as one token, and stops."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    vocab = ["</s>", BODY, *map(str, range(30))]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocab)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(directory)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(vocab), eos_token_id=0, **shape))
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(torch.eye(16)[[1, 0, *[1] * 30]])
        model.lm_head.weight.copy_(torch.eye(len(vocab), 16) * 9)
    model.save_pretrained(directory)


def measure_run(model: str, launcher: str, count: int) -> float:
    """Return the programs scored a second in a run's second step, over the time of the whole step."""
    row = {"data_source": "humaneval", "prompt": "go", "reward_model": {"ground_truth": ASSERTS}}
    Path(model, "rows.json").write_text(json.dumps([row] * (2 * (count // 8))))
    settings = f"""algorithm=grpo model.path={model} data.train_files={model}/rows.json rollout.n=8
        data.train_batch_size={count // 8} data.max_response_length=4 trainer.total_training_steps=2
        trainer.save_freq=-1 trainer.launcher={launcher} trainer.default_local_dir={model}/{launcher}"""
    subprocess.run([sys.executable, "-m", "main_ppo", *settings.split()], check=True, stdout=subprocess.DEVNULL)
    step = json.loads(Path(model, launcher, "metrics.jsonl").read_text().splitlines()[-1])
    assert step["critic/score/mean"] == 1 and not step.get("reward/failures")
    return count // 8 * 8 / step["timing_s/step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--launchers", nargs="*", default=["local", "ray"], help="those to measure a run with")
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    print(f"{processor()}\n\n| programs a second | one at a time | {cores} at a time |\n|---|---|---|")
    for name, score in {
        "a bare subprocess, 8 asserts": run_bare,
        "compute_score, 8 asserts": lambda: compute_score("humaneval", BODY, ASSERTS),
        "compute_score, 3 inputs": lambda: compute_score("apps", "print(sum(range(int(input()) + 1)))", OUTPUTS),
    }.items():
        alone, together = (measure_calls(score, options.programs, threads) for threads in (1, cores))
        print(f"| {name} | {alone:.1f} | {together:.1f} |", flush=True)
    with tempfile.TemporaryDirectory() as model:
        if options.launchers:
            save_model(model)
        for launcher in options.launchers:
            rate = measure_run(model, launcher, options.programs)
            print(f"| a whole step, trainer.launcher={launcher}, 8 asserts | | {rate:.1f} |", flush=True)


if __name__ == "__main__":
    main()
