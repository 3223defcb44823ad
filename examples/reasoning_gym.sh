#!/usr/bin/env bash
# GRPO on a task of reasoning-gym, validated on questions that it never trains on. Needs the reasoning-gym extra.
exec python -m main_ppo algorithm=grpo \
  model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  data.train_files=reasoning_gym:basic_arithmetic data.reasoning_gym.system_prompt=null \
  '+data.reasoning_gym.tasks.basic_arithmetic={max_terms: 2, max_digits: 2, operators: [+, -], allow_parentheses: false}' \
  data.train_batch_size=8 data.max_response_length=20 rollout.n=8 actor.optim.lr=2e-5 \
  trainer.experiment_name=reasoning_gym trainer.total_training_steps=30 trainer.test_freq=10 "$@"
