"""Torch's private API is where, and what, verl_like.compat.torch takes it to be."""

import os
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from verl_like.compat import torch as compat
from verl_like.compat.torch import count_storage_references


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
    kwargs["causal"] = True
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


def test_each_live_view_is_one_reference_to_the_storage():
    buffer = torch.zeros(8)
    alone = count_storage_references(buffer)
    view = buffer[2:]
    assert count_storage_references(buffer) == alone + 1
    del view
    assert count_storage_references(buffer) == alone


@pytest.fixture
def mesh(local_pool):
    if local_pool.platform.device.type != "cpu":
        pytest.skip("the tensors below are on the CPU")
    return init_device_mesh("cpu", (1,))


@pytest.fixture
def model(mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def compute_gradients(model):
    model.zero_grad()
    model(torch.ones(2, 4)).sum().backward()
    return {parameter: parameter.grad for parameter in model.parameters()}


def test_a_local_shard_is_unwrapped_and_wrapped_without_a_copy(mesh):
    shard, other = torch.ones(3, 2), torch.zeros(3, 2)
    tensor = DTensor.from_local(shard, mesh, [Shard(0)])
    assert compat.local_shard(tensor).data_ptr() == shard.data_ptr()
    assert compat.local_shard_offset(tensor) == (0, 0)
    wrapped = compat.with_local_shard(tensor, other)
    assert wrapped.placements == tensor.placements and wrapped.to_local().data_ptr() == other.data_ptr()


def test_fsdp_computes_with_converted_tensors(model):
    compat.convert_module_tensors(model, torch.ones_like)
    assert model(torch.ones(1, 4)).item() == 4 * 5 + 1


def test_foreach_mul_scales_in_place():
    tensors = [torch.ones(2), torch.ones(1)]
    compat.foreach_mul_(tensors, 0.5)
    assert torch.cat(tensors).tolist() == [0.5] * 3


@pytest.mark.parametrize("reset", [compat.reset_fsdp_iteration, compat._reset_fsdp_iteration_by_hand])
def test_fsdp_is_reset_after_a_pass_that_raised(model, reset):
    expected = list(compute_gradients(model).values())
    hook = model[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(2, 4))
    hook.remove()
    reset(model)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    torch.testing.assert_close(list(compute_gradients(model).values()), expected)


def test_intercepted_gradients_never_reach_fsdp(model):
    expected, received = compute_gradients(model), {}
    for module in (model[0], model):
        compat.intercept_fsdp_gradients(module, received.__setitem__)
    for _ in range(2):  # The hooks are registered at the first pass only.
        received.clear()
        assert set(compute_gradients(model).values()) == {None}
        for parameter, grad in expected.items():
            assert torch.equal(received[parameter].float(), grad.to_local())


def test_a_plans_prefix_names_its_file_and_the_metadata_is_read_back(mesh, tmp_path):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            return super().write_data(compat.extend_dcp_file_prefix(plan, "7_"), planner)

    dcp.save({"weight": torch.ones(3, 2)}, storage_writer=Writer(tmp_path))
    assert [path.name for path in tmp_path.glob("*.distcp")] == ["__0_7_0.distcp"]
    assert compat.read_dcp_metadata(tmp_path).state_dict_metadata["weight"].size == (3, 2)


def test_metadata_that_names_a_function_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(pickle.UnpicklingError, match="getcwd"):
        compat.read_dcp_metadata(tmp_path)
