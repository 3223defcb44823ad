"""SmolLM2 learns to write small functions on lists, and is rewarded when their tests pass in the sandbox.

Further arguments are overrides.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path
from typing import Any

from verl_like import main
from verl_like.output import write_generated

DIRECTORY = Path("checkpoints/examples/list_functions")
SELECTIONS = {
    "even numbers": lambda n: n % 2 == 0,
    "odd numbers": lambda n: n % 2 == 1,
    "positive numbers": lambda n: n > 0,
    "negative numbers": lambda n: n < 0,
    **{f"numbers greater than {k}": lambda n, k=k: n > k for k in range(2, 10)},
    **{f"numbers less than {k}": lambda n, k=k: n < k for k in range(2, 10)},
    **{f"numbers divisible by {k}": lambda n, k=k: n % k == 0 for k in range(3, 8)},
}
RESULTS = {
    "list_of": ("a list of the", list),
    "sum_of": ("the sum of the", sum),
    "count_of": ("the count of the", len),
    "largest_of": ("the largest of the", max),
    "smallest_of": ("the smallest of the", min),
}


def task(name: str, selection: str, rng: random.Random) -> dict[str, Any]:
    """Write one task. Its tests are asserts, as MBPP's are, and the model does not see them."""
    (description, reduce), keeps = RESULTS[name], SELECTIONS[selection]
    tests: list[str] = []
    while len(tests) < 6:
        numbers = rng.choices(range(-12, 13), k=8)
        if kept := list(filter(keeps, numbers)):
            tests.append(f"assert {name}({numbers}) == {reduce(kept)}")
    question = f"Write a Python function {name}(numbers) that returns {description} {selection} in the list. Code only."
    return {
        "data_source": "code",
        "prompt": [{"role": "user", "content": question}],
        "reward_model": {"ground_truth": {"test_list": tests}},
    }


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [task(name, selection, rng) for name, selection in product(RESULTS, SELECTIONS)]
    rng.shuffle(rows)
    for split, part in (("test", rows[:32]), ("train", rows[32:])):
        write_generated(DIRECTORY / f"{split}.json", json.dumps(part))
    settings = f"""algorithm=grpo model.path=HuggingFaceTB/SmolLM2-135M-Instruct actor.optim.lr=2e-5 rollout.n=8
        data.train_files={DIRECTORY}/train.json data.val_files={DIRECTORY}/test.json data.train_batch_size=6
        data.max_prompt_length=80 data.max_response_length=56 reward.code.timeout=1
        trainer.total_training_steps=24 trainer.test_freq=8 trainer.log_val_generations=2
        trainer.default_local_dir={DIRECTORY}/run"""
    main(arguments=[*settings.split(), *sys.argv[1:]])
