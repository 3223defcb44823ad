"""Demonstrations and preferences for whole_path.sh: write_data.py DIRECTORY.

The demonstrations are of mixed quality, as collected ones are: half of them dodge the question. In each pair, an answer
is preferred to a dodge.
"""

import json
import random
import sys
from pathlib import Path

from verl_like.data.generated import arithmetic
from verl_like.output import write_generated

DODGES = ("I am not sure.", "That is hard to say.", "Please ask someone else.")

if __name__ == "__main__":
    directory, rng = Path(sys.argv[1]), random.Random(0)
    for split in ("train", "test"):
        demonstrations, pairs = [], []
        for row in arithmetic(split):
            sum_ = row["prompt"][0]["content"].removeprefix("What is ").removesuffix("?")
            texts = f"{sum_} = {row['reward_model']['ground_truth']}", rng.choice(DODGES)
            answer, dodge = ([{"role": "assistant", "content": text}] for text in texts)
            demonstrations.append({"prompt": row["prompt"], "completion": rng.choice([answer, dodge])})
            pairs.append({"prompt": row["prompt"], "chosen": answer, "rejected": dodge})
        write_generated(directory / f"demonstrations_{split}.json", json.dumps(demonstrations))
        write_generated(directory / f"pairs_{split}.json", json.dumps(pairs))
