"""Train a random model by GRPO alone to repeat its prompt's first digit, and fail unless validation shows it."""

import argparse
import json
import random
import string
import sys
import tempfile
from pathlib import Path

from verl_like import load_config, train
from verl_like.preflight.random_model import save_random_model

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "tie_word_embeddings": False}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
RESPONSE_TOKENS, VALIDATION_ROWS = 3, 100
# A model that ignores its prompt scores 0.1 at best.
MIN_SCORE = 0.8


def compute_score(solution_str: str, ground_truth: str) -> float:
    """Score a response by the fraction of its tokens that are the right digit."""
    return solution_str.count(ground_truth) / RESPONSE_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        save_random_model(scratch / "model", "qwen3", string.digits, **SHAPE)
        prompts = [f"{number:03}" for number in random.Random(0).sample(range(1000), 1000)]
        rows = [
            {"data_source": "digits", "prompt": text, "reward_model": {"ground_truth": text[0]}} for text in prompts
        ]
        (scratch / "test.json").write_text(json.dumps(rows[:VALIDATION_ROWS]))
        (scratch / "train.json").write_text(json.dumps(rows[VALIDATION_ROWS:]))
        settings = {
            "algorithm": "grpo",
            "model.path": scratch / "model",
            "data.train_files": scratch / "train.json",
            "data.val_files": scratch / "test.json",
            "data.train_batch_size": 32,
            "data.max_response_length": RESPONSE_TOKENS,
            "rollout.name": "hf",
            "rollout.ignore_eos": True,
            "actor.optim.lr": 5e-4,
            "actor.entropy_coeff": 0.1,  # Or it may settle on some digits before it has tried the others.
            "reward.custom_reward_function.path": __file__,
            "trainer.launcher": "local",
            "trainer.total_training_steps": 60,
            "trainer.test_freq": 20,
            "trainer.default_local_dir": scratch / "run",
        }
        train(load_config([*(f"{key}={value}" for key, value in settings.items()), *overrides]))
        steps = map(json.loads, (scratch / "run/metrics.jsonl").read_text().splitlines())
        scores = [value for step in steps for key, value in step.items() if key.startswith("val-core/")]
    print(f"The validation score went from {scores[0]:.2f} to {scores[-1]:.2f}, and must reach {MIN_SCORE}.")
    sys.exit(scores[-1] < MIN_SCORE)


if __name__ == "__main__":
    main()
