"""What the Slurm plugin has stagefs do, without Slurm. test_slurm_plugin.py has the whole."""

import errno
import os
import pwd
import signal
import subprocess
from pathlib import Path

import pytest

from harness import USER, contents, is_mounted, run, sh, spawn, wait_until
from harness.mount import make_directory

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]

RECORD = Path("/run/stagefs-jobs/1.node")
# As the plugin does: the task is a child that waits at the gate.
WATCH = """exec 3> >(read -rd '' && cd {record}/mount && exec bash -ec "$0")
           exec stagefs-slurm watch --role=task --pid=$! --gate=3 --stall-timeout=1h {record}"""


@pytest.fixture
def job(meter, origin, work, build, sandbox):
    """Starts a task in the job's mount."""
    (work / "stagefs-slurm").symlink_to(build / "stagefs")
    os.environ["PATH"] += f":{work}"
    sh("mount -t tmpfs -o mode=755 tmpfs /run")
    make_directory(origin, USER)
    run("stagefs-slurm", "prolog", RECORD, pwd.getpwnam(USER).pw_uid, meter, "--ttl=1h",
        "--flush-delay=1h", f"--log={sandbox.logs}/daemon")
    wait_until((RECORD / "mount").is_symlink, "the mount")
    return lambda script, **options: spawn(
        "bash", "-c", WATCH.format(record=RECORD), script, user=USER,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def test_a_script_and_a_step_elsewhere_see_each_others_files(job, origin):
    sh(f"echo old >{origin}/theirs", user=USER)
    task = job(f"""cat theirs; echo 1 >ours; test ! -e {origin}/ours
                   stagefs-slurm launch --stall-timeout=1h {RECORD}; cat {origin}/ours
                   echo 2 >{origin}/theirs; cat theirs
                   stagefs-slurm return {RECORD}; cat theirs
                   echo 3 >last; exit 4""")
    assert task.communicate() == ("old\n1\nold\n2\n", "") and task.returncode == 4
    assert contents(origin) == {"ours": "1\n", "theirs": "2\n", "last": "3\n"}


def test_a_refused_file_fails_its_task_and_its_arrival_is_told(job, meter, origin, work):
    mount = os.path.realpath(RECORD / "mount")
    sh("touch output", user=USER)
    with meter.refuse("create write", "*", errno.EDQUOT):
        task = job("echo data >result", env={"STAGEFS_JOB_OUTPUT": work / "output"})
        assert "Disk quota exceeded" in task.communicate()[1] and task.returncode == 75
    assert is_mounted(mount)
    run("stagefs-slurm", "epilog", "--timeout=1h", RECORD)
    assert contents(origin) == {"result": "data\n"}
    assert "have arrived" in (work / "output").read_text()
    assert not is_mounted(mount) and not RECORD.exists()


def test_a_signal_reaches_the_task_and_its_death_shows(job):
    task = job("trap 'kill -HUP $$' USR1; echo up; while :; do sleep 0.05; done")
    assert task.stdout.readline() == "up\n"
    task.send_signal(signal.SIGUSR1)
    assert task.wait() == -signal.SIGHUP
