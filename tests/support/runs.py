"""Small training runs, and their results."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from verl_like import load_config, train

ROOT = Path(__file__).parents[2]
REWARDS = Path(__file__).with_name("rewards.py")
KEEP_GRADIENT = ["actor.optim.betas=[0,0.999]", "actor.optim.clip_grad=1e9"]
WORDS = ["cat", "a long dog", "bird", "ox", "the fish swims", "hen", "blue whale", "ant", "yak", "old goat", "emu", "a"]

# A run with a setting that has one of these words in it skips without that extra.
_EXTRAS = {
    "strategy=megatron": "megatron.core",
    "lora_rank": "peft",
    "lora_adapter_path": "peft",
    "rollout.agent.graphs": "langgraph",
}


def skip_without_extras(settings):
    for word, module in _EXTRAS.items():
        if any(word in setting for setting in settings):
            pytest.importorskip(module)


def row(text, **columns):
    prompt = [{"role": "user", "content": text}]
    return {"data_source": "letters", "prompt": prompt, "reward_model": {"ground_truth": "a"}, **columns}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Run:
    directory: Path
    model: str
    device: str = "cpu"

    def overrides(self, *more):
        skip_without_extras(more)
        self.directory.mkdir(parents=True, exist_ok=True)
        data = write_lines(self.directory / "data.jsonl", map(row, WORDS))
        return [
            "algorithm=grpo",
            f"model.path={self.model}",
            "model.dtype=float32",
            f"data.train_files={data}",
            "data.train_batch_size=4",
            "data.max_response_length=10",
            "rollout.n=4",
            "actor.optim.lr=1e-2",
            f"reward.custom_reward_function.path={REWARDS}",
            "trainer.launcher=local",
            "trainer.retry_backoff=0.01",
            f"trainer.device={self.device}",
            "trainer.total_training_steps=1",
            f"trainer.default_local_dir={self.directory}",
            f"trainer.rollout_data_dir={self.directory / 'samples'}",
            *more,
        ]

    def train(self, *more, dataflow=None):
        train(load_config(self.overrides(*more)), dataflow)
        return self

    def command(self, *more):
        return [sys.executable, "-m", "main_ppo", *self.overrides(*more)]

    def process(self, *more, **options):
        return subprocess.run(self.command(*more), capture_output=True, text=True, cwd=self.directory, **options)

    @property
    def metrics(self):
        return {line["step"]: line for line in read_lines(self.directory / "metrics.jsonl")}

    def samples(self, step):
        return read_lines(self.directory / "samples" / f"{step}.jsonl")

    def role(self, step, name="actor"):
        return self.directory / f"global_step_{step}" / name
