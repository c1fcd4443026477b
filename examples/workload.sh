#!/bin/bash
# A small workflow of real shell tasks: each hashes two of ten 64 KiB inputs into one output.
#
#   workload.sh prepare RUN_DIR                               puts the inputs and the wrapper there
#   workload.sh run RUN_DIR TASKS WORKERS [INTERPRETER...]    runs tasks t0, t1, ...
#   workload.sh check RUN_DIR TASKS                           verifies what they left
#
# INTERPRETER runs the wrapper: bash unless given, or stagefs-bash for a barrier after each task.
set -euo pipefail
here=$(dirname "$(realpath "$0")")

prepare() {
    mkdir -p "$1/shared/in"
    cp "$here/task-wrapper.sh" "$1/shared/"
    for input in {0..9}; do
        seq -f "input $input line %018.0f" 2048 >"$1/shared/in/$input"
    done
}

run() {
    local tasks=$2 workers=$3 task first second
    cd "$1"
    shift 3
    for ((task = 0; task < tasks; task++)); do
        first=in/$((task % 10)) second=in/$(((task + 1) % 10))
        echo "t$task -i $first -i $second -o out/t$task --" \
            "sh -c 'sha256sum $first $second >out/t$task'"
    done | xargs -r -L 1 -P "$workers" "${@:-bash}" shared/task-wrapper.sh
}

wrong() {
    echo "workload.sh: $PWD: $*" >&2
    exit 1
}

check() {
    local task bucket sums
    cd "$1"
    mapfile -t sums < <(cd shared && sha256sum in/{0..9})
    for ((task = 0; task < $2; task++)); do
        bucket=$((task % 10))
        [ -f "status/$bucket/_t$task-success" ] || wrong "task t$task did not succeed"
        [ -f "info/$bucket/t$task-info" ] || wrong "task t$task has no log"
        [ ! -e "jobs/$bucket/t$task" ] || wrong "task t$task left its job directory"
        [ "$(<"shared/out/t$task")" = "${sums[bucket]}"$'\n'"${sums[(task + 1) % 10]}" ] ||
            wrong "the output of task t$task is wrong"
    done
}

case ${1:-}:$# in
prepare:2 | run:[4-9] | check:3) "$@" ;;
*)
    sed -n '4,6s/^#  */usage: /p' "$0" >&2
    exit 2
    ;;
esac
