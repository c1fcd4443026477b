#!/bin/bash
# slurm.conf: Prolog=/etc/slurm/stagefs/prolog.sh and PrologFlags=Alloc
# shellcheck source=examples/slurm/common.sh
. "${0%/*}/common.sh" || exit 0

unmounted="no mount at $stage: the job works on the shared filesystem directly"

# shellcheck disable=SC2317
job_begins() {
    is_served && return
    # As the user, since the shared filesystem may squash root. A dead mount makes this fail, and
    # 'stagefs mount' takes that over.
    as_user mkdir -p -- "$stage" 2>/dev/null
    # Without --allow-other the kernel admits only the user's own uid and primary group. That shuts
    # out slurmstepd, which opens the job's output and enters its directory, and a job after newgrp.
    stagefs mount --user "$user" --allow-other --log syslog "${STAGE_OPTIONS[@]}" -- \
        "$stage" "$stage" || echo "$unmounted"
}

mkdir -p "$jobs" && touch "$jobs/$SLURM_JOB_ID" || exit 0
run_hook "$MOUNT_SECONDS" job_begins "$unmounted"
