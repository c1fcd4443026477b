#!/bin/bash
# Runs a command once per array task, each in task-N/ under a mount of its own. job.sbatch explains
# the options.
#
#     sbatch --array=1-64 array.sbatch "$PWD/simulate.sh" 100
#
#SBATCH --array=1-4
#SBATCH --time=10
#SBATCH --signal=B:USR1@120
#SBATCH --output=/dev/null
# One file for the whole array.
#SBATCH --error=stagefs-%A.err
#SBATCH --open-mode=append

# Each mount has its own cache, so size it for one task.
# shellcheck disable=SC2016
exec stagefs run --profile batch --rule 'output.txt log' --grace 15s --cache-size 256M . . -- \
    sh -c 'mkdir -p "$0" && cd "$0" && exec "$@" >output.txt 2>&1' "task-$SLURM_ARRAY_TASK_ID" "$@"
