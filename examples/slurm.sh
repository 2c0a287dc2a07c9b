#!/bin/bash
# A job that saves when it is pre-empted or its time runs out, and then goes back into the queue.
#
#     sbatch examples/slurm.sh [LAUNCH OPTIONS] train.py [ARGS]
#
# The script has to call accelerator.resume() and accelerator.checkpoint(), with a project_dir that all nodes see.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Pre-emption signals this shell too, and SLURM would end the job with it, in the middle of the save.
trap : TERM USR1

# One launcher on each node. It takes its number and the first node's address from srun, and starts a process for each
# GPU. On SIGTERM (pre-emption) or SIGUSR1 (300 s before the time limit) they all save, and exit with 75.
srun paceline launch "$@"
code=$?

# scancel sends SIGTERM too. A job that SLURM is already ending is left to it: it requeues those that it pre-empts.
if [[ $code == 75 && $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
