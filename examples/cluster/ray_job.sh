#!/usr/bin/env bash
# Submits a run to a Ray cluster whose nodes have verl-like[cluster]: ray_job.sh http://HEAD:8265 [key=value ...]
# The current directory travels with it, so a reward function in it is found. Data and the run directory must be shared.
# Give it the cluster's token: export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=...
set -euo pipefail
exec ray job submit --address "$1" --working-dir . -- python3 -m main_ppo "${@:2}"
