"""The attention kernels that packed batches and ring attention run on, against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.gradients import gradients
from verl_like.platforms import attention, flash, get_platform
from verl_like.platforms.attention import AttentionOptions, BlockSizes, VarlenMetadata

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("window", [None, 3, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_equals_torchs_own_under_a_mask(platform, monkeypatch, caplog, window, dtype):
    monkeypatch.setattr(platform, "attention_blocks", BlockSizes(4, 4, max_pairs=3 * 32 * 64))
    monkeypatch.setattr(attention, "_MAX_KEYS_WITHOUT_RECOMPUTE", 16)
    torch.manual_seed(0)
    varlen = VarlenMetadata([11, 1, 6], [11, 7, 17], torch.arange(35, device=platform.device))
    inputs = [
        torch.randn(n, heads, 16).to(platform.device).requires_grad_() for n, heads in ((18, 4), (35, 2), (35, 2))
    ]
    rows = []
    for q, k, v in zip(
        inputs[0].split(varlen.seqlens_q), *(x.split(varlen.seqlens_k) for x in inputs[1:]), strict=True
    ):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        mask = ((distance >= 0) & (distance < (window or 99))).to(platform.device)
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        rows.append(F.scaled_dot_product_attention(*heads_first, mask, scale=0.3, enable_gqa=True).transpose(0, 1))
    expected = torch.cat(rows)
    actual = platform.attention(*(x.to(dtype) for x in inputs), varlen, AttentionOptions(0.3, window)).float()
    tolerance = 1e-4 if dtype == torch.float32 else 0.06
    pairs = (actual, gradients(actual, inputs)), (expected, gradients(expected, inputs))
    torch.testing.assert_close(*pairs, atol=tolerance, rtol=tolerance)
    assert "failed their check" not in caplog.text


def test_a_kernel_must_pass_its_check():
    def top_left(query, key, value, varlen, options):
        first_keys = VarlenMetadata(varlen.seqlens_q, varlen.seqlens_q, varlen.key_index[: len(query)])
        return attention.blocked_attention(query, key, value, first_keys, options)

    check_attention_kernel = get_platform("cuda").check_attention_kernel
    like = torch.zeros(1, 4, 8), torch.zeros(1, 2, 8), torch.zeros(1, 2, 8)
    assert check_attention_kernel(attention.blocked_attention, *like, AttentionOptions(1.0, 9, 2.0)) is None
    assert "off by" in check_attention_kernel(top_left, *like, AttentionOptions(1.0))

    def no_gradient_for_keys(query, key, *others):
        return attention.blocked_attention(query, key.detach() + 0 * key, *others)

    assert "off by" in check_attention_kernel(no_gradient_for_keys, *like, AttentionOptions(1.0))


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_to_one_kv_block_gives_its_lse_and_gradients(platform, caplog, window, dtype):
    """The values have a smaller head_dim than the keys, as under MLA."""
    torch.manual_seed(0)
    varlen, options = VarlenMetadata([9], [12], torch.arange(12, device=platform.device)), AttentionOptions(0.3, window)
    inputs = [torch.randn(n, 2, size).to(platform.device).requires_grad_() for n, size in ((9, 32), (12, 32), (12, 16))]
    distance = (torch.arange(3, 12)[:, None] - torch.arange(12)).to(platform.device)
    scores = torch.einsum("qhd,khd->hqk", *inputs[:2]) * 0.3
    scores = scores.masked_fill((distance < 0) | (distance >= (window or 99)), -torch.inf)
    # One more key, which another rank holds: its score is 1, and so is its value.
    scores = torch.cat([scores, torch.ones_like(scores[..., :1])], -1)
    whole = torch.einsum("hqk,khd->qhd", scores.softmax(-1), torch.cat([inputs[2], torch.ones_like(inputs[2][:1])]))
    grad, cast = torch.randn_like(whole), [x.detach().to(dtype) for x in inputs]
    lse = platform.attention_with_lse(*cast, varlen, options)[1]
    merged = whole.detach().to(dtype), scores.detach().logsumexp(-1).T, grad.to(dtype)
    actual = lse, *(x.float() for x in platform.attention_with_lse_backward(*cast, varlen, options, *merged))
    expected = scores[..., :-1].logsumexp(-1).T, *torch.autograd.grad(whole, inputs, grad)
    tolerance = 1e-4 if dtype == torch.float32 else 0.08
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert "failed their check" not in caplog.text


def test_the_calls_of_torchs_flash_kernel_fit_its_schema():
    """On tensors with no data, which runs anywhere."""
    query, key = (torch.empty(n, 2, 32, dtype=torch.bfloat16, device="meta") for n in (3, 5))
    arguments = (
        query,
        key,
        key,
        VarlenMetadata([2, 1], [2, 3], torch.arange(5, device="meta")),
        AttentionOptions(0.5, 4),
    )
    kernel = dict(flash.find_kernels())["torch's flash attention"]
    output, lse = kernel.forward(*arguments)
    gradients = kernel.backward(*arguments, output, lse, output)
    assert [x.shape for x in (output, *gradients)] == [query.shape, query.shape, key.shape, key.shape]
