"""Checks that an engine generates with the trainer's weights."""

from contextlib import suppress

import psutil
import torch

from tests.support import formulas, oracle

TWO_STEPS = ["rollout.temperature=0.8", "trainer.total_training_steps=2", "trainer.save_freq=1"]


def assert_follows_the_update(run, tolerance=1e-3):
    samples = run.samples(2)
    drawn = torch.tensor([value for sample in samples for value in sample["rollout_log_probs"]])
    old, new = (
        torch.cat(formulas.log_probs(oracle.load(path), samples)) for path in (run.model, run.role(1) / "huggingface")
    )
    assert (drawn - new).abs().max() < tolerance < (drawn - old).abs().max() / 3


def engine_processes():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "VERL_LIKE_ENGINE" in process.environ() or process.name().lower().startswith(("vllm", "sglang")):
                found += [process] * ("resource_tracker" not in " ".join(process.cmdline()))
    return found
