#!/usr/bin/env bash
# Starts Ray on an allocation and runs one job. With shardmill's environment active, on a file system that all nodes share:
#     sbatch cluster/slurm.sh mix.yaml [KEY=VALUE ...]
#SBATCH --job-name=shardmill
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

ray get-auth-token --generate >/dev/null # into ~/.ray, where the other nodes find it
head=$(hostname)
address=$(getent ahostsv4 "$head" | awk 'NR == 1 {print $1}')
export RAY_ADDRESS=$address:6379

# This script runs on the first node, which is the head. Slurm stops the steps when the script ends.
srun --nodes=1 --ntasks=1 --nodelist="$head" --cpu-bind=none \
    ray start --head --node-ip-address="$address" --port=6379 --include-dashboard=false --block &
for _ in $(seq 60); do
    ray health-check --address "$RAY_ADDRESS" 2>/dev/null && break
    sleep 2
done
others=$((SLURM_JOB_NUM_NODES - 1))
if [ "$others" -gt 0 ]; then
    srun --nodes="$others" --ntasks="$others" --exclude="$head" --cpu-bind=none \
        ray start --address="$RAY_ADDRESS" --block &
fi

# Nodes are given work as they join. A requeued job resumes.
shardmill run "$@"
