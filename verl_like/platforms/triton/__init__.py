"""The Triton kernels for CUDA and ROCm. Triton itself is imported when the first of them is called."""

from verl_like.platforms.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
