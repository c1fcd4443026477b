"""A process that goes on writing by passthrough after its daemon has been killed."""

import json
import os
import signal
import subprocess

import pytest

from harness import alive, contents, is_mounted, run, spawn, stagefs, wait_until
from harness.mount import make_directory

pytestmark = pytest.mark.once
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
WRITER = "exec 3>out; echo first >&3; cd /; echo $$; read -r; echo second >&3"


@pytest.fixture(autouse=True)
def passthrough(origin):
    if stagefs("run", "--io=passthrough", origin, origin, "true", status=None).returncode:
        pytest.skip("this build or kernel has no passthrough")


def states():
    return json.loads(stagefs("list", "--json").stdout)


def naming(pid):
    return f"out is still open for writing in process {pid} (bash)"


@pytest.fixture
def outlived(mount):
    mounted = mount(io="passthrough", flush_delay="1h")
    writer = mounted.spawn(WRITER, **PIPES)
    assert int(writer.stdout.readline()) == writer.pid
    mounted.kill()
    return mounted, writer


def finish(writer, origin):
    writer.communicate("\n")
    assert writer.returncode == 0
    stagefs("recover", "--all")
    assert contents(origin) == {"out": "first\nsecond\n"} and states() == []


@pytest.mark.parametrize("command", ["recover --all", "recover --state {state}", "umount {point}"])
def test_a_recovery_keeps_the_state_and_names_the_writer(outlived, origin, command):
    mounted, writer = outlived
    errors = stagefs(*command.format(**vars(mounted)).split(), status=1).stderr
    assert naming(writer.pid) in errors and f"stagefs recover --state {mounted.state}" in errors
    assert contents(origin) == {"out": "first\n"} and not is_mounted(mounted.point)
    (row,) = states()
    assert row["unflushed"]["entries"] and row["writers"][0]["pid"] == writer.pid
    stagefs("recover", "--all", status=1)
    finish(writer, origin)


def test_list_and_check_name_the_writer(outlived, origin):
    mounted, writer = outlived
    assert naming(writer.pid) in stagefs("list").stdout
    report = json.loads(stagefs("check", "--json", "--state", mounted.state).stdout)
    assert report["writers"] == [{"path": "out", "pid": writer.pid, "command": "bash"}]
    copy = stagefs("check", "--copy-to", "copy", "--state", mounted.state, status=1)
    assert naming(writer.pid) in copy.stderr and contents("copy") == {"out": "first\n"}
    finish(writer, origin)


def test_writers_of_one_name_in_two_dead_mounts_are_told_apart(outlived, mount):
    other = mount(io="passthrough", flush_delay="1h")
    writer = other.spawn(WRITER, **PIPES)
    writer.stdout.readline()
    other.kill()
    run("umount", "-l", outlived[0].point, other.point)
    assert {row["state"]: row["writers"][0]["pid"] for row in states()} == {
        str(outlived[0].state): outlived[1].pid, str(other.state): writer.pid}


def test_a_writer_that_has_ended_is_not_named(outlived, origin):
    mounted, writer = outlived
    writer.communicate("\n")
    run("umount", mounted.point)
    (row,) = states()
    assert row["writers"] == [] and row["unflushed"]["bytes"] == len("first\nsecond\n")
    stagefs("check", "--copy-to", "copy", "--state", mounted.state)


def test_the_next_mount_warns_and_keeps_the_state_at_its_end(outlived, origin):
    mounted, writer = outlived
    mounted.start()
    wait_until(lambda: naming(writer.pid) in mounted.log(), "the warning")
    assert naming(writer.pid) in mounted.umount(status=1).stderr
    assert mounted.process.wait() == 1
    finish(writer, origin)


def test_the_next_mount_delivers_the_rest_once_the_writer_has_ended(outlived, origin):
    mounted, writer = outlived
    mounted.start().sync()
    writer.communicate("\n")
    mounted.umount()
    assert contents(origin) == {"out": "first\nsecond\n"} and states() == []


def test_a_forced_umount_names_a_writer_whose_bytes_are_all_flushed(mount, origin):
    mounted = mount(io="passthrough")
    writer = mounted.spawn(WRITER, **PIPES)
    writer.stdout.readline()
    mounted.sync()
    assert naming(writer.pid) in mounted.umount("--force", status=1).stderr
    finish(writer, origin)


@pytest.mark.parametrize("killed", [False, True])
def test_a_run_whose_command_leaves_a_writer_behind_fails(origin, work, killed):
    point = make_directory(work / "point")
    os.mkfifo(work / "gate")
    job = spawn("stagefs", "run", "--io=passthrough", origin, point, "--", "bash", "-c",
                f"cd {point}; exec 3>out; echo first >&3; "
                f"(read -r <{work}/gate; echo second >&3) >&- 2>&- & exec 3>&-; echo $!; read -r",
                stderr=subprocess.PIPE, **PIPES)
    pid = int(job.stdout.readline())
    if killed:
        daemon = states()[0]["pid"]
        os.kill(daemon, signal.SIGKILL)
        wait_until(lambda: not alive(daemon), "the daemon's death")
    assert naming(pid) in job.communicate("\n")[1] and job.returncode == 75
    (work / "gate").write_text("\n")
    wait_until(lambda: not alive(pid), "the writer's end")
    stagefs("recover", "--all")
    assert contents(origin) == {"out": "first\nsecond\n"} and states() == []
