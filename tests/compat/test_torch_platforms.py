"""Torch's private API that the platforms use. What needs a GPU is checked on the meta device, or by its presence."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from verl_like.compat import torch_platforms as compat


def test_the_allocators_settings_can_be_set_and_read_back():
    before = compat.get_allocator_settings()
    try:
        compat.set_allocator_settings("max_split_size_mb:128")
        assert compat.get_allocator_settings() == "max_split_size_mb:128"
    finally:
        compat.set_allocator_settings(before)


def test_cuda_ipc_reaches_torchs_own_functions():
    """They refuse host memory and a made-up handle. A name that has moved would be an IncompatibleLibrary."""
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        compat.export_cuda_ipc_handle(torch.UntypedStorage(8))
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|tuple of 8"):
        compat.open_cuda_ipc_handle((), 0)


def test_a_backends_options_take_a_timeout():
    """NCCL's options inherit it from the same class as gloo's, which a CPU build also has."""
    options = dist.ProcessGroupGloo._Options()
    compat.set_collective_timeout(options, timedelta(seconds=7))
    assert torch._C._distributed_c10d.Backend.Options._timeout.fget(options) == timedelta(seconds=7)


def test_the_flash_attention_ops_take_our_arguments():
    query, key = (torch.empty(n, heads, 8, dtype=torch.bfloat16, device="meta") for n, heads in ((3, 4), (5, 2)))
    cu_seqlens = torch.empty(3, dtype=torch.int32, device="meta")
    kwargs = {"cu_seqlens": (cu_seqlens, cu_seqlens), "max_seqlens": (2, 3), "scale": 0.5, "window_size_left": 3}
    output, lse = compat.flash_attention_forward(query, key, key, **kwargs)
    assert (output.shape, lse.shape) == ((3, 4, 8), (4, 3))
    grads = compat.flash_attention_backward(query, key, key, output=output, lse=lse, grad_output=output, **kwargs)
    assert [grad.shape for grad in grads] == [query.shape, key.shape, key.shape]


def test_softmax_backward_is_autograds():
    scores, grad = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    probs = scores.softmax(-1)
    assert torch.equal(compat.softmax_backward(grad, probs.detach()), torch.autograd.grad(probs, scores, grad)[0])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednns_packed_linear_is_torchs_linear():
    inputs, weight, bias = torch.randn(3, 16), torch.randn(5, 16), torch.randn(5)
    torch.testing.assert_close(compat.prepack_onednn_linear(weight, bias)(inputs), F.linear(inputs, weight, bias))


def test_the_cpus_features_can_be_read():
    assert isinstance(compat.cpu_has_avx512_bf16(), bool) and isinstance(compat.cpu_has_amx(), bool)


def test_the_threads_can_be_set_when_the_public_function_is_disabled(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    try:
        compat.force_num_threads(before + 1)
        assert torch.get_num_threads() == before + 1
    finally:
        compat.force_num_threads(before)
