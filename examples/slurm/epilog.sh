#!/bin/bash
# slurm.conf: Epilog=/etc/slurm/stagefs/epilog.sh
# shellcheck source=examples/slurm/common.sh
. "${0%/*}/common.sh" || exit 0

# shellcheck disable=SC2317
job_ends() {
    local command=umount
    rm -f "$jobs/$SLURM_JOB_ID"
    # What a killed daemon held: this mount's, or that of a 'stagefs run' in the job.
    as_user $((RECOVER_SECONDS + 5)) stagefs recover --all --timeout "$RECOVER_SECONDS" >/dev/null
    findmnt --noheadings --nocanonicalize --types fuse.stagefs --mountpoint "$stage" >/dev/null ||
        return
    # The mount stays for the user's other jobs, but those that depend on this one need its files.
    [ -z "$(ls -A "$jobs")" ] || command=sync
    timeout -k 1 $((FLUSH_SECONDS + 5)) \
        stagefs "$command" --persist --timeout "$FLUSH_SECONDS" -- "$stage" && return
    if is_served; then
        echo "$stage stays mounted, and keeps what it could not flush"
    else
        echo "the state of $stage keeps what it could not flush, for the user's next job here"
    fi
}

run_hook job_ends
