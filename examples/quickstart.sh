#!/bin/bash
# Runs shell tasks with Swift's file traffic in a stagefs mount, checks their results at the origin,
# and shows what the origin was spared. It leaves nothing behind.
#
#   quickstart.sh [TASKS [MOUNT_OPTION...]]
set -euo pipefail
workload=$(dirname "$(realpath "$0")")/workload.sh
tasks=${1:-300}

if [[ ! $tasks =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: quickstart.sh [TASKS [MOUNT_OPTION...]]" >&2
    exit 2
fi
if ! command -v stagefs >/dev/null; then
    echo "quickstart.sh: stagefs is not on PATH; scripts/quickstart builds it, then runs this" >&2
    exit 1
fi

top=$(mktemp -d)
trap 'rm -rf --one-file-system "$top"' EXIT
origin=$top/shared-filesystem mount=$top/node
mkdir "$origin" "$mount"
"$workload" prepare "$origin/run001"

echo "Running $tasks tasks, 8 at a time, in a mount of $origin"
stagefs run --profile swift --stats "$top/stats.json" "${@:2}" "$origin" "$mount" -- \
    "$workload" run "$mount/run001" "$tasks" 8

"$workload" check "$origin/run001" "$tasks"
echo "The origin holds the right output, a log and a status file for each task."
echo

python3 - "$top/stats.json" "$tasks" <<'PYTHON'
import json, sys

stats, tasks = json.load(open(sys.argv[1])), int(sys.argv[2])
served, sent = stats["absorbed"], stats["sent"]
print(f"{'requests':10}{'served':>10}{'sent':>8}{'sent per task':>15}")
for kind in "mkdir", "rmdir", "symlink", "unlink", "create", "write", "all":
    ours, theirs = (side["total"] if kind == "all" else side["by_kind"].get(kind, 0)
                    for side in (served, sent))
    print(f"{kind:10}{ours:10}{theirs:8}{theirs / tasks:15.2f}")
PYTHON
