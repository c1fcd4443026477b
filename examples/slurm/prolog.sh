#!/bin/bash
# slurm.conf: Prolog=/etc/slurm/stagefs/prolog.sh and PrologFlags=Alloc
# shellcheck source=examples/slurm/common.sh
. "${0%/*}/common.sh" || exit 0

# shellcheck disable=SC2317
job_begins() {
    touch "$jobs/$SLURM_JOB_ID"
    is_served && return
    # As the user, since the shared filesystem may squash root. A dead mount makes this fail, and
    # 'stagefs mount' takes that over.
    as_user "$MOUNT_SECONDS" mkdir -p -- "$stage" 2>/dev/null
    timeout -k 1 "$MOUNT_SECONDS" \
        stagefs mount --user "$user" --log syslog "${STAGE_OPTIONS[@]}" -- "$stage" "$stage" ||
        echo "no mount at $stage: the job works on the shared filesystem directly"
}

run_hook job_begins
