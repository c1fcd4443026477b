#!/bin/bash
# slurm.conf: Epilog=/etc/slurm/stagefs/epilog.sh
# shellcheck source=examples/slurm/common.sh
. "${0%/*}/common.sh" || exit 0

# shellcheck disable=SC2317
job_ends() {
    local command=umount left
    # What a killed daemon held: this mount's, or that of a 'stagefs run' in the job.
    as_user stagefs recover --all --timeout "$((FLUSH_SECONDS / 2))" >/dev/null
    findmnt --noheadings --nocanonicalize --types fuse.stagefs --mountpoint "$stage" >/dev/null ||
        return
    # The mount stays for the user's other jobs, but those that depend on this one need its files.
    [ -z "$(ls -A "$jobs")" ] || command=sync
    # Early enough for its report to be logged.
    left=$((FLUSH_SECONDS - SECONDS - 3))
    stagefs "$command" --persist --timeout "$((left > 0 ? left : 0))" -- "$stage" && return
    if is_served; then
        echo "$stage stays mounted, and keeps what it could not flush"
    else
        echo "the state of $stage keeps what it could not flush, for the user's next job here"
    fi
}

mkdir -p "$jobs" && rm -f "$jobs/$SLURM_JOB_ID" || exit 0
run_hook "$FLUSH_SECONDS" job_ends "what is unflushed in $stage stays on the node"
