"""Runs that save and resume, and what they leave on disk."""

import json
from dataclasses import replace

import torch

from tests.support import oracle
from verl_like.algorithms import ClippedPolicy, group_normalized


def kept(run):
    return sorted(int(path.name.removeprefix("global_step_")) for path in run.directory.glob("global_step_*"))


def same_weights(one, other):
    first, second = oracle.load(one).state_dict(), oracle.load(other).state_dict()
    return all(torch.equal(first[name], second[name]) for name in first)


FOUR_STEPS = ["trainer.total_training_steps=4", "trainer.save_freq=1"]


def grpo_with(faults, loss=None):
    """`faults` has a function for some steps. Each is called once, before that step's update."""

    def flow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            faults.pop(job.step, lambda: None)()
            batch["advantages"] = group_normalized(batch)
            actor.update(batch, loss or ClippedPolicy())

    return flow


def assert_ends_as_unbroken(run, *settings):
    unbroken = replace(run, directory=run.directory / "unbroken").train(*FOUR_STEPS, *settings, dataflow=grpo_with({}))
    assert list(run.metrics) == [1, 2, 3, 4] and all(
        [sample["response_ids"] for sample in run.samples(step)]
        == [sample["response_ids"] for sample in unbroken.samples(step)]
        for step in run.metrics
    )
    weights = (oracle.load(side.role(4) / "huggingface").state_dict() for side in (run, unbroken))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def history(run):
    return json.loads((run.directory / "history.json").read_text())
