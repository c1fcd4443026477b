"""stagefs exec, stagefs-bash, stagefs-rm, and mounts on demand."""

import errno
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from harness import (
    USER, alive, contents, is_mounted, populate, run, sh, spawn, stagefs, wait_until,
)
from harness.faults import late
from harness.mount import make_directory

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
once = pytest.mark.once


@pytest.fixture
def mounted(mount):
    return mount(flush_delay="1h", ttl="1h")


@pytest.fixture
def late_outcomes(work):
    """The environment of a daemon that is slow to send the outcome of a barrier."""
    return {"LD_PRELOAD": late(work, "send", "int fd, void *line, size_t size, int flags",
                               'memmem(line, size, "failures", 8)', 1)}


def states():
    return json.loads(stagefs("list", "--json").stdout)


@once
def test_streams_arguments_and_status_pass_through(mounted):
    result = stagefs("exec", "sh", "-c", 'cat; echo "$1" >&2; exit 9', "sh", "--mount a b",
                     cwd=mounted.point, input="in", status=9)
    assert (result.stdout, result.stderr) == ("in", "--mount a b\n")
    mounted.exec("kill -SEGV $$", status=-signal.SIGSEGV)
    assert "cannot run nope" in stagefs("exec", "nope", cwd=mounted.point, status=127).stderr
    stagefs("exec", "/", cwd=mounted.point, status=126)
    stagefs("exec", status=2)


@once
def test_command_inherits_just_what_it_would_without_exec(mounted):
    probe = "grep -hE '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; umask; ulimit -n"
    setup = "env --ignore-signal=HUP,CHLD --block-signal=USR2"
    plain, task = (mounted.sh(f'{setup} {wrapper} bash -c "{probe}" 7</dev/null <&-').stdout
                   for wrapper in ("", "stagefs exec"))
    assert task == plain


def test_barrier_covers_the_tree_and_inherited_files_but_no_neighbour(mounted, origin):
    mounted.sh("echo n >neighbour; stagefs exec bash -c "
               "'echo a >own; (setsid bash -c \"echo b >orphan\" &) | cat; echo c; echo d >&5' "
               ">stdout 5>fifth 6<neighbour")
    assert contents(origin) == {"own": "a\n", "orphan": "b\n", "stdout": "c\n", "fifth": "d\n"}


@once
def test_task_enters_a_directory_that_was_replaced_at_the_origin(mounted, origin):
    populate(origin, {"run/old": "old"})
    result = mounted.sh(f"cat old; rm -r {origin}/run; mkdir {origin}/run; "
                        f"printf new >{origin}/run/new; stagefs exec bash -c 'cat *'", cwd="run")
    assert result.stdout == "oldnew"


@once
def test_task_started_underneath_the_mount_runs_in_it(origin):
    result = sh("stagefs mount . .; stagefs exec stat -f -c %T .", cwd=origin)
    assert result.stdout.startswith("fuse")


@once
def test_mount_option_serves_a_task_that_runs_elsewhere(mounted, origin, work):
    result = stagefs("exec", "--mount", mounted, "sh", "-c", f"pwd; echo x >{mounted}/f")
    assert result.stdout == f"{work}\n" and contents(origin) == {"f": "x\n"}


@once
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_signal_reaches_the_command_whose_files_are_then_flushed(mounted, origin, number):
    task = spawn("stagefs", "exec", "bash", "-c",
                 f"trap 'echo x >f; exit 5' {int(number)}; echo; while :; do sleep 0.02; done",
                 cwd=mounted.point, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
                 **PIPES)
    task.stdout.readline()
    task.send_signal(number)
    assert task.wait() == 5 and contents(origin) == {"f": "x\n"}


@once
def test_task_keeps_the_terminal(mounted, origin):
    master, slave = pty.openpty()
    task = spawn("setsid", "--ctty", "env", "--default-signal", "stagefs", "exec", "bash", "-c",
                 "trap 'echo $line >>f; sleep 0.2; exit 0' INT; read -r line; touch started; "
                 "while :; do sleep 0.02; done", cwd=mounted.point, stdin=slave)
    os.write(master, b"typed\n")
    wait_until((mounted / "started").exists)
    os.write(master, b"\x03")
    assert task.wait() == 0 and (origin / "f").read_text() == "typed\n"
    os.close(master), os.close(slave)


BESIDE_A_STOPPED_PROCESS = """
import os, signal, subprocess, sys
sleeper = subprocess.Popen(["sleep", "1000"])
sleeper.send_signal(signal.SIGSTOP)
os.waitpid(sleeper.pid, os.WUNTRACED)
subprocess.run(sys.argv[1:], check=True)
sleeper.kill()
assert sleeper.wait() == -signal.SIGKILL
"""


@once
@pytest.mark.parametrize("starter", ["exec", "run . ."])
def test_a_tasks_end_does_not_hang_up_a_batch_job_that_has_a_stopped_process(mounted, origin,
                                                                             starter):
    run("setsid", "--wait", sys.executable, "-c", BESIDE_A_STOPPED_PROCESS,
        "stagefs", *starter.split(), "--", "sh", "-c", "sleep 0.2; echo x >f",
        cwd=mounted.point if starter == "exec" else origin)
    assert contents(origin) == {"f": "x\n"}


@once
def test_killed_exec_ends_its_whole_task(mounted, origin):
    task = spawn("stagefs", "exec", "bash", "-c", "echo x >f; setsid sleep 1000 & echo $$ $!; wait",
                 cwd=mounted.point, **PIPES)
    pids = [int(word) for word in task.stdout.readline().split()]
    assert mounted.status()["tasks"] == 1
    task.kill()
    wait_until(lambda: not any(map(alive, pids)) and not mounted.status()["tasks"])
    wait_until((origin / "f").exists)


@once
def test_unflushed_task_exits_75_unless_it_failed(mount, meter):
    mounted = mount(origin=meter, flush_delay="1h")
    with meter.refuse("create", "*", errno.ENOSPC):
        assert "cannot flush f: No space" in mounted.exec("echo x >f", status=75).stderr
        mounted.exec("echo x >g; exit 4", status=4)
    mounted.sync()  # or a retry could be held, and the lookup of h would queue behind it
    with meter.hold("create"):
        stagefs("exec", "--timeout=100ms", "touch", "h", cwd=mounted.point, status=75)


@once
def test_death_of_the_daemon_fails_the_task(mounted):
    task = mounted.spawn("echo x >f; echo; read -r", task=True, **PIPES)
    task.stdout.readline()
    mounted.kill()
    assert "stagefs recover --state" in task.communicate("\n")[1] and task.returncode == 75
    assert "not running" in stagefs("exec", "--mount", mounted, "true", status=1).stderr


@once
def test_without_a_mount_it_warns_or_fails():
    result = stagefs("exec", "echo", "ran")
    assert result.stdout == "ran\n" and "without stagefs" in result.stderr
    result = stagefs("exec", "echo", "ran", env={"STAGEFS_REQUIRE": 1}, status=1)
    assert result.stdout == "" and "STAGEFS_ORIGIN" in result.stderr


@once
def test_aliases_are_tasks(mounted, origin):
    run("stagefs-bash", "-ec", "mkdir d; echo $0 >d/f", "name", cwd=mounted.point)
    assert contents(origin) == {"d": None, "d/f": "name\n"}
    run("stagefs-rm", "-rf", "d", cwd=mounted.point)
    assert contents(origin) == {}


@once
@pytest.mark.concurrent
@pytest.mark.parametrize("user", [None, USER])
def test_first_tasks_make_one_mount_which_leaves_when_unused(origin, user):
    make_directory(origin, user)
    env = {"STAGEFS_ORIGIN": origin, "STAGEFS_PROFILE": "swift", "STAGEFS_LINGER": "300ms"}
    tasks = [spawn("stagefs-bash", "-ec", f"mkdir -p r; touch r/{n} r/_wrapper.log; echo; read -r",
                   cwd=origin, env=env, user=user, **PIPES) for n in range(8)]
    assert [task.stdout.readline() for task in tasks] == ["\n"] * 8
    assert is_mounted(origin) and len(states()) == 1
    assert [task.communicate("\n") for task in tasks] == [("", "")] * 8
    wait_until(lambda: not is_mounted(origin) and not states(), "the mount to leave")
    assert sorted(contents(origin / "r")) == [str(n) for n in range(8)]


@once
@pytest.mark.concurrent
def test_tasks_race_a_mount_that_keeps_leaving(origin):
    env = {"STAGEFS_ORIGIN": origin, "STAGEFS_LINGER": "0s", "STAGEFS_REQUIRE": 1}
    script = "for n in $(seq 12); do stagefs-bash -c \"stat -f -c %T . >$0-$n\"; done"
    workers = [spawn("bash", "-ec", script, name, cwd=origin, env=env, **PIPES) for name in "ab"]
    assert [each.communicate() for each in workers] == [("", "")] * 2
    wait_until(lambda: not is_mounted(origin) and not states(), "the mount to leave")
    assert [text[:4] for text in contents(origin).values()] == ["fuse"] * 24


@once
@pytest.mark.unsanitized
def test_mount_on_demand_answers_its_last_task_before_it_leaves(origin, late_outcomes):
    env = {"STAGEFS_ORIGIN": origin, "STAGEFS_LINGER": "0s", **late_outcomes}
    assert run("stagefs-bash", "-c", f"echo x >{origin}/f", env=env).stderr == ""
    wait_until(lambda: not is_mounted(origin) and not states(), "the mount to leave")
    assert contents(origin) == {"f": "x\n"}


@once
@pytest.mark.unsanitized
@pytest.mark.parametrize("task", [True, False])
def test_an_ending_daemon_answers_a_barrier_that_succeeds(mount, meter, late_outcomes, task):
    mounted = mount(origin=meter, flush_delay="1h", env=late_outcomes)
    with meter.hold("create") as held:
        waiter = mounted.spawn("echo x >f" + "; stagefs sync ." * (not task), task=task, **PIPES)
        wait_until(lambda: held.seen, "the flush")
        mounted.process.terminate()
        wait_until(lambda: mounted.status()["ending"], "the last flush")
    assert (waiter.communicate()[1], waiter.returncode) == ("", 0)
    assert mounted.process.wait() == 0


@once
@pytest.mark.parametrize("task", [True, False])
def test_an_ending_daemon_tells_a_barrier_what_it_gave_up_on(mount, meter, task):
    mounted = mount(origin=meter, flush_delay="1h")
    with meter.hold("create") as held:
        waiter = mounted.spawn("echo x >f" + "; stagefs sync ." * (not task), task=task, **PIPES)
        wait_until(lambda: held.seen, "the flush")
        mounted.umount("--force", "--timeout", "1ms", status=1)
        assert "cannot flush f: " in waiter.communicate()[1]
    assert waiter.returncode == (75 if task else 1)


@once
def test_mount_on_demand_stays_while_someone_is_in_it(origin, work):
    (work / "site").write_text("flush-delay = 1h\n")
    env = {"STAGEFS_ORIGIN": origin, "STAGEFS_LINGER": "10ms", "STAGEFS_CONFIG": work / "site"}
    beneath = os.open(origin, os.O_RDONLY)
    child = int(run("stagefs-bash", "-c", "sleep 1000 &>/dev/null & echo $!", cwd=origin,
                    env=env).stdout)
    # Each attempt to leave begins with a flush, so the second shows that the first is over.
    for name in "first", "second":
        os.mkdir(f"/proc/{child}/cwd/{name}")
        wait_until(lambda: name in os.listdir(beneath), "an attempt to leave")
    os.close(beneath)
    assert is_mounted(origin)
    os.kill(child, signal.SIGKILL)
    wait_until(lambda: not is_mounted(origin), "the mount to leave")


@once
def test_next_task_takes_over_from_a_killed_mount_on_demand(origin):
    env = {"STAGEFS_ORIGIN": origin, "STAGEFS_LINGER": "1h"}
    run("stagefs-bash", "-c", "true", cwd=origin, env=env)
    (origin / "f").write_text("x")
    os.kill(states()[0]["pid"], signal.SIGKILL)
    assert stagefs("exec", "--mount", origin, "cat", origin / "f", env=env).stdout == "x"
    stagefs("umount", origin)
    assert contents(origin) == {"f": "x"}


@once
@pytest.mark.parametrize("env, message", [
    ({"STAGEFS_ORIGIN": "relative"}, "absolute path"),
    ({"STAGEFS_ORIGIN": "/no/such/directory"}, "No such file"),
    ({"STAGEFS_PROFILE": "nope"}, "swift"),
    ({"STAGEFS_LINGER": "long"}, "STAGEFS_LINGER"),
])
def test_mount_on_demand_that_fails_does_not_run_the_task(origin, env, message):
    result = run("stagefs-bash", "-c", "echo ran", cwd=origin,
                 env={"STAGEFS_ORIGIN": origin, **env}, status=1)
    assert message in result.stderr and result.stdout == "" and not is_mounted(origin)


@once
def test_jobs_in_separate_mount_namespaces_each_mount_on_demand(origin):
    env = {"STAGEFS_ORIGIN": origin, "STAGEFS_LINGER": "0s"}
    tasks = []
    for name in "ab":
        tasks.append(spawn("unshare", "--mount", "stagefs-bash", "-c",
                           f"touch {name}; echo; read -r", cwd=origin, env=env, **PIPES))
        assert tasks[-1].stdout.readline() == "\n"
    assert [task.communicate("\n") for task in tasks] == [("", "")] * 2
    assert contents(origin) == {"a": "", "b": ""}
