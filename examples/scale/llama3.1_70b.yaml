# 70B on six nodes of eight 80 GB GPUs, disaggregated: four nodes train with Megatron, and two generate.
defaults: [common, _self_]
model:
  path: meta-llama/Llama-3.1-70B-Instruct
actor:
  strategy: megatron
  megatron:
    tensor_model_parallel_size: 8
    pipeline_model_parallel_size: 4
    virtual_pipeline_model_parallel_size: 2
rollout:
  nnodes: 2
  n_gpus_per_node: 8
  tensor_model_parallel_size: 4
  gpu_memory_utilization: 0.8
trainer:
  nnodes: 4
  experiment_name: llama3.1_70b
