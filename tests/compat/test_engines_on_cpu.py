"""The internals of SGLang and vLLM that their CPU builds need, each checked in the engine's own environment."""

import subprocess

import pytest

from tests.support import engines
from tests.support.runs import ROOT

pytestmark = pytest.mark.engines

SGLANG = """
import os
os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
os.environ["TORCHDYNAMO_DISABLE"] = "1"
import torch
from verl_like.compat import sglang as compat

compat.install_sgl_kernel_stub()
compat.disable_pinned_memory()
import sglang.srt.models.qwen3_5
from sglang.srt.layers.sampler import multinomial_with_seed

log_probs, seeds, positions = torch.zeros(2, 1000), torch.tensor([5, 5]), torch.tensor([3, 3])
first, second = multinomial_with_seed(log_probs, seeds, positions).flatten().tolist()
assert first == second and compat.has_sgl_kernel()
assert torch.zeros(2, pin_memory=True).pin_memory().is_cpu
"""
VLLM = """
from types import SimpleNamespace
import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel
from verl_like.compat.vllm import repack_cpu_experts

FusedMoEMethodBase.__abstractmethods__ = frozenset()
layer, repacked = torch.nn.Module(), []
layer.quant_method = FusedMoEMethodBase(None)
assert layer.quant_method.moe_kernel is None and callable(FusedMoEExperts.process_weights_after_loading)
layer.quant_method.moe_kernel = kernel = object.__new__(FusedMoEKernel)
kernel.impl = SimpleNamespace(fused_experts=SimpleNamespace(process_weights_after_loading=repacked.append))
repack_cpu_experts(torch.nn.Sequential(layer))
assert repacked == [layer]
"""


@pytest.mark.parametrize(("engine", "script"), [("sglang", SGLANG), ("vllm", VLLM)], ids=["sglang", "vllm"])
def test_the_engine_still_has_what_its_cpu_patches_rely_on(engine, script):
    result = subprocess.run([engines.python(engine), "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
