# NVIDIA GPUs with SGLang, Megatron and Transformer Engine. The trainer shares SGLang's environment.
# From the repository's root: docker build -f docker/cuda-sglang.Dockerfile -t verl-like:cuda-sglang .
ARG BASE=lmsysorg/sglang:v1.0.1
FROM ${BASE}
WORKDIR /opt/verl-like
COPY . .
RUN python3 -m pip install --no-cache-dir "/opt/verl-like[hub,lora,serve]" && PYTHON=python3 scripts/install_megatron.sh
WORKDIR /workspace
ENTRYPOINT []
CMD ["bash"]
