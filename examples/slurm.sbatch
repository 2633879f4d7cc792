#!/bin/sh
# Request one task and several CPUs for each GPU, and give trainmark's arguments after the script's name:
#
#     sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 \
#         examples/slurm.sbatch run collectives links
#
#SBATCH --job-name trainmark
#SBATCH --exclusive
#SBATCH --time 1:00:00

# Only processes that know this secret can join the job.
TRAINMARK_SECRET=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export TRAINMARK_SECRET

# In some versions of Slurm, srun does not inherit --cpus-per-task from sbatch.
exec srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} trainmark "$@"
