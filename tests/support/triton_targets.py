"""Compiles our Triton kernels for GPUs that are not here, with the arguments that the product gives them."""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.kernels import PagedKVCache
from verl_like.platforms.triton import attention, head, layers

TARGETS = [*(GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)), GPUTarget("hip", "gfx942", 64)]


def call_every_kernel():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    heads = empty(1, 5, 16, 128).requires_grad_()
    rotated = layers.apply_rope(layers.rms_norm(heads, empty(128), 1e-6)[0], empty(5, 128), empty(5, 128))
    layers.swiglu(rotated, rotated).sum().backward()
    head.logsumexp_stats(empty(5, 4096), empty(5, 1))
    head.logit_gradient(empty(5, 4096), empty(5, 5), empty(5, dtype=torch.long))
    # Qwen3's heads, whole and split, then Gemma 2's in float32, which take the most shared memory.
    for num_tokens, head_dim, dtype, softcap in (
        (256, 128, torch.bfloat16, None),
        (8, 128, torch.bfloat16, None),
        (8, 256, torch.float, 50.0),
    ):
        cached, rows = empty(8, 32, head_dim, dtype=dtype), empty(num_tokens, dtype=torch.long)
        cache = PagedKVCache(cached, cached, empty(1, 2, dtype=torch.int32), rows, rows)
        attention.paged_attention(
            empty(num_tokens, 16, head_dim, dtype=dtype), cache, AttentionOptions(1.0, None, softcap)
        )


def measure_shared_memory(target):
    """Compile every kernel for a target, and return the most shared memory that each takes, by its name."""
    found = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            found[compiled.name] = max(found.get(compiled.name, 0), compiled.metadata.shared)

        return launch

    triton.JITFunction.__getitem__ = compile_only
    driver = {"get_current_target": target, "get_current_device": target.arch, "get_current_stream": 0}
    triton.runtime.driver.set_active(SimpleNamespace(**{name: lambda *_, it=it: it for name, it in driver.items()}))
    call_every_kernel()
    return found


if __name__ == "__main__":
    print(json.dumps({target.arch: measure_shared_memory(target) for target in TARGETS}))
