# Ascend NPUs with vLLM, in an environment of its own: set rollout.python=/opt/vllm/bin/python.
# From the repository's root: docker build -f docker/ascend.Dockerfile -t verl-like:ascend .
ARG BASE=ascendai/cann:9.0.0-910b-ubuntu22.04-py3.11
FROM ${BASE}
# The sandbox of code rewards. docs/sandbox.md has the options that the container needs for it.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/verl-like
COPY . .
RUN python3 -m pip install --no-cache-dir --requirement requirements-npu.txt "/opt/verl-like[cluster,hub,lora,serve]" \
    && python3 -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --no-cache-dir vllm==0.35.0 \
    && /opt/vllm/bin/pip install --no-cache-dir vllm-ascend==0.35.0rc1
WORKDIR /workspace
CMD ["bash"]
