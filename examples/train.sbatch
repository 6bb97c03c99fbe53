#!/bin/bash
# sbatch examples/train.sbatch experiment=finetune data.root=/data/photos
# Add --nodes, --gpus-per-node and --time to suit: each task is a rank, and takes one GPU.
#SBATCH --ntasks-per-node=2
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

trap : TERM  # pre-emption signals this script too, which must last until the run has saved
srun runner "$@"
code=$?
case $code in
  138) scontrol requeue "$SLURM_JOB_ID" ;;  # the warning before the time limit
  143) sleep 600 ;;                         # Slurm requeues a pre-empted job only if it had to end it
esac
exit $code
