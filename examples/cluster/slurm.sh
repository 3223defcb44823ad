#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and trains on all of it: sbatch --nodes=4 slurm.sh [key=value ...]
#SBATCH --job-name=verl-like
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# Ten minutes before the time limit, the driver alone gets SIGTERM, and saves. At the limit, Ray would end with it.
#SBATCH --signal=B:TERM@600
set -euo pipefail

# A node's own name may resolve to 127.0.1.1, or to an IPv6 address first.
head=$({ getent ahostsv4 "$SLURMD_NODENAME" || true; hostname --all-ip-addresses | tr ' ' '\n'; } |
  awk '!found && $1 ~ /^[0-9.]+$/ && $1 !~ /^127\./ { print $1; found = 1 }')
: "${head:?this node has no IPv4 address but loopback}"
export RAY_ADDRESS=$head:6379 RAY_USAGE_STATS_ENABLED=0
# Anyone who can reach a Ray cluster can run code on it, unless it asks for a token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
  ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --block &
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" ray start --address="$RAY_ADDRESS" --block &
fi

joined="import os, ray; ray.init(); raise SystemExit(len(ray.nodes()) < int(os.environ['SLURM_JOB_NUM_NODES']))"
for _ in $(seq 60); do
  if python -c "$joined" 2>/dev/null; then break; fi
  sleep 5
done
exec python -m main_ppo trainer.nnodes="$SLURM_JOB_NUM_NODES" "$@"
