"""Compiled decoder layers through the CUDA platform, on the device of simulated_device.py."""

import sys

import pytest
from torch._dynamo.variables.builder import VariableBuilder

from tests.support import compiling, parity
from tests.support.matrices import more
from verl_like.algorithms import ClippedPolicy
from verl_like.platforms.cuda import CUDA
from verl_like.training.fsdp import opaque_attention

pytestmark = pytest.mark.simulated


@pytest.fixture(scope="module")
def device():
    """Let Dynamo take the device's tensors for plain ones, and run our operators on them as on any device's."""
    device = sys.modules["tests.support.simulated_device"]
    VariableBuilder._type_dispatch()[device.DeviceTensor] = VariableBuilder.wrap_tensor
    device.DeviceTensor.__coerce_same_metadata_as_tangent__ = lambda tensor, *_: tensor
    for operator in (opaque_attention._attention, opaque_attention._attention_backward):
        operator.register_torch_dispatch(
            device.DeviceTensor, lambda _, __, ___, args, kwargs, run=operator._init_fn: run(*args, **kwargs)
        )
    return device


@pytest.mark.parametrize(
    ("backend", "recompute"), [("eager", False), more("aot_eager", False), more("aot_eager", True)]
)
def test_nothing_recompiles_or_waits_as_lengths_change(
    local_pool, platform, model_path, monkeypatch, tmp_path, device, caplog, backend, recompute
):
    monkeypatch.setattr(platform, "compiles_layers", CUDA.compiles_layers)
    monkeypatch.setattr(platform, "saturating_tokens", 1024)  # For a short probe.
    graphs, path = compiling.record_graphs(monkeypatch), model_path("qwen3")
    graphs.backend = backend
    compiled = parity.build(local_pool, path, dtype="bfloat16", recompute=recompute)
    eager = parity.build(local_pool, path, "eager", dtype="bfloat16", recompute=recompute, use_torch_compile=False)
    assert graphs.count_calls("attention") == [1, 1]  # With gradients and without, for both layers.

    def count(role, batch):
        with device.counting() as counts:
            role.log_probs(batch)
            role.update(batch, ClippedPolicy())
        return counts.syncs, [counts.launches[f"_flash_attention_{name}"] for name in ("forward", "backward")]

    batch = parity.ragged_batch(prompts=2)
    parity.assert_gradient(parity.hf_gradient(path, batch), compiled, batch, parity.grpo_loss(), tmp_path, 0.05)
    count(eager, batch)
    for batch in compiling.batches_of_many_shapes():
        assert count(compiled, batch) == count(eager, batch)
    assert len(graphs) == 2 and "without torch.compile" not in caplog.text
