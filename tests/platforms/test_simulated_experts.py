"""The host syncs of MoE layers, on the device of simulated_device.py: `make test-simulated`."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.support import oracle, parity
from verl_like.models.expert_parallel import ExpertParallelForward, find_expert_modules

pytestmark = pytest.mark.simulated


@pytest.fixture
def device():
    return sys.modules["tests.support.simulated_device"]


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_moe_layers_add_no_host_sync(local_pool, model_path, device, family):
    def count_an_update(layers):
        path = model_path(family, num_hidden_layers=layers)
        actor = parity.build(local_pool, path, dtype="bfloat16", recompute=True)
        actor.update(parity.ragged_batch(1), parity.grpo_loss())  # The kernels' checks.
        with device.counting() as counts:
            assert actor.update(parity.ragged_batch(1), parity.grpo_loss())["router/max_load"] >= 1
        return counts

    shallow, deep = count_an_update(2), count_an_update(3)
    assert deep.launches["_grouped_mm"] > shallow.launches["_grouped_mm"] > 0 and deep.syncs == shallow.syncs


def test_expert_parallelism_waits_and_sorts_once_and_not_again_to_recompute(local_pool, platform, model_path, device):
    reference, experts = (next(iter(find_expert_modules(oracle.load(model_path("qwen3_moe"))).values())) for _ in "ab")
    forward = ExpertParallelForward(experts.to(platform.device), dist.group.WORLD)
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(9, reference.down_proj.shape[1], generator=generator).requires_grad_()
    weights, ids = torch.rand(9, reference.num_experts, generator=generator).topk(2)
    inputs = [each.detach().to(platform.device).requires_grad_() for each in (hidden, weights.requires_grad_())]
    device_ids = ids.to(platform.device)

    with device.counting() as counts:
        output = checkpoint(forward, inputs[0], device_ids, inputs[1], use_reentrant=False)
        grads = torch.autograd.grad(output.square().sum(), [*inputs, *experts.parameters()])
    assert counts.syncs.total() == counts.launches["sort"] == 1
    expected = reference(hidden, ids, weights)
    expected_grads = torch.autograd.grad(expected.square().sum(), [hidden, weights, *reference.parameters()])
    torch.testing.assert_close([each.cpu() for each in (output, *grads)], [expected, *expected_grads])
