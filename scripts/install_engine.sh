#!/usr/bin/env bash
# Installs a generation engine in an environment of its own, which rollout.python then names.
set -euo pipefail

usage() {
  echo "usage: $0 vllm|sglang [--cpu|--dry-run] [DIRECTORY]" >&2
  echo "DIRECTORY is .venv-ENGINE by default. --cpu makes a slow build for tests, with no need of a GPU." >&2
  echo "--dry-run only checks that the GPU build's requirements can be met." >&2
  exit 2
}

engine=${1:-}
case $engine in
  vllm) version=0.35.0 ;;
  sglang) version=1.0.1 ;;
  *) usage ;;
esac
shift
mode=gpu
case ${1:-} in
  --cpu | --dry-run)
    mode=${1#--}
    shift
    ;;
esac
if [ $# -gt 1 ] || [[ ${1:-} == -* ]]; then usage; fi
directory=$(realpath -m "${1:-.venv-$engine}")
if [ "$mode" = dry-run ]; then
  directory=$(mktemp -d)
  trap 'rm -rf "$directory"' EXIT
fi
scripts=$(dirname "$(realpath "$0")")
python=$directory/bin/python

[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$directory"
install() { UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1} "$python" -m uv pip install --quiet "$@"; }

if [ "$mode" != cpu ]; then
  "$python" -m pip install --quiet uv
  requirements=("$engine==$version" psutil)
  # Some of SGLang's kernels have only pre-releases.
  if [ "$engine" = sglang ]; then requirements+=(--prerelease=allow); fi
  if ! install --dry-run "${requirements[@]}"; then
    echo "Your package index lacks something that $engine $version needs; a mirror may lag." >&2
    echo "Use another index (UV_DEFAULT_INDEX), or docker/cuda-$engine.Dockerfile, which starts from the engine's image." >&2
    exit 1
  fi
  if [ "$mode" = dry-run ]; then
    echo "$engine $version resolves."
    exit
  fi
  install "${requirements[@]}"
  if [ "$engine" = vllm ] && ! PATH=$directory/bin:$PATH vllm download-kernels; then
    echo "FlashInfer's kernels were not downloaded. vLLM will compile them at its start, or without nvcc be slower." >&2
  fi
else
  # pip, which can be pointed at a CPU wheel of torch, goes first. The engine's own pin is for CUDA, so it comes alone.
  pins=$scripts/cpu_engines/$engine-constraints.txt
  "$python" -m pip install --quiet --constraint "$pins" torch uv
  install --constraint "$pins" --requirement "$scripts/cpu_engines/$engine.txt" --editable "$scripts/.."
  install --no-deps "$engine==$version" torchvision==0.28.0
  # torchvision's compiled operators do not load beside a CPU torch. The engines need its Python alone.
  registrations=$("$python" -c 'import site; print(site.getsitepackages()[0])')/torchvision/_meta_registrations.py
  rm "$registrations" && touch "$registrations" # Not in place: it may be a link into uv's cache.
  if [ "$engine" = vllm ]; then
    "$python" -m uv pip uninstall --quiet triton # Its build is for CUDA, and vLLM would try to use it.
    "$python" "$scripts/cpu_engines/build_vllm.py"
  fi
fi
echo "Installed. Train with: rollout.name=$engine rollout.python=$python"
