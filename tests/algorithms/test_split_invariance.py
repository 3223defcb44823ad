"""For any loss and any batch, the split over ranks and micro-batches changes neither the gradient nor the metrics.

The real planner and dispatch run here over a toy model. test_cluster.py repeats it with FSDP on real workers.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.losses import every_loss, fill
from verl_like import Batch
from verl_like.algorithms import Reduction
from verl_like.algorithms.loss import Objective
from verl_like.cluster.micro_batches import MicroBatchSpec, plan_micro_batches
from verl_like.cluster.shares import Shares, assemble_column, join_columns
from verl_like.config.sections.training import AGGREGATIONS

ROW = st.tuples(st.integers(1, 3), st.lists(st.booleans(), max_size=9))


def toy_outputs(table, batch):
    return dict(zip(("log_probs", "entropy", "values"), table[:, batch["response_ids"]], strict=True))


def run(objective, table, batch, ranks, budget):
    split = MicroBatchSpec(budget, "pair" if objective.unit == "pair" else None)
    shares = Shares(batch, plan_micro_batches(batch, ranks, split), torch.arange(len(batch)))
    gradient, by_share = torch.zeros_like(table), []
    for share in shares.divide(ranks):
        results = []
        for micro in share.select_micro_batches():
            loss, columns = objective.reduce(toy_outputs(table, micro), micro) if len(micro) else (table.sum() * 0, {})
            gradient += torch.autograd.grad(loss, table)[0]
            results.append(columns)
        by_share.append(share.join_results(results))
    return gradient, {name: assemble_column(batch, *part) for name, part in join_columns(by_share).items()}


@pytest.mark.parametrize("name", every_loss(Reduction()))
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    pairs=st.lists(st.tuples(ROW, ROW), min_size=1, max_size=5),
    mode=st.sampled_from(AGGREGATIONS),
    ranks=st.integers(1, 4),
    budget=st.integers(1, 30),
    seed=st.integers(0, 99),
)
def test_the_split_changes_nothing(name, pairs, mode, ranks, budget, seed):
    torch.manual_seed(seed)
    prompts, masks = zip(*(row for pair in pairs for row in pair), strict=True)
    batch = Batch.from_token_ids(
        [[n] * n for n in prompts], [torch.randint(20, [len(mask)]).tolist() for mask in masks], masks
    )
    table = torch.randn(3, 20, requires_grad=True)
    fill(batch, toy_outputs(table, batch)["log_probs"].detach(), seed)
    objective = Objective(every_loss(Reduction(mode, 7))[name].parts())
    objective.add_token_weights(batch)
    whole = run(objective, table, batch, 1, 10**6)
    assert whole[0].isfinite().all()
    torch.testing.assert_close(run(objective, table, batch, ranks, budget), whole, atol=1e-5, rtol=1e-4)
