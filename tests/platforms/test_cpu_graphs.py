"""The CPU's graphs: a replay gives the eager pass's bits, or there is no replay."""

import ctypes
import gc
import weakref

import pytest
import torch

from verl_like.platforms import CPU
from verl_like.platforms.cpu.graphs import CPUGraphPool
from verl_like.platforms.graphs import GraphCaptureError


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def run_passes(function, pool=None, rows=3, count=10):
    """Check each pass against `function` on new inputs, and return how often the graph ran its Python."""
    inputs, calls = torch.empty(rows, 16), []
    replay = (pool or CPUGraphPool()).capture(lambda: calls.append(1) or function(inputs))
    for _ in range(count):
        inputs.normal_()
        assert torch.equal(replay(), function(inputs))
    return len(calls)


def deep_pass(hidden, weight=torch.linspace(-1, 1, 512).view(32, 16)):  # noqa: B008
    for _ in range(20):
        gate, up = CPU.kernels.linear(CPU.kernels.rms_norm(hidden, weight[3], 1e-6), weight).chunk(2, -1)
        values, order = CPU.kernels.swiglu(gate, up).sort()
        hidden = (hidden + values.gather(1, order) * torch.tensor(0.5)).tanh_()[:, order[0]]
    return hidden


def test_a_replay_runs_no_python_and_graphs_share_a_few_buffers():
    pool = CPUGraphPool()
    assert [run_passes(deep_pass, pool, rows) for rows in (3, 4)] == [5, 4]  # The first graph is checked once.
    assert len(pool._buffers._by_address) < 15


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0, 0].item(),
        lambda x: x * x[0].tolist()[0],
        lambda x: x * float(x.numpy()[0, 0]),
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x[x > 0],
        lambda x: (x > 0).nonzero(),
        lambda x: (x + 1).unsqueeze_(0),
    ],
)
def test_a_pass_that_depends_on_its_values_stays_eager(function):
    assert run_passes(function) == 10


def test_a_write_that_the_graph_cannot_see_fails_its_check():
    def by_address(inputs):
        output = torch.zeros_like(inputs)
        ctypes.memmove(output.data_ptr(), inputs.data_ptr(), inputs.nbytes)
        return output

    with pytest.raises(GraphCaptureError, match="differed"):
        run_passes(by_address)


def test_a_dropped_graph_frees_the_weights_at_once():
    weight, inputs = torch.randn(32, 16), torch.randn(3, 16)
    alive = weakref.ref(weight)
    replay = CPUGraphPool().capture(lambda weight=weight: deep_pass(inputs, weight))
    gc.disable()
    try:
        for _ in range(6):
            replay()
        del replay, weight
        assert alive() is None
    finally:
        gc.enable()
