#!/bin/sh
# Everyday jobs. They make no scratch files, so all that they touch crosses to or from the origin.
#
#   jobs.sh prepare JOB LOCAL    puts the job's inputs in the current directory and in LOCAL
#   jobs.sh run JOB LOCAL        runs it in the current directory
#   jobs.sh check JOB LOCAL      fails unless the current directory has what it should have left
#
# LOCAL is an absolute path off the origin. A job that only reads checks itself as it runs.
set -eu
step=$1 job=$2 local=$3

modules='argparse, asyncio, collections.abc, concurrent.futures, configparser, csv, dataclasses,
datetime, difflib, email.message, fractions, gzip, http.client, importlib.metadata, inspect, json,
logging.config, multiprocessing.connection, pathlib, pickle, pprint, queue, random, shutil,
statistics, subprocess, tarfile, tempfile, typing, unittest, urllib.request, xml.etree.ElementTree'
imports="import $(echo "$modules" | tr '\n' ' ')"

# The user's settings would change what git writes.
export LC_ALL=C GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null

# write DIRECTORY FIRST COUNT BYTES
write() {
    number=$2
    while [ "$number" -lt $(($2 + $3)) ]; do
        printf '%*d' "$4" "$number" >"$1/$number"
        number=$((number + 1))
    done
}

# tree TOP BYTES: 50 directories of 20 files
tree() {
    for directory in $(seq 0 49); do
        mkdir -p "$1/$directory"
        write "$1/$directory" $((directory * 20)) 20 "$2"
    done
}

digest() {
    find "$1" -name .git -prune -o -type f -print | sort | xargs -r cat | cksum
}

expect() {
    [ "$(digest "$1")" = "$(cat "$local/digest")" ] || {
        echo "$job: $1 does not hold the right bytes" >&2
        exit 1
    }
}

case $step-$job in
prepare-results)
    mkdir out "$local/out"
    write "$local/out" 0 1000 4096
    digest "$local/out" >"$local/digest"
    ;;
run-results) write out 0 1000 4096 ;;
check-results) expect out ;;

prepare-untar)
    tree "$local/tree" 4096
    tar -C "$local" -cf "$local/tree.tar" tree
    digest "$local/tree" >"$local/digest"
    ;;
run-untar) tar -xf "$local/tree.tar" ;;

prepare-clone)
    tree "$local/tree" 4096
    digest "$local/tree" >"$local/digest"
    cd "$local/tree"
    git -c init.defaultBranch=main init -q
    git add .
    git -c user.name=bench -c user.email=bench@localhost commit -qm files
    git repack -adq
    ;;
run-clone)
    [ ! -e tree ] || rm -rf tree
    git clone -q --no-local "$local/tree" tree
    ;;
check-untar | check-clone) expect tree ;;

prepare-scan)
    tree data 16384
    digest data >"$local/digest"
    ;;
run-scan) expect data ;;

# A copy of the standard library's modules that the job needs, compiled, as an environment has them.
prepare-import)
    python3 -I -S -c "$imports"'
import os, py_compile, sys
top = os.path.dirname(os.__file__)
for path in {getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}:
    if path.startswith(top) and path.endswith(".py"):
        copy = os.path.join("env", os.path.relpath(path, top))
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        py_compile.compile(shutil.copy2(path, copy), doraise=True)
print(sys.executable)' >"$local/python"
    ;;
run-import)
    env -i PYTHONPATH="$PWD/env" "$(cat "$local/python")" -S -B -c "$imports"'
import os
assert json.__file__.startswith(os.environ["PYTHONPATH"]), "json came from " + json.__file__'
    ;;
check-scan | check-import) ;;
*)
    echo "jobs.sh: cannot $step $job" >&2
    exit 2
    ;;
esac
