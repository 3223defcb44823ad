"""The private parts of DTensor, FSDP2 and DCP that the training backends use, on the installed torch."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from verl_like.compat import torch_training as compat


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
