"""Stand-ins for the modules of FlashAttention 4, 3 and 2. They take each one's arguments, and run in plain torch."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

MODULES = {4: "flash_attn.cute.interface", 3: "flash_attn_interface", 2: "flash_attn.flash_attn_interface"}


def install(monkeypatch, *versions):
    """Make these releases the installed ones. Returns a list that gets the number of keys of each forward call."""
    calls = []

    def varlen_func(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, **mask):
        calls.append(len(k))
        layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        scores = _scores(q, k, *layout, softmax_scale, mask["causal"], mask["window_size"][0], mask["softcap"])
        return _weighted(scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1)

    def varlen_func_2(q, k, v, *, return_attn_probs, **options):
        return *varlen_func(q, k, v, **options), None

    def varlen_func_4(q, k, v, *, return_lse, **options):
        assert -1 not in options["window_size"]
        return varlen_func(q, k, v, **options)

    modules = {
        4: SimpleNamespace(flash_attn_varlen_func=varlen_func_4, _flash_attn_bwd=_backward_4),
        3: SimpleNamespace(flash_attn_varlen_func=varlen_func_2, _flash_attn_backward=_backward_3),
        2: SimpleNamespace(flash_attn_varlen_func=varlen_func_2, _flash_attn_varlen_backward=_backward_2),
    }
    for version, name in MODULES.items():
        monkeypatch.setitem(sys.modules, name, modules[version] if version in versions else None)
    return calls


def _scores(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal, left, softcap):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k)) and q.is_contiguous() and k.is_contiguous()
    assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        distance = (torch.arange(*rows) - rows[1])[:, None] - (torch.arange(*columns) - columns[1])
        in_window = True if left in (None, -1) else distance <= left
        visible[slice(*rows), slice(*columns)] = (distance >= 0) & in_window if causal else in_window
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    return ((scores / softcap).tanh() * softcap if softcap else scores).masked_fill(~visible, -torch.inf)


def _weighted(probs, v):
    return torch.einsum("hqk,khd->qhd", probs, v.float().repeat_interleave(len(probs) // v.shape[1], 1)).contiguous()


@torch.enable_grad()
def _gradients(dout, q, k, v, out, lse, *arguments):
    """As the kernels do, rely on the given log-sum-exp and output, which may cover more keys than these."""
    assert v.shape == k.shape and lse.is_contiguous()
    leaves = [each.detach().float().requires_grad_() for each in (q, k, v)]
    probs = (_scores(*leaves[:2], *arguments) - lse[..., None]).exp()
    surrogate = _weighted(probs, leaves[2]) - probs.sum(-1).T[..., None] * out.detach()
    return [each.to(q.dtype) for each in torch.autograd.grad(surrogate, leaves, dout.float())]


def _backward_2(dout, q, k, v, out, lse, dq, dk, dv, *rest, alibi_slopes, deterministic, **mask):
    *layout, _dropout_p, scale, causal = rest
    _backward_3(dout, q, k, v, out, lse, *layout[:2], None, None, *layout[2:], dq, dk, dv, scale, causal, **mask)


def _backward_3(*arguments, window_size_left, window_size_right, softcap):
    *tensors, cu_q, cu_k, _seqused_q, _seqused_k, max_q, max_k, dq, dk, dv, scale, causal = arguments
    grads = _gradients(*tensors, cu_q, cu_k, max_q, max_k, scale, causal, window_size_left, softcap)
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        target.copy_(grad)


def _backward_4(q, k, v, out, dout, lse, *, softmax_scale, causal, softcap, window_size_left, **others):
    layout = (others[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    return _gradients(dout, q, k, v, out, lse, *layout, softmax_scale, causal, window_size_left, softcap)
