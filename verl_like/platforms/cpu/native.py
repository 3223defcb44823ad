"""Compiling a C++ file for this processor, once, and calling it with tensors."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FLAGS = ("-std=c++17", "-O2", "-march=native", "-fopenmp", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-w")


class Library:
    def __init__(self, dtype: torch.dtype, file: str = "kernels.cpp") -> None:
        source, flags = Path(__file__).with_name(file), [*_FLAGS, *["-DBF16"] * (dtype == torch.bfloat16)]
        texts = source.read_text(), source.with_name("vectors.h").read_text()
        recipe = hashlib.sha256(repr((texts, flags, _processor())).encode()).hexdigest()[:16]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verl-like")
        if not (library := cache / f"kernels-{recipe}.so").exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:  # Several workers may be at it.
                _compile(*flags, "-c", str(source), "-o", f"{scratch}/kernels.o")
                # With no OpenMP of its own it takes torch's, and so torch's threads.
                _compile("-shared", f"{scratch}/kernels.o", "-o", f"{scratch}/kernels.so")
                Path(scratch, "kernels.so").replace(library)
        self._library = ctypes.CDLL(str(library))

    def __call__(self, name: str, *arguments: Tensor | ctypes.Structure | int | float) -> Any:
        return getattr(self._library, name)(*map(_for_c, arguments))


def _for_c(value: Tensor | ctypes.Structure | int | float) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_long(value)


def _compile(*arguments: str) -> None:
    done = subprocess.run([os.environ.get("CXX") or "g++", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip() or "the compiler failed")


def _processor() -> str:
    """A home directory may be shared by machines that differ."""
    with suppress(OSError):
        if features := re.search(r"(?m)^(flags|Features).*", Path("/proc/cpuinfo").read_text()):
            return features[0]
    return f"{platform.node()} {platform.machine()}"
