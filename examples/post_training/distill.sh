#!/usr/bin/env bash
# SmolLM2-360M teaches SmolLM2-135M on the student's own responses. validation/loss is the reverse KL.
exec python -m main_ppo algorithm=distill algorithm.distill.over=vocabulary \
  model.path=HuggingFaceTB/SmolLM2-135M-Instruct teacher.path=HuggingFaceTB/SmolLM2-360M-Instruct \
  data.train_files=generated:arithmetic/train data.val_files=generated:arithmetic/test \
  data.train_batch_size=8 data.max_response_length=24 data.val_max_samples=48 actor.optim.lr=3e-5 \
  trainer.project_name=examples trainer.experiment_name=distill trainer.total_training_steps=16 trainer.test_freq=8 "$@"
