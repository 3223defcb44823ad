"""Built-in datasets that are generated, and so need no file."""

import random
from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

_NUM_TEST_PAIRS = 48


def arithmetic(split: str) -> list[dict[str, Any]]:
    """Generate sums and differences of 2 to 29. A pair of numbers in the test split is in no training question.

    No difference is negative: the quickstart's model never gets one right, so it could not learn from them.
    """
    pairs = list(combinations_with_replacement(range(2, 30), 2))
    random.Random(0).shuffle(pairs)
    return [
        {
            "data_source": "arithmetic",
            "prompt": [{"role": "user", "content": f"What is {a} {sign} {b}?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(answer)},
        }
        for pair in (pairs[:_NUM_TEST_PAIRS] if split == "test" else pairs[_NUM_TEST_PAIRS:])
        for a, b in sorted({pair, pair[::-1]})
        for sign, answer in (("+", a + b), ("-", a - b))
        if answer >= 0
    ]


GENERATED: dict[str, Callable[[], list[dict[str, Any]]]] = {
    f"generated:arithmetic/{split}": partial(arithmetic, split) for split in ("train", "test")
}
