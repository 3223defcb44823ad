"""Truncated samples leave the loss and its denominator, and stay in their group's baseline."""

import torch

from tests.support import oracle
from tests.support.runs import KEEP_GRADIENT
from verl_like.algorithms.truncation import mask_truncated
from verl_like.batch import Batch

STOP_IDS = [10, 11]  # So that some responses end in time.


def test_the_gradient_is_that_of_the_finished_samples_alone(run):
    run.train(*KEEP_GRADIENT, "actor.mask_truncated_completions=true", f"rollout.stop_token_ids={STOP_IDS}")
    samples, model = run.samples(1), oracle.load(run.model)
    eos = model.generation_config.eos_token_id
    stop_ids = {*STOP_IDS, *(eos if isinstance(eos, list) else [eos])}
    terms = []
    for sample in samples:
        group = torch.tensor([other["score"] for other in samples if other["group"] == sample["group"]])
        if sample["response_ids"][-1] in stop_ids:
            advantage = (sample["score"] - group.mean()) / (group.std() + 1e-6)
            terms.append(-advantage * oracle.log_probs(model, sample["prompt_ids"], sample["response_ids"]))
    assert 2 < len(terms) < len(samples) - 2
    expected = oracle.gradient(model, torch.cat(terms).mean())
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)


def test_a_batch_with_no_finished_sample_has_no_gradient(run, caplog):
    run.train("actor.mask_truncated_completions=true", "rollout.ignore_eos=true")
    assert run.metrics[1]["actor/grad_norm"] == 0 and run.metrics[1]["response_length/mean"] == 10
    assert "actor/entropy" not in run.metrics[1] and "leaves nothing to train on" in caplog.text


def test_an_episodes_branches_and_a_pairs_sides_are_masked_together():
    batch = Batch.from_token_ids([[1]] * 4, [[2, 3]] * 4)
    batch["truncated"] = torch.tensor([False, False, True, False])
    batch["pair"] = torch.tensor([0, 0, 1, 1])
    assert mask_truncated(batch).action_counts.tolist() == [2, 2, 0, 2]
    assert mask_truncated(batch, whole_pairs=True).action_counts.tolist() == [2, 2, 0, 0]
    batch["branch"] = torch.tensor([0, 0, 1, 0])
    assert mask_truncated(batch).action_counts.tolist() == [2, 0, 0, 2] and batch.mask.all()
