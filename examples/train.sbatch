#!/bin/bash
# sbatch examples/train.sbatch experiment=finetune data.root=/data/photos
# Each task is a rank, with one GPU and cores for its loader workers. Add --nodes and --time to suit.
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

trap : TERM  # pre-emption signals this script too, which must last until the run has saved
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" runner "$@"  # some versions of srun do not inherit it
code=$?
case $code in
  138) scontrol requeue "$SLURM_JOB_ID" ;;  # the warning before the time limit
  143) sleep 600 ;;                         # Slurm requeues a pre-empted job only if it had to end it
esac
exit $code
