#!/bin/bash
# Usage: sbatch example.sbatch DATA RUN [settings], with quorank on PATH. The same command resumes the run.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# On this signal the ranks save, and the job requeues itself and appends to its log.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

trap : TERM USR1
srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" quorank train "$1" --out "$2" "${@:3}"
