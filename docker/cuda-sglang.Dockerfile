# NVIDIA GPUs with SGLang and Megatron. The trainer shares SGLang's environment.
# From the repository's root: docker build -f docker/cuda-sglang.Dockerfile -t verl-like:cuda-sglang .
ARG BASE=lmsysorg/sglang:v1.0.1
FROM ${BASE}
# The sandbox of code rewards. docs/sandbox.md has the options that the container needs for it.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/verl-like
COPY . .
RUN python3 -m pip install --no-cache-dir "/opt/verl-like[cluster,hub,megatron,qlora,serve]"
# With false, training uses torch's own flash kernel.
ARG FLASH_ATTENTION=true
RUN if [ "$FLASH_ATTENTION" = true ]; then PYTHON=python3 scripts/install_flash_attention.sh; fi
# With true, it also compiles Transformer Engine for Megatron.
ARG TRANSFORMER_ENGINE=false
RUN if [ "$TRANSFORMER_ENGINE" = true ]; then PYTHON=python3 scripts/install_megatron.sh; fi
WORKDIR /workspace
ENTRYPOINT []
CMD ["bash"]
