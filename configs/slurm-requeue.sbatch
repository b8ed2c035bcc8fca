#!/bin/bash
# Trains across preemptions and time limits:  sbatch configs/slurm-requeue.sbatch python configs/train.py runs/demo 100000
#SBATCH --job-name=train
#SBATCH --time=04:00:00
#SBATCH --mem=4G
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1 goes to the tasks that srun starts, five minutes before the limit. Allow for a train step and two saves.
#SBATCH --signal=USR1@300

# SLURM sends SIGTERM to this shell too, and would end the job, in the middle of its save, if the shell died of it.
trap : TERM USR1

srun "$@"
status=$?

# 138 and 143 (128 + SIGUSR1, 128 + SIGTERM): saved, with more to do. A job that still counts as running was warned of
# its time limit, or is in a partition's GraceTime, and SLURM would let it fail. One that does not has been cancelled,
# or requeued by SLURM itself.
if [[ $status == 138 || $status == 143 ]] &&
    squeue --noheader --jobs "$SLURM_JOB_ID" --format "%A %T" | grep -x "$SLURM_JOB_ID RUNNING" >/dev/null; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
