#!/usr/bin/env bash
# Installs a generation engine in an environment of its own, which rollout.python then names.
set -euo pipefail

usage() {
  echo "usage: $0 vllm|sglang [--cpu] [DIRECTORY]" >&2
  echo "DIRECTORY is .venv-ENGINE by default. --cpu makes a slow build for tests, with no need of a GPU." >&2
  exit 2
}

engine=${1:-}
case $engine in
  vllm) version=0.35.0 ;;
  sglang) version=1.0.1 ;;
  *) usage ;;
esac
shift
cpu=
if [ "${1:-}" = --cpu ]; then
  cpu=yes
  shift
fi
if [ $# -gt 1 ] || [[ ${1:-} == -* ]]; then usage; fi
directory=$(realpath -m "${1:-.venv-$engine}")
scripts=$(dirname "$(realpath "$0")")
python=$directory/bin/python

[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$directory"
install() { "$python" -m uv pip install --quiet --compile-bytecode "$@"; }

if [ -z "$cpu" ]; then
  "$python" -m pip install --quiet uv
  install "$engine==$version" psutil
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
