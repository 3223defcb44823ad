#!/usr/bin/env bash
# From a CSV file of order notes to a served model that answers in JSON: split, SFT, GRPO, export, serve and evaluate.
# The arguments are overrides for the two training runs. Run again, it goes on where it stopped.
set -euo pipefail
here=$(dirname "$0")
out=checkpoints/examples/orders
base=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
system='Extract the order as JSON: item, color, quantity, express.'

# Equal notes stay in one split. The validation split chooses the models, and the test split chooses nothing.
test -f $out/orders.csv || python "$here/write_orders.py" $out/orders.csv
python "$here/../data_preprocess/table.py" --source $out/orders.csv --output $out/data --system "$system" \
  --prompt_column note --answer_column item color quantity express --keep kind --data_source orders \
  --held_out_val 60 --held_out 120

# Both stages read the same files, and the same reward judges both.
common=(
  data.train_files=$out/data/train.parquet data.val_files=$out/data/validation.parquet
  data.train_batch_size=8 data.max_response_length=48 "reward.custom_reward_function.path='$here/reward.py'"
  trainer.test_freq=4 trainer.early_stopping_patience=3 trainer.target_score=1 trainer.launcher=local
)
python -m main_ppo algorithm=sft model.path="$base" "${common[@]}" \
  actor.optim.lr=5e-5 trainer.total_training_steps=12 trainer.default_local_dir=$out/sft "$@"
python -m main_ppo algorithm=grpo model.path=$out/sft/best_model "${common[@]}" \
  rollout.n=6 actor.optim.lr=2e-5 actor.optim.lr_scheduler_type=linear \
  trainer.total_training_steps=24 trainer.default_local_dir=$out/grpo "$@"

# The model card, model/README.md, has both stages and the prompt to use.
test -d $out/model || verl-like export export.checkpoint=$out/grpo/best_model export.output=$out/model

: >$out/serve.log
verl-like serve model.path=$out/model serve.model_name=orders serve.port=0 trainer.launcher=local &>$out/serve.log &
server=$!
trap 'kill $server 2>/dev/null || true' EXIT
until url=$(sed -n 's/^Serving orders at //p' $out/serve.log | grep .); do
  kill -0 $server 2>/dev/null || { cat $out/serve.log; exit 1; }
  sleep 1
done
python "$here/ask.py" "$url" "$system" "Could you send half a dozen green mugs? Sorry, make that 4. It's urgent."
kill $server
wait $server || true

verl-like eval eval.checkpoint=$out/grpo eval.files=$out/data/test.parquet eval.output=$out/eval \
  eval.n=1 eval.temperature=0 eval.against=sft \
  +eval.models.base="$base" +eval.models.schema.path="$base" "+eval.models.schema.json_schema='$here/schema.json'" \
  +eval.models.sft=$out/sft/best_model +eval.models.grpo=$out/grpo/best_model
