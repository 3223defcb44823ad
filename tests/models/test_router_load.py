"""Counting the tokens that an MoE router sends to each expert."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import oracle
from tests.support.matrices import only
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


FAMILIES = ["llama4_text", "gpt_oss", "granitemoehybrid", "lfm2_moe", "nemotron_h", "qwen3_next", "deepseek_v32"]


@pytest.mark.parametrize("family", only(["llama4_text"], FAMILIES))
def test_every_token_is_counted_once_for_each_of_its_experts(model_path, family):
    model, load = oracle.load(model_path(family)), RouterLoad()
    load.register_hooks(model)
    load.set_counting(True)
    model(torch.arange(3, 23)[None])
    counts = load.take()
    assert len(counts) == sum(name.endswith(".experts") for name, _ in model.named_modules())
    assert {(len(each), int(each.sum())) for each in counts.values()} == {(4, 20 * model.config.num_experts_per_tok)}
