# shellcheck shell=bash
# Settings and bookkeeping for prolog.sh and epilog.sh, which keep one mount per user and node. The
# mount lies over its own origin, so a job that gets none still runs, on the shared filesystem.

# Slurm gives its hooks no PATH.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# To change these, set them in site.sh beside this file.
# shellcheck disable=SC2034
{
    STAGE_PATH=/scratch/%u/stage # %u is the user's name
    STAGE_OPTIONS=()             # for 'stagefs mount', after those of stagefs.conf
    # A hook may take the sum of these: keep it below Slurm's PrologEpilogTimeout.
    MOUNT_SECONDS=20
    FLUSH_SECONDS=120
    RECOVER_SECONDS=60
    LOCK_SECONDS=200
    RECORDS=/run/stagefs-slurm
}
# shellcheck disable=SC1091
[ ! -e "${BASH_SOURCE[0]%/*}/site.sh" ] || . "${BASH_SOURCE[0]%/*}/site.sh"

user=${SLURM_JOB_USER:?}
stage=${STAGE_PATH//%u/$user}
# One empty file per job of this user that is on the node.
jobs=$RECORDS/$user

# Runs a function as the only hook of this user. What it prints goes to syslog. A hook that fails
# drains the node, so this one never does.
run_hook() {
    local messages
    messages=$({
        mkdir -p "$jobs" && exec 9<"$jobs" || exit
        flock -w "$LOCK_SECONDS" 9 || echo "another hook still works on $stage; going on"
        "$1" 9<&-
    } 2>&1)
    [ -z "$messages" ] ||
        logger -p daemon.warning -t "stagefs-job-${SLURM_JOB_ID:?}" <<<"$messages"
    exit 0
}

# as_user SECONDS COMMAND...
as_user() {
    timeout -k 1 "$1" setpriv --reuid "$user" --regid "$(id -g "$user")" --init-groups "${@:2}"
}

is_served() {
    timeout -k 1 "$MOUNT_SECONDS" stagefs status -- "$stage" >/dev/null 2>&1
}
