#!/usr/bin/env bash
# Packs the dependencies that an image with torch and Transformers lacks, for scripts/check_gpu.py on a host with no
# network: bundle_dependencies.sh [FILE] [PYTHON_VERSION]. The file is about 40 MiB.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
bundle=$(realpath -m "${1:-$root/dist/dependencies.tar.xz}")
packages=(
  hydra-core omegaconf antlr4-python3-runtime
  pydantic pydantic-core annotated-types typing-inspection
  httpx2 httpcore2 truststore
  math-verify latex2sympy2-extended plotly megatron-core
  ray jsonschema jsonschema-specifications referencing rpds-py
)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/uv"
"$scratch/uv/bin/python" -m pip install --quiet uv
"$scratch/uv/bin/python" -m uv pip install --quiet --no-deps --constraint "$root/constraints.txt" \
  --python-version "${2:-3.12}" --python-platform x86_64-manylinux_2_28 --target "$scratch/site" "${packages[@]}"

# Ray's Java, C++ and machine-learning libraries are most of its size, and none is used.
unused=(ray/jars ray/cpp ray/data ray/llm ray/rllib ray/serve ray/train ray/tune ray/dashboard/client)
unused+=(plotly/labextension share bin)
mkdir -p "$(dirname "$bundle")"
XZ_OPT='-3 -T0' tar --create --xz --file "$bundle" --directory "$scratch" "${unused[@]/#/--exclude=site/}" site
echo "Wrote $bundle"
