# NVIDIA GPUs with vLLM, Megatron and Transformer Engine. The trainer shares vLLM's environment.
# From the repository's root: docker build -f docker/cuda-vllm.Dockerfile -t verl-like:cuda-vllm .
ARG BASE=vllm/vllm-openai:v0.35.0
FROM ${BASE}
WORKDIR /opt/verl-like
COPY . .
RUN python3 -m pip install --no-cache-dir "/opt/verl-like[hub,lora,serve]" && PYTHON=python3 scripts/install_megatron.sh
WORKDIR /workspace
ENTRYPOINT []
CMD ["bash"]
