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


def call_every_kernel(length=5):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    heads = empty(1, length, 16, 128).requires_grad_()
    rotated = layers.apply_rope(layers.rms_norm(heads, empty(128), 1e-6)[0], empty(length, 128), empty(length, 128))
    layers.swiglu(rotated, rotated).sum().backward()
    head.logsumexp_stats(empty(length, 4096), empty(length, 1))
    head.logit_gradient(empty(length, 4096), empty(length, 5), empty(length, dtype=torch.long))
    # Qwen3's heads, whole and split, then Gemma 2's in float32, which take the most shared memory.
    for num_tokens, head_dim, dtype, softcap in (
        (256, 128, torch.bfloat16, None),
        (8, 128, torch.bfloat16, None),
        (8, 256, torch.float, 50.0),
    ):
        cached, rows = empty(8, 32, head_dim, dtype=dtype), empty(num_tokens, dtype=torch.long)
        cache = PagedKVCache(cached, cached, empty(length, length, dtype=torch.int32), rows, rows)
        attention.paged_attention(
            empty(num_tokens, 16, head_dim, dtype=dtype), cache, AttentionOptions(1.0, None, softcap)
        )
    # Sinks in chunks, and then a selection of keys.
    cached, query = empty(8, 32, 64), empty(num_tokens, 64, 64)
    cache = cache._replace(keys=cached, values=cached)
    attention.paged_attention(query, cache, AttentionOptions(1.0, chunk_size=length, sinks=empty(64)))
    selected = empty(num_tokens, length, dtype=torch.int32)
    attention.paged_attention(query, cache, AttentionOptions(1.0, selected_keys=selected))


def compile_kernels(target, lengths):
    """Compile every kernel for a target, as it is called with each of `lengths`. Return the distinct binaries."""
    found = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            found[compiled.hash] = compiled

        return launch

    triton.JITFunction.__getitem__ = compile_only
    driver = {"get_current_target": target, "get_current_device": target.arch, "get_current_stream": 0}
    triton.runtime.driver.set_active(SimpleNamespace(**{name: lambda *_, it=it: it for name, it in driver.items()}))
    for length in lengths:
        call_every_kernel(length)
    return list(found.values())


def describe(target):
    """Return the most shared memory that each kernel takes, and the kernels that other lengths compile again."""
    shared_memory, first = {}, compile_kernels(target, [5])
    for kernel in first:
        shared_memory[kernel.name] = max(shared_memory.get(kernel.name, 0), kernel.metadata.shared)
    # Triton specializes an integer that is 1, or a multiple of 16.
    again = [kernel.name for kernel in compile_kernels(target, [1, 16, 33]) if kernel not in first]
    return {"shared_memory": shared_memory, "recompiled": again}


if __name__ == "__main__":
    print(json.dumps({target.arch: describe(target) for target in TARGETS}))
