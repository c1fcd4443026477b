"""stagefs run."""

import errno
import grp
import json
import os
import signal
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import (
    USER, alive, contents, is_mounted, populate, run, spawn, stagefs, wait_for_contents, wait_until,
)
from harness.mount import make_directory

pytestmark = pytest.mark.once
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def words(origin, script, *options, at=None):
    return ("stagefs", "run", "--flush-delay", "1h", *options, origin, at or origin, "--",
            "bash", "-c", f'cd "$STAGEFS_MOUNT"; {script}')


def begin(origin, script, *options, at=None, **where):
    """Returns the job, and its first line once it has printed one."""
    job = spawn(*words(origin, script, *options, at=at), **PIPES, **where)
    line = job.stdout.readline()
    assert line, job.stderr.read()
    return job, line.strip()


def states():
    return json.loads(stagefs("list", "--json").stdout)


@pytest.mark.parametrize("user", [None, USER])
@pytest.mark.parametrize("namespace", ["yes", "no"])
def test_run_reenters_its_directory_and_flushes_at_the_end(origin, user, namespace):
    inner = make_directory(make_directory(origin, user) / "inner", user)
    job = spawn("stagefs", "run", f"--namespace={namespace}", "--flush-delay=1h", "..", "..",
                "bash", "-c", 'echo x >f; echo "$STAGEFS_MOUNT"; read -r; exit 3',
                cwd=inner, user=user, **PIPES)
    assert job.stdout.readline() == f"{origin}\n"
    assert is_mounted(origin) == (namespace == "no")
    assert [each["unflushed"]["bytes"] for each in states()] == [2]
    assert job.communicate("\n") == ("", "") and job.returncode == 3
    assert contents(origin) == {"inner": None, "inner/f": "x\n"}
    assert not is_mounted(origin) and states() == []


def test_users_run_can_write_in_a_directory_of_another_group(origin):
    make_directory(origin, USER)
    group = grp.getgrnam("daemon").gr_gid
    os.chown(origin, 0, group)
    origin.chmod(0o2770)
    run("setpriv", f"--reuid={USER}", "--regid=65534", f"--groups={group}",
        *words(origin, "mkdir d; echo x >d/f"))
    assert (origin / "d/f").stat().st_gid == group and (origin / "d/f").owner() == USER


def test_commands_work_inside_a_run(origin, work):
    point = make_directory(work / "point", USER)
    make_directory(origin, USER)
    run(*words(origin, f"set -e; stagefs exec touch a; test -e {origin}/a; touch b; "
               f"test ! -e {origin}/b; stagefs sync .; test -e {origin}/b", at=point), user=USER)


def test_user_option_applies_to_the_command(origin):
    make_directory(origin, USER)
    assert run(*words(origin, "touch f; id -un", "--user", USER)).stdout == USER + "\n"
    assert (origin / "f").owner() == USER


def test_failures_before_the_command(origin, work):
    assert "cannot run nope" in stagefs("run", origin, origin, "nope", status=127).stderr
    assert "command is missing" in stagefs("run", origin, origin, status=2).stderr
    assert "No such file" in stagefs("run", "gone", origin, "touch", "ran", status=1).stderr
    assert "--rescue" in stagefs("run", "--rescue", "gone/x", origin, origin, "touch", "ran",
                                 status=1).stderr
    assert not (work / "ran").exists() and states() == []


@pytest.mark.timeout(300)
def test_64_staggered_runs_share_one_path_and_survive_the_first(origin):
    make_directory(origin, USER)
    jobs = [begin(origin, f"mkdir -p out; echo {n} >out/{n}; echo $$; read -r; ls out; "
                  f"echo done >>out/{n}", "--cache-size=1M", user=USER) for n in range(64)]
    first, shell = jobs.pop(0)
    first.kill()
    # Before communicate(), whose end of input would let the shell go on.
    wait_until(lambda: not alive(int(shell)), "the end of the first job's shell")
    first.communicate()
    for n, (job, _) in enumerate(jobs, 1):
        seen, errors = job.communicate("\n")
        assert (job.returncode, errors) == (0, "") and str(n) in seen.split()
    assert contents(origin / "out") == {str(n): f"{n}\n" + "done\n" * (n > 0) for n in range(64)}
    assert states() == []


@pytest.mark.parametrize("code, expected", [(0, 75), (3, 3)])
def test_failed_flush_is_reported_and_rescued(meter, origin, work, code, expected):
    point = make_directory(work / "point")
    with meter.refuse("create", "d/*", errno.EDQUOT):
        result = run(*words(meter, f"mkdir d; echo x >d/f; echo y >g; exit {code}", "--rescue",
                            work / "rescue", at=point), status=expected)
    (state,), (archive,) = states(), (work / "rescue").iterdir()
    for part in ("cannot flush d/f: Disk quota exceeded", socket.gethostname(), str(archive),
                 f"stagefs recover --state {state['state']}"):
        assert part in result.stderr
    with tarfile.open(archive) as tar:
        assert tar.extractfile("d/f").read() == b"x\n" and "g" not in tar.getnames()
    stagefs("recover", "--all")
    assert contents(origin) == {"d": None, "d/f": "x\n", "g": "y\n"} and states() == []


def test_sigusr1_reaches_the_command(origin):
    job, _ = begin(origin, "trap 'echo saved >f; exit 0' USR1; echo ready; read -r")
    job.send_signal(signal.SIGUSR1)
    assert job.wait() == 0 and contents(origin) == {"f": "saved\n"}


def test_sigterm_to_every_process_flushes_closed_files_and_allows_a_checkpoint(origin):
    job, shell = begin(origin, "trap 'trap : TERM; until read -r; do :; done; echo late >last; "
                       "exit 0' TERM; echo early >first; echo $$; while :; do sleep 0.05; done",
                       "--grace=1h")
    for pid in states()[0]["pid"], int(shell), job.pid:
        os.kill(pid, signal.SIGTERM)
    wait_until((origin / "first").exists, "the closed file")
    assert job.communicate("\n")[1] == "" and job.returncode == 0
    assert contents(origin) == {"first": "early\n", "last": "late\n"}


@pytest.mark.parametrize("rules", ["", "f hold", "f log"])
def test_a_file_that_is_open_at_sigterm_is_flushed_once_it_is_closed(origin, work, rules):
    populate(work, {"rules": rules})
    job, _ = begin(origin, "trap 'echo b >&3; exec 3>&-; read -r; exit 0' TERM; exec 3>>f; "
                   "echo a >&3; echo ready; while :; do sleep 0.05; done",
                   "--grace=1h", "--rules", work / "rules")
    job.terminate()
    wait_for_contents(origin, {"f": "a\nb\n"})
    assert job.communicate("\n")[1] == "" and job.returncode == 0


def test_grace_covers_a_program_whose_shell_has_died(origin):
    job, _ = begin(origin, """bash -c 'trap "sleep 0.2; echo saved >f; exit" TERM; echo ready
                              while :; do sleep 0.05; done'; true""", "--grace=1h")
    job.terminate()
    assert job.wait() == -signal.SIGTERM and contents(origin) == {"f": "saved\n"}


def test_end_of_grace_kills_and_names_what_it_cut_off(origin):
    job, child = begin(origin, "trap '' TERM; echo a >whole; exec 3>half; echo b >&3; "
                       "setsid sleep 1000 & echo $!; wait", "--grace=100ms")
    job.terminate()
    errors = job.communicate()[1]
    assert "half was cut off" in errors and "whole" not in errors
    assert job.returncode == -signal.SIGKILL and not alive(int(child))
    assert contents(origin) == {"whole": "a\n", "half": "b\n"}


@pytest.mark.slow
def test_sigterm_with_an_origin_that_stays_down_names_and_rescues(meter, work):
    point = make_directory(work / "point")
    job, _ = begin(meter, "echo x >f; echo ready; read -r", "--rescue", work / "rescue", at=point)
    with meter.refuse("create", "*", errno.ETIMEDOUT):
        job.terminate()
        job.wait()
        errors = job.stderr.read()
    assert "f is not flushed yet" in errors or "cannot flush f" in errors
    with tarfile.open(next((work / "rescue").iterdir())) as tar:
        assert tar.extractfile("f").read() == b"x\n"


def test_run_finishes_the_flush_of_a_killed_daemon(origin):
    job, _ = begin(origin, "echo x >f; echo ready; read -r")
    pid = states()[0]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not alive(pid))
    assert "daemon has died" in job.communicate("\n")[1]
    assert job.returncode == 0 and contents(origin) == {"f": "x\n"} and states() == []


def test_killed_process_group_ends_the_tree_and_still_flushes(origin):
    populate(origin, {"input": "in"})
    job, child = begin(origin, "cp input f; setsid sleep 1000 & echo $!; wait",
                       start_new_session=True)
    state = Path(states()[0]["state"])
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    assert not alive(int(child)) and not state.exists()
    assert contents(origin) == {"input": "in", "f": "in"}


def test_without_user_namespaces_one_run_at_a_time_uses_a_path(origin, work):
    # The kernel refuses a user namespace to a process in a chroot.
    jail = make_directory(work / "jail")
    run("mount", "--rbind", "/", jail)
    make_directory(origin, USER)
    confined = "chroot", f"--userspec={USER}:65534", jail
    job = spawn(*confined, *words(origin, "echo x >f; echo; read -r"), **PIPES)
    assert job.stdout.readline() == "\n", job.stderr.read()
    assert "already a stagefs mount" in run(*confined, *words(origin, "true"), status=1).stderr
    assert job.communicate("\n") == ("", "") and contents(origin) == {"f": "x\n"}


def test_conflict_is_reported_even_if_sigterm_came_after_it(origin):
    populate(origin, {"f": "old\n"})
    job, _ = begin(origin, "trap 'exit 0' TERM; exec 3>>f; echo ours >&3; cat f; read -r; "
                   "exec 3>&-; while :; do sleep 0.05; done", "--flush-delay=0s")
    (origin / "f").write_text("theirs, and longer\n")
    print(file=job.stdin, flush=True)
    wait_until(lambda: any(origin.glob("f.conflict-*")), "the conflict")
    job.terminate()
    assert job.communicate()[1].count("conflict on f") == 1 and job.returncode == 75
    assert states() == []


@pytest.mark.slow
def test_timeout_waits_out_a_long_outage(meter, origin, work):
    with meter.refuse("create", "*", errno.ETIMEDOUT):
        job, _ = begin(meter, "echo x >f; echo ready", "--timeout=1h",
                       at=make_directory(work / "point"))
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(25)
    assert job.wait() == 0 and contents(origin) == {"f": "x\n"}


def test_file_closed_at_the_last_moment_is_no_failure(origin, io):
    for n in range(10):
        run(*words(origin, f"exec 3>>f; echo {n} >&3", "--io", io))
    assert (origin / "f").read_text().split() == list("0123456789") and states() == []
