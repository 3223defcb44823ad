"""The CPU platform, and its kernels, which are compiled from C++ at run time."""

from verl_like.platforms.cpu.platform import CPU

__all__ = ["CPU"]
