"""Measure the driver's overhead on a tiny model: the start-up time, and its CPU time in a large step."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import transformers
from step_time import HERE, processor
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def save_tiny_model(path: Path) -> None:
    """Save a one-layer Llama with a byte-level tokenizer."""
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    template = "{{ messages[0]['content'] }}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(path)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokens), eos_token_id=0, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(path)


def time_steps(scratch: Path, prompts: int, launcher: str, steps: int) -> list[tuple[float, float]]:
    """Train, and return for each step the seconds since the command and the driver's CPU seconds so far."""
    directory = Path(tempfile.mkdtemp(dir=scratch))
    questions = (f"A farm has {number} hens, and buys {number % 97} more. " * 3 for number in range(prompts * steps))
    rows = (json.dumps({"prompt": [{"role": "user", "content": question}]}) for question in questions)
    (directory / "rows.jsonl").write_text("\n".join(rows))
    settings = [f"model.path={scratch}", f"data.train_files={directory}/rows.jsonl", "algorithm=grpo", "rollout.n=8"]
    settings += [f"data.train_batch_size={prompts}", "data.max_response_length=128", f"trainer.launcher={launcher}"]
    settings += [f"trainer.total_training_steps={steps}", f"trainer.default_local_dir={directory}/run"]
    settings += [f"reward.custom_reward_function.path={HERE / 'workloads.py'}", "trainer.save_freq=-1"]
    metrics = directory / "run/metrics.jsonl"
    ends: list[tuple[float, float]] = []
    started = time.monotonic()
    driver = psutil.Popen([sys.executable, "-m", "main_ppo", *settings], stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        if metrics.exists() and metrics.read_text().count("\n") > len(ends):
            ends.append((time.monotonic() - started, sum(driver.cpu_times()[:2])))
        time.sleep(0.02)
    if driver.returncode:
        sys.exit("The run failed.")
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=4096, help="the number of sequences in the large step")
    options = parser.parse_args()
    print(f"{processor()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny_model(path := Path(scratch))
        for launcher in ("local", "ray"):
            seconds, _ = time_steps(path, 2, launcher, 1)[0]
            print(f"{launcher}: the first step ends {seconds:.1f} s after the command")
        first, *_, last = time_steps(path, options.sequences // 8, "ray", 3)
    step, work = ((after - before) / 2 for before, after in zip(first, last, strict=True))
    print(f"{options.sequences} sequences: the driver works for {work:.2f} s of a step of {step:.1f} s")


if __name__ == "__main__":
    main()
