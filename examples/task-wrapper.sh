#!/bin/bash
# Runs one task with the file traffic of a Swift/K task. Start it in the run directory:
#
#   task-wrapper.sh ID [-i INPUT]... [-o OUTPUT]... -- COMMAND...
#
# Inputs and outputs are paths below shared/. COMMAND runs in jobs/X/ID, where X is the last
# character of ID, and finds or makes them there under the same paths. The task's log is
# info/X/ID-info. Its verdict is status/X/_ID-success or status/X/_ID-error; after an error the job
# directory stays, with _stderr.txt in it, and the wrapper still exits 0.
set -u

usage() {
    echo "usage: task-wrapper.sh ID [-i INPUT]... [-o OUTPUT]... -- COMMAND..." >&2
    exit 2
}

note() {
    echo "$*" >&3
}

stage() {
    note "Progress  $(date '+%F %T.%N%z')  $*"
}

section() {
    note
    note "--------------------------------------------------"
    note "        $1"
    note "--------------------------------------------------"
}

fail() {
    note "$*"
    echo "$*" >"status/$bucket/_$id-error"
    exit 0
}

make_parent() {
    mkdir -p "${1%/*}" 2>&3 || fail "cannot make the directory of $1"
    note "made the directory of $1"
}

[ $# -gt 0 ] || usage
id=$1 inputs=() outputs=()
shift
while getopts i:o: option; do
    case $option in
    i) inputs+=("$OPTARG") ;;
    o) outputs+=("$OPTARG") ;;
    *) usage ;;
    esac
done
shift $((OPTIND - 1))
[ $# -gt 0 ] || usage
bucket=${id: -1}
job=jobs/$bucket/$id
info=info/$bucket/$id-info

# All tasks start their logs under one name, so another task may have moved it away already.
: >>_wrapper.log
mkdir -p "info/$bucket"
mv -f _wrapper.log "$info" 2>/dev/null
exec 3>>"$info"

stage LOG_START
section Task
for fact in "id=$id" "host=$HOSTNAME" "pid=$$" "user=$UID" "shell=$BASH_VERSION" "run=$PWD" \
    "job=$job" "info=$info" "program=$1" "arguments=${*:2}" "inputs=${inputs[*]}" \
    "outputs=${outputs[*]}" stdin=/dev/null stdout=_stdout.txt stderr=_stderr.txt "path=$PATH"; do
    note "$fact"
done
mkdir -p "status/$bucket"

section Preparing
stage CREATE_JOBDIR
mkdir -p "$job" 2>&3 || fail "cannot make $job"
note "made $job"

stage CREATE_INPUTDIR
for file in "${inputs[@]}" "${outputs[@]}"; do
    make_parent "$job/$file"
done

stage LINK_INPUTS
for file in "${inputs[@]}"; do
    [ -f "shared/$file" ] || fail "the input $file is missing"
    note "found shared/$file"
    ln -s "$PWD/shared/$file" "$job/$file" 2>&3 || fail "cannot link the input $file"
    note "linked $job/$file"
done

section Running
stage EXECUTE
(cd "$job" && exec "$@" </dev/null >_stdout.txt 2>_stderr.txt 3>&-)
code=$?
stage "DONE EXITCODE=$code"
[ "$code" -eq 0 ] || fail "$1 failed with exit status $code"
stage EXECUTE_DONE
note "$1 succeeded"

section Finishing
for file in "${outputs[@]}"; do
    [ -f "$job/$file" ] || fail "$1 did not make the output $file"
    note "found $job/$file"
done
stage "MOVING_OUTPUTS ${outputs[*]}"
for file in "${outputs[@]}"; do
    make_parent "shared/$file"
    mv "$job/$file" "shared/$file" 2>&3 || fail "cannot move the output $file"
    note "moved $file to shared/"
done

stage RM_JOBDIR
rm -rf "$job" 2>&3 || fail "cannot remove $job"
note "removed $job"

stage TOUCH_SUCCESS
touch "status/$bucket/_$id-success"
stage END
