"""The patches under which Megatron-Core runs on a CPU."""

import pytest
import torch

from verl_like.compat.megatron import redirect_cuda_to_cpu


def test_megatrons_cuda_calls_run_on_the_cpu_and_the_patches_are_undone():
    random = pytest.importorskip("megatron.core.tensor_parallel.random")
    originals = torch.zeros, torch.Tensor.cuda, torch.cuda.current_device, random._get_cuda_rng_state
    with redirect_cuda_to_cpu():
        with redirect_cuda_to_cpu():
            pass
        tracker = random.CudaRNGStatesTracker()
        tracker.add("test", 0)
        with tracker.fork("test"):
            tensor = torch.zeros(2, device="cuda").cuda()
        assert tensor.is_cpu and tensor.type() == "torch.cuda.FloatTensor"
    assert (torch.zeros, torch.Tensor.cuda, torch.cuda.current_device, random._get_cuda_rng_state) == originals
