"""The chunked LM head against full logits."""

import pytest
import torch

from tests.support.gradients import gradients
from verl_like.models.lm_head.chunked import LMHeadShard, LogitTransform, chunked_lm_head

pytestmark = pytest.mark.contract


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, None), (2.0, 3.0)])
@pytest.mark.parametrize("saved_chunks", [0, 1, 3])
@pytest.mark.triton
def test_the_chunked_lm_head_equals_a_softmax_over_full_logits(platform, monkeypatch, scale, softcap, saved_chunks):
    monkeypatch.setattr("verl_like.models.lm_head.chunked._MAX_SAVED_LOGITS", 9 * 256 * saved_chunks)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 700, device=platform.device)
    hidden = (3 * torch.randn(9, 8)).to(platform.device).requires_grad_()
    targets = torch.tensor([0, 255, 256, 511, 512, 699, 3, 3, 400], device=platform.device)
    temperatures = torch.linspace(0.3, 1.5, 9, device=platform.device)
    logits = head(hidden) * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    plain = torch.distributions.Categorical(logits=logits / temperatures[:, None])
    expected = torch.stack([plain.log_prob(targets), plain.entropy()])
    actual = torch.stack(
        chunked_lm_head(
            hidden,
            LMHeadShard(head.weight, head.bias),
            LogitTransform(scale, softcap),
            targets=targets,
            temperatures=temperatures,
            chunk_numel=1,
            kernels=platform.kernels,
        )[:2]
    )
    inputs = [hidden, head.weight, head.bias]
    torch.testing.assert_close(
        (actual, gradients(actual, inputs)), (expected, gradients(expected, inputs)), atol=5e-5, rtol=1e-4
    )
