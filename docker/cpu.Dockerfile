# Any x86 or Arm machine, with the hf engine. TORCH_INDEX may name an index of CPU-only wheels, which are smaller.
# From the repository's root: docker build -f docker/cpu.Dockerfile -t verl-like:cpu .
ARG BASE=python:3.11-slim
FROM ${BASE}
# The sandbox of code rewards. docs/sandbox.md has the options that the container needs for it.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/verl-like
COPY . .
ARG TORCH_INDEX=
RUN PIP_EXTRA_INDEX_URL="${TORCH_INDEX}" python3 -m pip install --no-cache-dir --constraint constraints.txt "/opt/verl-like[cluster,hub,megatron,qlora,serve]"
WORKDIR /workspace
CMD ["bash"]
