#!/usr/bin/env bash
# Runs one job with no coordinator, as one rank per Slurm task. Further arguments go to ft-trainer.
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 train.sbatch job.yaml
#
#SBATCH --job-name=finetuned
# Ten minutes before the time limit the ranks get SIGTERM, and checkpoint.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

job=${1:?usage: sbatch [OPTION]... train.sbatch JOB.yaml [--set KEY=VALUE]...}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A node's name in Slurm need not be one that resolves.
MASTER_ADDR=$(sinfo --noheader --nodes "${nodes[0]}" --format %o | sort -u)
export MASTER_ADDR
# Jobs that share a node get different ports.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

exec srun --kill-on-bad-exit ft-trainer "$job" --set "resources.gpus=$SLURM_NTASKS" "${@:2}"
