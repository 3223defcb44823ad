"""Our Triton kernels with no GPU: `make test-triton`. It also runs the kernels' own tests in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch

from verl_like.platforms.kernels import Kernels
from verl_like.platforms.triton import TritonKernels, kernels

SMALLEST_SHARED_MEMORY = 64 * 2**10  # Of a block, among the targets.


@pytest.mark.triton
def test_every_kernel_compiles_once_for_ampere_hopper_blackwell_and_mi300():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    found = json.loads(subprocess.check_output([sys.executable, "-m", "tests.support.triton_targets"], env=variables))
    assert list(found) == ["80", "90", "100", "gfx942"]
    for target in found.values():
        assert len(target["shared_memory"]) == 9 and max(target["shared_memory"].values()) <= SMALLEST_SHARED_MEMORY
        assert not target["recompiled"]


@pytest.mark.triton
def test_every_kernel_passes_its_check(platform):
    assert dict(platform.kernels.check(platform.device, torch.float32)) == dict.fromkeys(
        f"Triton's {name}" for name in kernels._MODULES
    )


@pytest.mark.parametrize(("kernel", "error"), [(lambda gate, up: gate * up, "off by"), (None, "TypeError")])
def test_a_kernel_that_is_wrong_or_raises_falls_back_to_torch(monkeypatch, caplog, kernel, error):
    monkeypatch.setattr(kernels, "_import_kernel", lambda _: kernel)
    ours, (gate, up) = TritonKernels("cpu"), torch.randn(2, 3, 8)
    assert all(torch.equal(ours.swiglu(gate, up), Kernels().swiglu(gate, up)) for _ in range(2))
    assert caplog.text.count("swiglu failed its check") == 1 and error in caplog.text
