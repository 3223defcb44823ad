defaults: [quickstart, _self_]
algorithm:
  name: gmpo
# With one mini-batch per step, every importance ratio would be 1 and GMPO would equal GRPO.
actor:
  ppo_mini_batch_size: 4
trainer:
  experiment_name: gmpo_laptop
