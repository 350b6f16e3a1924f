#!/usr/bin/env bash
# sbatch scripts/slurm.sbatch [recipe flags]. One task per node: the launcher starts a rank per GPU itself.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -uo pipefail

export RECIPE=${RECIPE:-recipes.reward}
export RUN=${RUN:-runs/slurm-$SLURM_JOB_ID}
export BACKEND=${BACKEND:-MULTI_GPU}  # or FSDP
export MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Each node writes its own accelerate config, and `exec` lets signals reach the launcher.
srun --kill-on-bad-exit=1 --wait=0 bash -c '
  config=$(mktemp --suffix .yaml)
  printf "%s\n" "distributed_type: $BACKEND" "gpu_ids: all" "num_machines: $SLURM_NNODES" \
    "machine_rank: $SLURM_NODEID" "main_process_ip: $MAIN_HOST" \
    "main_process_port: $((20000 + SLURM_JOB_ID % 10000))" > "$config"
  exec python -m "$RECIPE" --config "$config" --output_dir "$RUN" --resume "$@"' launcher "$@" &
job=$!

warned=
trap 'warned=1; kill -USR1 $job' USR1  # srun passes it on, and the ranks save
trap : TERM                            # Slurm sends this one to the tasks itself
wait $job
status=$?
while kill -0 $job 2>/dev/null; do  # a trap interrupts `wait`
  wait $job
  status=$?
done
if [ -n "$warned" ] && [ $status -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
