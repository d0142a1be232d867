#!/usr/bin/env bash
# Lends an allocation to a coordinator, as one ft-worker per node. The arguments go to ft-worker.
#
#   sbatch --nodes 4 --gpus-per-node 8 --exclusive --time 8:00:00 workers.sbatch \
#     --server login1:7460 --token-file worker.token --ca-file ca.pem
#
#SBATCH --job-name=finetuned-workers
#SBATCH --ntasks-per-node=1
# Ten minutes before the time limit the workers get SIGTERM. Their jobs checkpoint and queue again.
#SBATCH --signal=TERM@600
set -euo pipefail

# The single quotes leave the variables to each node.
# shellcheck disable=SC2016
exec srun --cpu-bind=none bash -c \
  'exec ft-worker --name "$SLURMD_NODENAME-$SLURM_JOB_ID" --home "${TMPDIR:-/tmp}/finetuned-$UID" "$@"' \
  ft-worker "$@"
