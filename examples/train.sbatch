#!/bin/bash
#SBATCH --job-name=treadle
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@90
#SBATCH --open-mode=append

# Submit once: sbatch train.sbatch. Near the job's end, or at SIGUSR1, Treadle saves and requeues the job,
# whose next start continues the run. For more GPUs, raise --nodes, --ntasks-per-node and --gpus-per-node.
# run_dir must be on a file system that all nodes share, and that outlives the job.
srun treadle train classifier run_dir="runs/$SLURM_JOB_NAME-$SLURM_JOB_ID"
