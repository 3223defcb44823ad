"""Compiling a C++ file for this processor, once, and calling it with tensors."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.platforms.precision import ieee_float32

logger = logging.getLogger(__name__)

_FLAGS = ("-std=c++17", "-O2", "-march=native", "-fopenmp", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-w")


class Library:
    def __init__(self, dtype: torch.dtype, file: str) -> None:
        source, flags = Path(__file__).with_name(file), [*_FLAGS, *["-DBF16"] * (dtype == torch.bfloat16)]
        texts = source.read_text(), source.with_name("vectors.h").read_text()
        recipe = hashlib.sha256(repr((texts, flags, _processor())).encode()).hexdigest()[:16]
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verl-like")
        if not (library := directory / f"kernels-{recipe}.so").exists():
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory) as scratch:  # Several workers may be at it.
                _compile(*flags, "-c", str(source), "-o", f"{scratch}/kernels.o")
                # With no OpenMP of its own it takes torch's, and so torch's threads.
                _compile("-shared", f"{scratch}/kernels.o", "-o", f"{scratch}/kernels.so")
                Path(scratch, "kernels.so").replace(library)
        self._library = ctypes.CDLL(str(library))

    def __call__(self, name: str, *arguments: Tensor | ctypes.Structure | int | float) -> Any:
        return getattr(self._library, name)(*map(_for_c, arguments))


Checked = tuple[Library | None, str | None]
"""A library that has passed its trial, or else why there is none."""


def load_checked(dtype: torch.dtype, file: str, trial: Callable[[Library], None]) -> Checked:
    """Compile a file, and try it. `trial` asserts that it gives torch's results."""
    try:
        library = Library(dtype, file)
        with torch.no_grad(), ieee_float32():
            trial(library)
    except OSError as error:
        fault = f"it does not compile: {str(error).splitlines()[0]}"
        _warn_once(f"Running without fused kernels, which need g++, and so slower: {str(error).splitlines()[0]}")
    except AssertionError as error:
        fault = f"it differs from torch: {str(error).splitlines()[0]}"
        logger.warning("%s is not used, since %s", file, fault)
    else:
        return library, None
    return None, fault


_warn_once = cache(logger.warning)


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
