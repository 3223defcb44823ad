# Settings shared by the examples in this directory. `verl-like plan --config-name FILE` shows how one fits its cluster.
algorithm:
  name: grpo
data:
  train_files: ~/data/gsm8k/train.parquet
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 512
  max_prompt_length: 1024
  max_response_length: 4096
rollout:
  name: vllm
  n: 8
actor:
  ppo_mini_batch_size: 128
trainer:
  n_gpus_per_node: 8
  test_freq: 20
  max_actor_ckpt_to_keep: 2
plan:
  device_memory_gb: 79
