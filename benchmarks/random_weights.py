"""The time of a GRPO step with random weights of Qwen3-0.6B's shape. It needs no download."""

import argparse
import json
import random
import string
import tempfile
from pathlib import Path

from verl_like import load_config
from verl_like.cli.bench import bench
from verl_like.platforms import get_platform
from verl_like.preflight import trial
from verl_like.preflight.random_model import save_random_model

QWEN3_0_6B = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_0_6B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
# Prompts in a step, samples of each, tokens in a prompt and in a response, and steps, of which one is warm-up.
FULL, SMALL = (32, 8, 256, 256, 3), (2, 4, 32, 8, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a batch that a CPU can take")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args()
    prompts, samples, prompt_tokens, response_tokens, steps = SMALL if options.small else FULL
    with tempfile.TemporaryDirectory() as name:
        scratch, rng = Path(name), random.Random(0)
        save_random_model(scratch / "model", "qwen3", string.ascii_letters, **QWEN3_0_6B)
        # The template adds one token.
        texts = ["".join(rng.choices(string.ascii_letters, k=prompt_tokens - 1)) for _ in range(prompts * steps)]
        (scratch / "prompts.json").write_text(json.dumps([{"prompt": text} for text in texts]))
        settings = {
            "algorithm": "grpo",
            "model.path": scratch / "model",
            "data.train_files": scratch / "prompts.json",
            "data.train_batch_size": prompts,
            "data.max_prompt_length": prompt_tokens,
            "data.max_response_length": response_tokens,
            "rollout.n": samples,
            "rollout.ignore_eos": True,
            "reward.custom_reward_function.path": trial.__file__,  # A hash, so that no group is skipped.
            "trainer.launcher": "local",
        }
        config = load_config([*(f"{key}={value}" for key, value in settings.items()), *options.overrides])
        print(table := bench(config, steps))
    workload = f"{prompts} prompts of {prompt_tokens} tokens x {samples} responses of {response_tokens}"
    rate = next(line for line in table.splitlines() if line.startswith("response tokens/s")).split()[-1]
    print(f"\n{rate} response tokens/s on {get_platform(config.trainer.device).device_name()}: {workload}.")


if __name__ == "__main__":
    main()
