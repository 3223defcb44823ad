# AMD GPUs with vLLM, and Megatron's own layers.
# From the repository's root: docker build -f docker/rocm.Dockerfile -t verl-like:rocm .
ARG BASE=vllm/vllm-openai-rocm:v0.35.0
FROM ${BASE}
# The sandbox of code rewards. docs/sandbox.md has the options that the container needs for it.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/verl-like
COPY . .
RUN python3 -m pip install --no-cache-dir "/opt/verl-like[cluster,hub,megatron,qlora,serve]"
WORKDIR /workspace
ENTRYPOINT []
CMD ["bash"]
