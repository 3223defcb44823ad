"""Compiling a C++ file for this CPU at run time, caching the result, and calling it with tensors."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verl_like.platforms.precision import ieee_float32

logger = logging.getLogger(__name__)

_FLAGS = ("-std=c++17", "-O2", "-march=native", "-fopenmp", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-w")
_warn_once = cache(logger.warning)

_Argument = Tensor | ctypes.Structure | int | float | None
_Recorder = Callable[[Callable[[], object], tuple[_Argument, ...]], None]
_recorder = ContextVar[_Recorder | None]("recorder", default=None)


class NativeLibrary:
    """A C++ file of this directory, compiled for one dtype and loaded with ctypes."""

    def __init__(self, file: str, dtype: torch.dtype) -> None:
        self._cdll = ctypes.CDLL(str(_build(Path(__file__).with_name(file), dtype)))

    def call(self, name: str, *args: _Argument) -> Any:
        """Call a C function. A tensor or structure is passed as a pointer, an int as a long, and None as null."""
        call = partial(getattr(self._cdll, name), *map(_to_ctypes, args))
        if recorder := _recorder.get():
            recorder(call, args)
        return call()


@contextmanager
def record_calls(recorder: _Recorder) -> Iterator[None]:
    """Tell `recorder` of each C call that this thread makes: a function that makes it again, and its arguments."""
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


class LoadResult(NamedTuple):
    """A library that has passed its check, or the reason why not. Both are None if it does not apply to this CPU."""

    library: NativeLibrary | None = None
    error: str | None = None


def compile_and_check(file: str, dtype: torch.dtype, check: Callable[[NativeLibrary], None]) -> LoadResult:
    """Compile a file and run `check`, which asserts that it matches torch. A failure is a warning, not an error."""
    try:
        library = NativeLibrary(file, dtype)
        with torch.no_grad(), ieee_float32():
            check(library)
    except OSError as error:
        cause = str(error).splitlines()[0]
        _warn_once(f"Running without fused kernels, which need g++, and so slower: {cause}")
        return LoadResult(error=f"it does not compile: {cause}")
    except AssertionError as error:
        reason = f"it differs from torch: {str(error).splitlines()[0]}"
        logger.warning("%s is not used, since %s", file, reason)
        return LoadResult(error=reason)
    return LoadResult(library)


def _build(source: Path, dtype: torch.dtype) -> Path:
    """Return the path of the shared object, which is compiled unless the cache has it."""
    flags = list(_FLAGS)
    if dtype != torch.float32:
        flags.append("-DBF16" if dtype == torch.bfloat16 else "-DF16")
    texts = [file.read_text() for file in (source, *sorted(source.parent.glob("*.h")))]
    cache_key = hashlib.sha256(repr((texts, flags, _identify_cpu())).encode()).hexdigest()[:16]
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verl-like")
    if not (path := directory / f"kernels-{cache_key}.so").exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:  # Several workers may be compiling at once.
            _run_compiler(*flags, "-c", str(source), "-o", f"{scratch}/kernels.o")
            # Linked without an OpenMP runtime, the library uses torch's, and so torch's threads.
            _run_compiler("-shared", f"{scratch}/kernels.o", "-o", f"{scratch}/kernels.so")
            Path(scratch, "kernels.so").replace(path)
    return path


def _to_ctypes(value: _Argument) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if value is None:
        return None
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_long(value)


def _run_compiler(*args: str) -> None:
    result = subprocess.run([os.environ.get("CXX") or "g++", *args], capture_output=True, text=True)
    if result.returncode:
        raise OSError(result.stderr.strip() or "the compiler failed")


def _identify_cpu() -> str:
    """Return the CPU's feature flags, for the cache key: machines that differ may share a home directory."""
    with suppress(OSError):
        if features := re.search(r"(?m)^(flags|Features).*", Path("/proc/cpuinfo").read_text()):
            return features[0]
    return f"{platform.node()} {platform.machine()}"
