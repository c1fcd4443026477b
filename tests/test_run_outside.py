"""A run as others on its node meet it: its dead state, its directory, and its reports."""

import errno
import json
import os
import signal
import subprocess

import pytest

from harness import (
    OTHER_USER, USER, alive, contents, populate, run, spawn, stagefs, wait_until,
)
from harness.mount import make_directory
from test_run import PIPES, begin, states, words

pytestmark = pytest.mark.once


def leave_dead_state(mount, script, **options):
    mounted = mount(flush_delay="1h", **options)
    mounted.sh(script)
    mounted.kill()
    return mounted


def test_a_run_first_finishes_the_dead_states_of_its_user_and_origin(mount, origin, work):
    origin.chmod(0o777)
    own = leave_dead_state(mount, "echo earlier >f")
    elsewhere = leave_dead_state(mount, "echo x >g", origin=make_directory(work / "another"))
    colleague = leave_dead_state(mount, "echo x >h", user=USER)
    (work / "link").symlink_to(origin)
    assert run(*words(work / "link", "cat f; ls")).stdout == "earlier\nf\n"
    assert not own.state.exists() and elsewhere.state.exists() and colleague.state.exists()


def test_runs_that_start_together_all_wait_for_a_dead_state(mount, meter, work):
    leave_dead_state(mount, "echo earlier >f", origin=meter)
    command = words(meter, "cat f", at=make_directory(work / "point"))
    with meter.hold("create") as held:
        first = spawn(*command, **PIPES)
        held.wait()
        second = spawn(*command, **PIPES)
        wait_until(lambda: "-> FLOCK" in open("/proc/locks").read() or second.poll() is not None)
    assert [job.communicate()[0] for job in (first, second)] == ["earlier\n"] * 2


def test_a_dead_state_that_cannot_be_flushed_does_not_stop_a_run(mount, meter, origin, work):
    dead = leave_dead_state(mount, "echo x >f", origin=meter)
    with meter.refuse("rename link", "f", errno.EDQUOT):
        result = run(*words(meter, "echo y >g", at=make_directory(work / "point")))
    assert f"recover --state {dead.state}" in result.stderr and contents(origin) == {"g": "y\n"}


def test_a_run_leaves_a_state_to_the_run_that_it_belongs_to(origin):
    job, _ = begin(origin, "echo x >f; echo ready; read -r")
    pid = states()[0]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not alive(pid))
    assert run(*words(origin, "true")).stderr == ""
    job.communicate("\n")
    assert job.returncode == 0 and contents(origin) == {"f": "x\n"}


def test_commands_reach_all_your_runs_of_a_directory(origin, work):
    make_directory(origin, USER)
    (work / "link").symlink_to("origin")
    jobs = [begin(origin, f"mkdir -p d; echo x >d/{n}; echo y >top{n}; echo ready; read -r",
                  user=USER)[0] for n in range(2)]
    assert len(stagefs("status", "--json", "link", user=USER).stdout.splitlines()) == 2
    listed = json.loads(stagefs("pending", "--json", "../origin/d", cwd=origin, user=USER).stdout)
    assert {row["path"] for row in listed} == {"d", "d/0", "d/1"}
    assert "not in a stagefs mount" in stagefs("sync", origin, user=OTHER_USER, status=1).stderr
    stagefs("sync", "link/d", user=USER)
    assert contents(origin) == {"d": None, "d/0": "x\n", "d/1": "x\n"}
    stagefs("sync", ".", cwd=origin, user=USER)
    assert len(contents(origin)) == 5
    assert [job.communicate("\n")[1] for job in jobs] == ["", ""]


@pytest.mark.parametrize("kind", ["run", "mount"])
def test_commands_answer_while_the_filesystem_above_the_mount_point_hangs(meter, work, kind):
    deep = make_directory(meter.point / "user/work")
    (work / "link").symlink_to(deep.parent)
    if kind == "run":
        job, _ = begin(deep, "echo ready; read -r")
    else:
        stagefs("mount", deep, deep)
    with meter.hold("*"):
        for path in deep, "link/work/":
            assert json.loads(stagefs("status", "--json", path).stdout)["mountpoint"] == str(deep)
            stagefs("sync", path)
        assert json.loads(stagefs("pending", "--json", deep / "below").stdout) == []
    if kind == "run":
        job.communicate("\n")


def test_a_symlink_in_one_mount_leads_commands_to_another(mount):
    first, second = mount(flush_delay="1h"), mount(flush_delay="1h")
    (first / "link").symlink_to(second.point)
    second.sh("echo x >f")
    first.sync("link")
    assert second.pending() == {} and list(first.pending()) == ["link"]


@pytest.mark.parametrize("script", [
    "printf same >new", "printf same >old", "printf same >tmp; mv tmp new", "ln -s same new",
    "mkdir -p a/b; printf same >a/b/new", "printf same >new; ln new twin",
    "printf er >>old", "printf same >f; touch all.done"])
def test_equal_bytes_are_no_conflict_for_recover(mount, origin, script):
    populate(origin, {"old": "old"})
    dead = leave_dead_state(mount, script, rules="*.done marker")
    subprocess.run(["bash", "-ec", script], cwd=origin, check=True)
    before = contents(origin)
    assert stagefs("recover", "--state", dead.state).stderr == ""
    assert contents(origin) == before


def test_a_long_report_begins_with_the_count_and_the_remedy(meter, origin, work):
    populate(origin, {"d": None})
    script = f"for n in $(seq 120); do echo x >d/$n; done; echo ours >f; echo theirs >{origin}/f"
    with meter.refuse("create mkdir", "d/*", errno.EDQUOT):
        lines = run(*words(meter, script, at=make_directory(work / "point")),
                    status=75).stderr.splitlines()
    assert "120 changes" in lines[0] and "stagefs recover --state" in lines[1], lines
    assert "cannot flush d/" in lines[2] and len(lines) == 13 and "111 more" in lines[-1]


@pytest.mark.parametrize("count", [2, 120])
def test_each_conflict_is_reported_once(origin, work, count):
    script = f"for n in $(seq {count}); do echo ours >f$n; echo theirs >{origin}/f$n; done"
    lines = run(*words(origin, script, at=make_directory(work / "point")),
                status=75).stderr.splitlines()
    named = [line.split()[3] for line in lines if "conflict on" in line]
    assert len(named) == len(set(named)) == min(count, 10)
    assert len(lines) == 2 or ("120 conflicts" in lines[0] and lines[11:] == [
        "stagefs: and 110 more"])
    assert len(contents(origin)) == 2 * count
