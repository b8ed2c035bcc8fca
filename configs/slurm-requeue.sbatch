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

# 138 (128 + SIGUSR1): saved ahead of the time limit, with more to do.
# 143 (128 + SIGTERM) needs nothing: after a preemption SLURM requeues by itself, and after scancel nobody should.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
