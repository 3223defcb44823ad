#!/usr/bin/env bash
# SFT, a reward model, PPO with LoRA against that model, export and evaluation, on a laptop. It needs the lora extra.
# The arguments are overrides for the three runs. Run again, it goes on where it stopped.
set -euo pipefail
out=checkpoints/examples/whole_path
python "$(dirname "$0")/write_data.py" $out

python -m main_ppo algorithm=sft model.path="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  data.train_files=$out/demonstrations_train.json data.val_files=$out/demonstrations_test.json \
  data.train_batch_size=8 data.val_max_samples=32 actor.optim.lr=5e-5 \
  trainer.total_training_steps=16 trainer.default_local_dir=$out/sft "$@"

python -m main_ppo algorithm=rm model.path=$out/sft/final_model \
  data.train_files=$out/pairs_train.json data.val_files=$out/pairs_test.json \
  data.train_batch_size=4 data.val_max_samples=32 actor.optim.lr=5e-5 \
  trainer.total_training_steps=10 trainer.default_local_dir=$out/rm "$@"

# Only the reward model scores here: the right answers are never seen.
python -m main_ppo algorithm=ppo model.path=$out/sft/final_model model.lora_rank=16 \
  reward.style=model reward.reward_model.enable=true reward.reward_model.model_path=$out/rm/final_model \
  data.train_files=generated:arithmetic/train data.train_batch_size=6 data.max_response_length=16 rollout.n=3 \
  actor.optim.lr=2e-4 algorithm.use_kl_in_reward=true \
  trainer.total_training_steps=8 trainer.default_local_dir=$out/ppo "$@"

test -d $out/model || verl-like export export.checkpoint=$out/ppo export.output=$out/model

verl-like eval eval.checkpoint=$out/model eval.against=$out/sft/final_model eval.output=$out/eval \
  eval.files=generated:arithmetic/test data.max_response_length=16
