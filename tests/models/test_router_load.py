"""Counting the tokens that an MoE router sends to each expert."""

import torch
from torch.utils.checkpoint import checkpoint

from verl_like.models.expert_parallel import RouterLoad


def test_activation_recomputation_is_not_counted():
    load, passes = RouterLoad(), []
    load.set_counting(True)

    def layer(hidden):
        passes.append(1)
        load.add(0, torch.tensor([2, 1]))
        return hidden.exp()

    checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert len(passes) == 2 and load.take()[0].tolist() == [2, 1]
