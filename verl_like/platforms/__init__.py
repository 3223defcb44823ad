"""Everything that differs by device: the CPU, CUDA, ROCm and Ascend platforms, and their kernels.

A vendor's package adds a platform by an entry point; vendor.py lists what it may override.
"""

from functools import cache

from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError
from verl_like.platforms.accelerator import Accelerator
from verl_like.platforms.base import Build, Platform
from verl_like.platforms.cpu import CPU
from verl_like.platforms.cuda import CUDA, ROCm
from verl_like.platforms.npu import NPU
from verl_like.platforms.vendor import load_vendor_platform
from verl_like.plugins import find_vendor_platforms

__all__ = ["CPU", "Accelerator", "Build", "Platform", "get_platform"]

_BUILT_IN: dict[str, type[Platform]] = {"cuda": CUDA, "rocm": ROCm, "npu": NPU, "cpu": CPU}


@cache
def get_platform(name: str = AUTO) -> Platform:
    """Return this process's one instance of the named platform.

    `auto` is the first platform that has a device here. Vendors' platforms come first, since some pose as CUDA.
    """
    vendors = find_vendor_platforms()
    if name == AUTO:
        return next(platform for platform in map(get_platform, [*vendors, *_BUILT_IN]) if platform.device_count())
    if name in vendors:
        return load_vendor_platform(vendors[name])
    if name not in _BUILT_IN:
        raise ConfigError(f"trainer.device={name}: its package is not installed in every environment of the run.")
    return _BUILT_IN[name]()
