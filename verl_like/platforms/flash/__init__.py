"""`Platform.dense_attention` by FlashAttention 4, 3 or 2, or by torch's own flash kernel."""

from collections.abc import Iterator

from verl_like.compat.flash_attn import TorchFlash, find_libraries
from verl_like.platforms.flash.kernel import FlashKernel

__all__ = ["FlashKernel", "find_kernels"]


def find_kernels() -> Iterator[tuple[str, FlashKernel]]:
    """Yield the installed flash kernels with their names, the newest library first and torch's own last."""
    for name, library in find_libraries():
        yield name, FlashKernel(library)
    yield "torch's flash attention", FlashKernel(TorchFlash())
    yield "torch's flash attention on copies of shared keys", FlashKernel(TorchFlash(), uses_cascade=False)
