# AMD GPUs with vLLM, and Megatron's own layers.
# From the repository's root: docker build -f docker/rocm.Dockerfile -t verl-like:rocm .
ARG BASE=vllm/vllm-openai-rocm:v0.35.0
FROM ${BASE}
WORKDIR /opt/verl-like
COPY . .
RUN python3 -m pip install --no-cache-dir "/opt/verl-like[cluster,hub,megatron,qlora,serve]"
WORKDIR /workspace
ENTRYPOINT []
CMD ["bash"]
