#!/usr/bin/env bash
# Installs Megatron-Core and Transformer Engine beside the trainer. PYTHON names its interpreter (.venv's by default).
# Transformer Engine compiles against the installed torch, which takes nvcc, the cuDNN headers and some minutes.
set -euo pipefail

python=${PYTHON:-$(dirname "$0")/../.venv/bin/python}
cuda=$("$python" -c 'import torch; print((torch.version.cuda or "").split(".")[0])')
if [ -z "$cuda" ]; then
  echo "$python has no CUDA build of torch. Without Transformer Engine, the megatron extra is all that is needed." >&2
  exit 2
fi
if ! command -v nvcc >/dev/null; then
  echo "Transformer Engine needs nvcc of CUDA $cuda on the PATH." >&2
  exit 2
fi

# Its build does not look in the cuDNN and NCCL that pip has installed beside torch.
libraries=$("$python" -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null || true)
while read -r root; do
  for library in "$root/cudnn" "$root/nccl"; do
    if [ -d "$library/include" ]; then
      export CPATH=$library/include${CPATH:+:$CPATH} LIBRARY_PATH=$library/lib${LIBRARY_PATH:+:$LIBRARY_PATH}
    fi
  done
done <<<"$libraries"
if ! nvcc -E -x cu - <<<'#include <cudnn.h>' >/dev/null 2>&1; then
  echo "Transformer Engine needs cudnn.h. Install nvidia-cudnn-cu$cuda with pip, or add its folder to CPATH." >&2
  exit 2
fi

"$python" -m pip install --no-cache-dir 'megatron-core>=0.16.1,<0.22' ninja pybind11 setuptools wheel
# The versions that this Megatron-Core asks for. Python 3.11 gets 0.16, and 0.21 names no limit.
versions='>=2.9'
if "$python" -m pip show megatron-core | grep '^Version: 0\.16\.' >/dev/null; then versions+=',<2.12'; fi
"$python" -m pip install --no-cache-dir --no-build-isolation "transformer-engine[core_cu$cuda,pytorch]$versions"
echo "Installed. Train with: actor.strategy=megatron"
