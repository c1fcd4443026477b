#!/bin/bash
# Runs a command with stagefs over the directory that it is submitted from. The site need not help.
#
#     sbatch job.sbatch ./simulate.sh 100
#
#SBATCH --time=10
# SIGUSR1 two minutes before the limit. "B:" sends it to stagefs, which passes it on.
#SBATCH --signal=B:USR1@120
# The command's output is written in the mount, and the batch profile sends it on while it grows.
# Slurm's file gets only what went wrong around it.
#SBATCH --output=/dev/null
#SBATCH --error=stagefs-%j.err

# Without "exec", SIGTERM would end this shell, and Slurm would kill stagefs before it had flushed.
# --grace must leave time for the last flush within Slurm's KillWait, which is 30 s by default.
# shellcheck disable=SC2016
exec stagefs run --profile batch --grace 15s . . -- \
    sh -c 'exec "$@" >"slurm-$SLURM_JOB_ID.out" 2>&1' sh "$@"
