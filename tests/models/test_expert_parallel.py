"""Expert parallelism's layer on one rank. tests/parallel has it on several."""

import copy

import pytest
import torch
import torch.distributed as dist

from tests.support import oracle
from verl_like import ConfigError
from verl_like.models.expert_parallel import ExpertParallelForward, find_expert_modules
from verl_like.models.token_dispatch import RowMap

pytestmark = pytest.mark.contract


def load_experts(path):
    return next(iter(find_expert_modules(oracle.load(path)).values()))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])  # Gated; transposed with biases; no gate.
def test_bfloat16_experts_with_float32_routing_weights_are_close(local_pool, platform, model_path, family):
    reference = load_experts(model_path(family))
    generator = torch.Generator().manual_seed(0)
    for bias in (each for each in reference.parameters() if each.ndim == 2):
        bias.data.normal_(generator=generator)
    experts = copy.deepcopy(reference)
    hidden = torch.randn(9, reference.config.hidden_size, generator=generator)
    weights, ids = torch.rand(9, reference.num_experts - 1, generator=generator).topk(2)  # The last expert is idle.

    def run(forward, module, device, dtype):
        inputs = hidden.to(device, dtype, copy=True).requires_grad_(), weights.to(device, copy=True).requires_grad_()
        output = forward(inputs[0], ids.to(device), inputs[1])
        return output, *torch.autograd.grad(output.float().square().sum(), [*inputs, *module.parameters()])

    forward = ExpertParallelForward(experts.to(platform.device, torch.bfloat16), dist.group.WORLD)
    actual = run(forward, experts, platform.device, torch.bfloat16)
    assert actual[0].dtype == torch.bfloat16
    for ours, expected in zip(actual, run(reference, reference, "cpu", torch.float), strict=True):
        assert (ours.cpu() - expected).norm() < 0.03 * expected.norm()


def test_the_gradients_of_a_tokens_copies_are_summed_in_float32(platform):
    """Each copy adds 1. In bfloat16, 256 + 1 is 256."""
    copies = torch.arange(600, device=platform.device)
    token = torch.ones(1, 8, dtype=torch.bfloat16, device=platform.device, requires_grad=True)
    RowMap(torch.zeros_like(copies), copies[None]).apply(token).sum().backward()
    assert token.grad.tolist() == [[600] * 8]


def test_experts_with_a_norm_of_their_own_are_refused(model_path):
    experts = load_experts(model_path("qwen3_moe"))
    experts.has_post_expert_norm = True
    with pytest.raises(ConfigError, match="Remove expert_parallel_size"):
        ExpertParallelForward(experts, None)
