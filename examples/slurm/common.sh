# shellcheck shell=bash
# Settings and bookkeeping for prolog.sh and epilog.sh, which keep one mount per user and node. The
# mount lies over its own origin, so a job that gets none still runs, on the shared filesystem.

# Slurm gives its hooks no PATH.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# To change these, set them in site.sh beside this file.
# shellcheck disable=SC2034
{
    STAGE_PATH=/scratch/%u/stage    # %u is the user's name
    STAGE_OPTIONS=(--profile batch) # for 'stagefs mount', after those of stagefs.conf
    # The most that each hook takes. Keep the first below Slurm's BatchStartTimeout and
    # MessageTimeout, and both below its PrologEpilogTimeout.
    MOUNT_SECONDS=5
    FLUSH_SECONDS=60
    RECORDS=/run/stagefs-slurm
}
# shellcheck disable=SC1091
[ ! -e "${BASH_SOURCE[0]%/*}/site.sh" ] || . "${BASH_SOURCE[0]%/*}/site.sh"

user=${SLURM_JOB_USER:?}
stage=${STAGE_PATH//%u/$user}
# One empty file per job of this user that is on the node.
jobs=$RECORDS/$user

# run_hook SECONDS FUNCTION COMPLAINT
# Runs the function as the only hook of this user. What it prints goes to syslog. A hook that fails
# or hangs drains the node, so this one does neither. A call to a hung origin can outlast even
# SIGKILL, so nothing here waits for the function's processes, or for a pipe that they hold.
run_hook() {
    local messages worker ticks=$(($1 * 20))
    messages=$(mktemp "$RECORDS/.messages-XXXXXX") || exit 0
    set -m
    (flock 9 && "$2" 9<&-) 9<"$jobs" >>"$messages" 2>&1 &
    worker=$!
    disown
    while kill -0 "$worker" 2>/dev/null && ((ticks-- > 0)); do
        sleep 0.05
    done
    if ((ticks < 0)); then
        kill -KILL -- "-$worker"
        echo "gave up after $1 s: $3" >>"$messages"
    fi
    [ ! -s "$messages" ] ||
        logger -p daemon.warning -t "stagefs-job-${SLURM_JOB_ID:?}" <"$messages"
    rm -f "$messages"
    exit 0
}

as_user() {
    setpriv --reuid "$user" --regid "$(id -g "$user")" --init-groups "$@"
}

is_served() {
    stagefs status -- "$stage" >/dev/null 2>&1
}
