#!/bin/bash
# Stands in for an application: each step makes scratch files and one result. It checkpoints at
# SIGUSR1, and checkpoints and stops at SIGTERM.
#
#     simulate.sh STEPS [SECONDS_PER_STEP]
set -u
steps=${1:?usage: simulate.sh STEPS [SECONDS_PER_STEP]} pause=${2:-0} finished=0

checkpoint() {
    echo "$finished" >checkpoint.new && mv checkpoint.new checkpoint
    echo "checkpoint after step $finished at $1"
}
trap 'checkpoint SIGUSR1' USR1
trap 'checkpoint SIGTERM; exit 143' TERM

[ ! -e checkpoint ] || read -r finished <checkpoint
mkdir -p results || exit
while [ "$finished" -lt "$steps" ]; do
    step=$((finished + 1))
    mkdir -p "scratch-$step" &&
        seq "$step" >"scratch-$step/numbers" &&
        mv "scratch-$step/numbers" "results/$step.txt" &&
        rmdir "scratch-$step" || exit
    finished=$step
    echo "step $step done"
    sleep "$pause" &
    wait
done
