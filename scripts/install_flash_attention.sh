#!/usr/bin/env bash
# Installs FlashAttention 4 beside the trainer. PYTHON names its interpreter (.venv's by default).
# It is pure Python, and compiles its kernels when they are first used. It trains on Hopper and Blackwell.
set -euo pipefail

# It has only pre-releases, whose interface changes. The CuTe DSL that vLLM and SGLang pin suits this one.
version=4.0.0b43
python=${PYTHON:-$(dirname "$0")/../.venv/bin/python}
cuda=$("$python" -c 'import torch; print((torch.version.cuda or "").split(".")[0])')
case $cuda in
  12) extra= ;;
  13) extra='[cu13]' ;;
  *)
    echo "FlashAttention 4 needs a build of torch for CUDA 12 or 13, and $python has none." >&2
    exit 2
    ;;
esac

"$python" -m pip install --no-cache-dir "flash-attn-4$extra==$version"
echo "Installed. \`verl-like doctor\` checks its kernels on this machine's GPU."
