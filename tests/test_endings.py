"""Endings that come from outside, while the origin is down."""

import errno
import json
import os
import signal
import subprocess
from collections import Counter

import pytest

from harness import SOURCE, alive, contents, run, spawn, stagefs, wait_until
from harness.mount import make_directory

pytestmark = pytest.mark.once
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
WAITING = "waiting for the origin"


@pytest.fixture(autouse=True)
def hangups_count():
    """A daemon that is started under nohup ignores them."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def states():
    return json.loads(stagefs("list", "--json").stdout)


def start_run(meter, point, name):
    job = spawn("stagefs", "run", "--flush-delay=1h", meter, point, "--", "bash", "-c",
                f"echo x >{point}/{name}; echo; read -r", **PIPES)
    assert job.stdout.readline(), job.stderr.read()
    return job


@pytest.mark.timeout(300)
def test_endings_from_outside_outlast_an_outage(mount, meter, origin, work, build):
    """All at once, since each needs an outage that is longer than a barrier's patience."""
    def written(name):
        mounted = mount(origin=meter, flush_delay="1h")
        (mounted / name).write_text("x\n")
        return mounted

    names = "term", "hup", "fusermount", "helper", "umount", "int", "given-up", "clock"
    term, hup, fusermount, helper, umount, interrupted, given_up, clock = map(written, names)
    point = make_directory(work / "point")
    jobs = {number: start_run(meter, point, number.name)
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)}
    demand = make_directory(work / "demand")
    stagefs("exec", "true", env={"STAGEFS_ORIGIN": meter, "STAGEFS_MOUNT": demand,
                                 "STAGEFS_LINGER": "1h"})
    demanded = json.loads(stagefs("status", "--json", demand).stdout)["pid"]
    script = (SOURCE / "packaging/umount.fuse.stagefs.in").read_text()

    with meter.refuse("create", "*", errno.ETIMEDOUT):
        (demand / "demand").write_text("x\n")
        for pid in term.pid, given_up.pid, demanded:
            os.kill(pid, signal.SIGTERM)
        os.kill(hup.pid, signal.SIGHUP)
        run("fusermount3", "-u", fusermount)
        for number, job in jobs.items():
            job.send_signal(number)
        commands = [spawn("sh", "-c", script.replace("@bindir@", str(build)), "sh", helper),
                    spawn("stagefs", "umount", "--persist", umount)]
        os.kill(interrupted.pid, signal.SIGINT)
        # Two barriers that give up, one after the other, outlast any that began above.
        clock.sync(status=1)
        clock.sync(status=1)
        assert interrupted.process.wait() == 1 and interrupted.state.exists()
        wait_until(lambda: WAITING in given_up.log(), "the daemon to say that it waits")
        os.kill(given_up.pid, signal.SIGINT)
        assert given_up.process.wait() == 1 and given_up.state.exists()

    assert [each.wait() for each in commands] == [0, 0]
    for mounted in term, hup, fusermount, helper, umount:
        assert mounted.process.wait() == 0 and not mounted.state.exists(), mounted.log()
    for number, job in jobs.items():
        assert "cannot flush" not in job.stderr.read() and job.wait() == -number
    wait_until(lambda: not alive(demanded), "the end of the mount on demand")
    assert contents(origin).keys() >= {*names[:5], "demand", *(each.name for each in jobs)}
    assert {row["state"] for row in states()} == {
        str(each.state) for each in (interrupted, given_up, clock)}


def test_a_daemon_that_waits_probes_with_one_file(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("for n in $(seq 50); do mkdir $n; done; stagefs sync .; "
               "for n in $(seq 50); do echo x >$n/f; done")
    with meter.refuse("create", "*", errno.ETIMEDOUT) as outage:
        os.kill(mounted.pid, signal.SIGTERM)
        wait_until(lambda: WAITING in mounted.log(), "the daemon to say that it waits")
        first = len(outage.seen)

        def attempts():
            counts = Counter(path.split("/")[0] for _, path in outage.seen[first:])
            return sorted(counts.values(), reverse=True) or [0]

        wait_until(lambda: attempts()[0] >= 8, "eight probes")
        assert sum(attempts()[1:]) <= 2 * 50
    assert mounted.process.wait() == 0 and len(contents(origin)) == 100


@pytest.mark.parametrize("command", ["sync", "umount"])
def test_persist_ends_at_a_lasting_error_or_the_timeout(mount, meter, command):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    with meter.refuse("create", "*", errno.EDQUOT):
        assert "quota" in stagefs(command, "--persist", mounted, status=1).stderr
    with meter.refuse("create", "*", errno.ETIMEDOUT):
        stagefs(command, "--persist", "--timeout=300ms", mounted, status=1)
    assert (mounted / "f").read_text() == "x\n"


@pytest.mark.parametrize("how", ["SIGHUP", "fusermount3"])
def test_a_lasting_error_ends_the_daemon_and_keeps_the_state(mount, meter, origin, how):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    with meter.refuse("create", "*", errno.EACCES):
        if how == "SIGHUP":
            os.kill(mounted.pid, signal.SIGHUP)
        else:
            run("fusermount3", "-u", mounted)
        assert mounted.process.wait() == 1 and WAITING not in mounted.log()
    stagefs("recover", "--state", mounted.state)
    assert contents(origin) == {"f": "x\n"}


def test_a_forced_umount_gives_a_waiting_daemon_its_deadline(mount, meter):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    with meter.refuse("create", "*", errno.ETIMEDOUT) as outage:
        os.kill(mounted.pid, signal.SIGTERM)
        outage.wait()
        mounted.umount("--force", "--timeout=100ms", status=1)
        assert mounted.process.wait() == 1 and mounted.state.exists()
