#!/usr/bin/env bash
# sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=4:00:00 slurm.sbatch JOB [OPTION...]
# Five minutes before its time limit, the job checkpoints and requeues itself. After scancel it is not requeued.
#SBATCH --job-name=bertjob
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# scancel sends SIGTERM. The trap keeps this shell, and therefore the ranks, alive while they checkpoint.
is_canceled=
trap 'is_canceled=yes' TERM
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --wait=60 bertjob pretrain "$@" &
srun_pid=$!
# A trapped signal interrupts `wait`, so repeat it until srun has exited.
while wait $srun_pid; exit_status=$?; kill -0 $srun_pid 2>/dev/null; do :; done

# Exit status 75 means stopped with a checkpoint. Requeuing a job with --stop-at-step would loop indefinitely.
if [[ $exit_status == 75 && -z $is_canceled && "$*" != *--stop-a* ]] &&
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $exit_status
