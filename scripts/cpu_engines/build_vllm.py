"""Give the vLLM of this environment CPU kernels, compiled from its own source release. For tests only.

It needs g++ and an x86 processor with AVX2 or AVX-512. The library is cached, since it takes minutes to compile.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

SOURCE_SHA256 = {"0.35.0": "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"}
SITE = Path(sysconfig.get_path("purelib"))
# The slowest first. Quantization, Mamba, latent attention and speculation are left out.
UNITS = ["cpu_attn", "torch_bindings", "cpu_fused_moe", "activation", "layernorm", "pos_encoding", "sampling_kernels"]
UNITS += ["block_table", "input_batch", "cpu_isa", "utils"]
MACROS = ["NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_STANDALONE_CPU_MRV2", "VLLM_NUMA_DISABLED"]
MACROS += ["TORCH_EXTENSION_NAME=_C", "Py_LIMITED_API=3"]
AMX_DISPATCHERS = [
    "platforms/cpu.py",
    "model_executor/layers/utils.py",
    "model_executor/layers/fused_moe/experts/cpu_moe.py",
    "v1/attention/backends/cpu_attn.py",
]


def target() -> tuple[str, list[str], list[str]]:
    """The library that vLLM imports on this processor, its compiler flags, and its further units."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    if "avx512f" in features:
        name = "_C" if "avx512_bf16" in features else "_C_AVX512"
        return name, [f"-mavx512{part}" for part in ("f", "vl", "bw", "dq")], ["shm"]
    if "avx2" not in features:
        sys.exit("vLLM's CPU kernels need an x86 processor with AVX2 or AVX-512.")
    return "_C_AVX2", ["-mavx2"], []


def rewrite(path: Path, pattern: str, replacement: str) -> None:
    text, changes = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
    if not changes and replacement not in text:
        sys.exit(f"{path} has no {pattern!r}: this script fits vLLM {', '.join(SOURCE_SHA256)} only.")
    path.unlink()  # uv links a package's files from its cache, which must not change.
    path.write_text(text)


def fetch_source(work: Path) -> Path:
    release = version("vllm")
    download = [sys.executable, "-m", "unearth", "--no-binary", f"vllm=={release}", "--download", work]
    subprocess.run(download, check=True, stdout=subprocess.DEVNULL)
    archive = work / f"vllm-{release}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256[release]:
        sys.exit(f"{archive.name} does not have the expected checksum.")
    with tarfile.open(archive) as source:
        source.extractall(work, [member for member in source if member.name.startswith(f"vllm-{release}/csrc/")])
    root = work / f"vllm-{release}"
    # No oneDNN, which the stock build would download, and only the common sizes of attention head.
    rewrite(
        root / "csrc/cpu/torch_bindings.cpp", r"^#if defined\(__AVX512F__\) \|\| defined\(__AVX2__\) \|\|  ", "#if "
    )
    generator = root / "csrc/cpu/generate_cpu_attn_dispatch.py"
    rewrite(generator, r"^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [32, 64, 128]")
    rewrite(generator, r"^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []")
    rewrite(generator, r"fp8=True", "fp8=False")
    subprocess.run([sys.executable, generator], cwd=generator.parent, check=True, stdout=subprocess.DEVNULL)
    return root


def compile_library(root: Path, instructions: list[str], units: list[str]) -> Path:
    def gcc(*arguments: str) -> None:
        subprocess.run(["g++", *arguments], cwd=root, check=True)

    torch = SITE / "torch"
    headers = [".", "csrc", torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    flags = ["-std=gnu++20", "-O2", "-fPIC", "-fopenmp", "-w", "-mf16c", *instructions]
    flags += [f"-D{macro}" for macro in MACROS] + [f"-I{directory}" for directory in headers]
    (root / "common.h").write_text("#include <torch/all.h>\n")
    gcc(*flags, "-x", "c++-header", "common.h")
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 6)) as compilers:
        list(compilers.map(lambda unit: gcc(*flags, "-include", "common.h", "-c", f"csrc/cpu/{unit}.cpp"), units))

    link = ["-shared", "-fPIC", "-o", "kernels.so", *(f"{unit}.o" for unit in units)]
    libraries = [f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10", "-l:libgomp.so.1"]
    libraries.append("-Wl,-rpath,$ORIGIN/../torch/lib")
    gcc(*link, *libraries)
    # The bindings name every operator. Those that were left out get a body that raises, or the import would fail.
    loader = {**os.environ, "LD_LIBRARY_PATH": str(torch / "lib")}
    report = subprocess.run(["ldd", "-r", root / "kernels.so"], env=loader, capture_output=True, text=True)
    missing = sorted(set(re.findall(r"undefined symbol: (_Z\w+)", report.stdout + report.stderr)))
    bodies = [f'extern "C" void {name}() {{ throw std::runtime_error("{name} was not built"); }}' for name in missing]
    (root / "left_out.cpp").write_text("\n".join(["#include <stdexcept>", *bodies, ""]))
    gcc(*link, "left_out.cpp", *libraries)
    return root / "kernels.so"


def main() -> None:
    name, instructions, more_units = target()
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verl-like")
    library = cache / f"vllm-{version('vllm')}-torch-{version('torch')}-{recipe}" / f"{name}.abi3.so"
    if not library.exists():
        if not shutil.which("g++"):
            sys.exit("vLLM's CPU kernels need g++. Install it, and run this again.")
        print("Compiling vLLM's CPU kernels, which takes a few minutes.", flush=True)
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as work:
            compile_library(fetch_source(Path(work)), instructions, UNITS + more_units).rename(library)
    shutil.copy(library, SITE / "vllm")
    # vLLM keeps its runner for CPUs with no Triton from x86, though it runs there.
    platform = SITE / "vllm/platforms/cpu.py"
    rewrite(platform, r"if cls.get_cpu_architecture\(\) == CpuArchEnum.X86 and not HAS_TRITON:", "if False:")
    rewrite(platform, r"return not HAS_TRITON and cls.get_cpu_architecture\(\) != \S+", "return not HAS_TRITON")
    # On a processor with AMX, vLLM would choose kernels for bfloat16 that this library leaves out. The replacement
    # is false, and unlike `False` it is in no file beforehand, so `rewrite` notices if the call has moved.
    for module in AMX_DISPATCHERS:
        rewrite(SITE / "vllm" / module, r"torch\.cpu\._is_amx_tile_supported\(\)", '(not "built without AMX")')


if __name__ == "__main__":
    main()
