"""Checks of an asynchronous run against the checkpoints of its weight versions."""

from collections import Counter
from functools import cache

import torch

from tests.support import formulas, oracle
from tests.support.runs import WORDS

# Few seats and long answers, so that a step's batch is done while later ones are halfway.
STAGGERED = ["data.max_response_length=24", "rollout.max_num_seqs=12", "rollout.temperature=0.8", "trainer.save_freq=1"]


def ages(run, step):
    return [step - 1 - version for sample in run.samples(step) for version in sample["version"]]


def assert_each_prompt_once_an_epoch(run, bound, steps=6):
    assert list(run.metrics) == list(range(1, steps + 1))
    for first in range(1, steps + 1, 3):
        trained = Counter(sample["input"] for step in range(first, first + 3) for sample in run.samples(step))
        assert trained == dict.fromkeys(WORDS, 4)
    for step, line in run.metrics.items():
        assert 0 <= min(ages(run, step)) <= max(ages(run, step)) == line["training/staleness/max"] <= bound


def assert_drawn_by_their_versions(run, tolerance=1e-3):
    """Returns how many samples went on across an update."""
    load = cache(lambda version: oracle.load(run.role(version) / "huggingface" if version else run.model))
    samples = [sample for step in run.metrics for sample in run.samples(step)]
    for sample in samples:
        versions, drawn = torch.tensor(sample["version"]), torch.tensor(sample["rollout_log_probs"])
        for version in set(sample["version"]):
            [expected] = formulas.log_probs(load(version), [sample])
            assert (drawn - expected)[versions == version].abs().max() < tolerance
    return sum(len(set(sample["version"])) > 1 for sample in samples)
