# 8B with responses of 64k tokens on one node of eight 80 GB GPUs, with context parallelism over four GPUs.
defaults: [common, _self_]
model:
  path: meta-llama/Llama-3.1-8B-Instruct
data:
  train_batch_size: 64
  max_response_length: 65536
actor:
  context_parallel_size: 4
rollout:
  tensor_model_parallel_size: 2
  gpu_memory_utilization: 0.65
trainer:
  experiment_name: llama3.1_8b_long
