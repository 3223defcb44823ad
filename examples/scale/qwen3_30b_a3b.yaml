# A 30B mixture of experts on two nodes of eight 80 GB GPUs, with FSDP and expert parallelism within a node.
defaults: [common, _self_]
model:
  path: Qwen/Qwen3-30B-A3B
actor:
  expert_parallel_size: 8
  optimizer_offload: true
rollout:
  name: sglang
  tensor_model_parallel_size: 4
  gpu_memory_utilization: 0.7
trainer:
  nnodes: 2
  experiment_name: qwen3_30b_a3b
