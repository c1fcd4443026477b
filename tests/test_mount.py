"""stagefs mount and umount, and the daemon's life between them."""

import errno
import json
import os
import pwd
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from harness import (
    OTHER_USER, USER, alive, contents, is_mounted, populate, run, sh, spawn, stagefs, wait_until,
)
from harness.mount import make_directory

once = pytest.mark.once
CAP_SYS_ADMIN = 1 << 21


@pytest.fixture
def point(work):
    return make_directory(work / "point")


def status(path, **options):
    return json.loads(stagefs("status", "--json", path, **options).stdout)


def states():
    return json.loads(stagefs("list", "--json").stdout)


def test_background_mount_serves_at_once_and_umount_leaves_nothing(origin, point):
    populate(origin, {"input": "in"})
    assert stagefs("mount", "--flush-delay", "1h", origin, point).stderr == ""
    assert (point / "input").read_text() == "in"
    (point / "output").write_text("out")
    daemon = status(point)
    state = Path(daemon["state"])
    assert state.parent == Path("/dev/shm/stagefs-0")
    assert stat.S_IMODE(state.stat().st_mode) == 0o700

    assert stagefs("umount", point).stderr == ""
    assert contents(origin) == {"input": "in", "output": "out"}
    assert not is_mounted(point) and not alive(daemon["pid"]) and not state.exists()


@once
def test_background_daemon_lets_go_of_the_callers_descriptors(origin, point):
    # The pipe on descriptor 7 reaches its end only if the daemon has closed it.
    sh(f"stagefs mount --rules <(echo '*.tmp local') {origin} {point} 7>&1 | cat")
    sh("echo x >a.tmp; echo y >b", cwd=point)
    stagefs("umount", point)
    assert contents(origin) == {"b": "y\n"}


@once
def test_ordinary_user_mounts_over_the_origin_itself(origin):
    make_directory(origin, USER)
    result = sh(f'stagefs mount --flush-delay 1h . .; cd "$PWD"; echo x >f; cd /; '
                f"stagefs pending {origin}; stagefs umount {origin}", user=USER, cwd=origin)
    assert "underneath" in result.stderr and "f" in result.stdout.split()
    assert contents(origin) == {"f": "x\n"}
    assert (origin / "f").owner() == USER and not is_mounted(origin)


@once
@pytest.mark.parametrize("user", [None, USER])
def test_paths_with_any_bytes(work, user):
    name = "a b,c\\d'e\n\udcff"
    origin, point = (make_directory(work / (kind + name), user) for kind in "op")
    stagefs("mount", "--state", work / ("s" * 120 + name), origin, point, user=user)
    sh("echo x >f", cwd=point, user=user)
    stagefs("umount", point, user=user)
    assert contents(origin) == {"f": "x\n"}


BAD_INPUT = {
    "missing origin": ("gone point", 1, "No such file"),
    "origin is a file": ("file point", 1, "irectory"),
    "missing mount point": ("origin gone", 1, "make that directory"),
    "mount point is a file": ("origin file", 1, "Not a directory"),
    "mount point in the origin": ("origin origin/inner", 1, "inside the origin"),
    "state in the mount point": ("--state point/s origin point", 1, "put it elsewhere"),
    "state holds other files": ("--state origin origin point", 1, "new or empty"),
    "state is a file": ("--state file origin point", 1, "not a directory"),
    "state has no parent": ("--state gone/s origin point", 1, "cannot make the state"),
    "data is a file": ("--data file origin point", 1, "--data"),
    "missing rules": ("--rules gone origin point", 1, "gone"),
    "unknown profile": ("--profile nope origin point", 1, "swift"),
    "unknown user": ("--user nobody-at-all origin point", 1, "no user"),
    "stats cannot be written": ("--stats gone/s origin point", 1, "--stats"),
    "log cannot be written": ("--log gone/log origin point", 1, "cannot log"),
    "unknown option": ("--fast origin point", 2, "--help"),
    "malformed size": ("--cache-size 2X origin point", 2, "64M"),
    "cache that holds nothing": ("--cache-size 512 origin point", 2, "at least 4K"),
    "malformed duration": ("--ttl soon origin point", 2, "5s"),
    "unknown choice": ("--io quick origin point", 2, "auto|daemon|passthrough"),
    "missing argument": ("origin", 2, "missing"),
}


@once
@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_is_explained_and_leaves_nothing(work, origin, point, case):
    arguments, code, message = BAD_INPUT[case]
    populate(work, {"file": "", "origin/inner": None})
    assert message in stagefs("mount", *arguments.split(), status=code).stderr
    assert "stagefs" not in [row.split()[2].removeprefix("fuse.") for row in open("/proc/mounts")
                             if str(work) in row]
    assert states() == [] and contents(origin) == {"inner": None}
    assert stat.S_IMODE(origin.stat().st_mode) == 0o755


@once
def test_what_an_ordinary_user_may_not_do_is_explained(work, origin, point):
    def refusal(*arguments):
        return stagefs("mount", *arguments, origin, point, user=USER, status=1).stderr

    assert "a directory of your own" in refusal()
    make_directory(point, USER)
    assert "another user" in refusal("--state", make_directory(work / "state", OTHER_USER))
    assert "only root" in refusal("--user", OTHER_USER)
    origin.chmod(0o700)
    assert "Permission denied" in refusal()
    (work.parent / "fuse").chmod(0o600)
    assert "0666" in refusal()
    assert not is_mounted(point)


@once
def test_busy_mount_point_and_busy_state_are_refused(mount, origin, point):
    first = mount()
    assert "already a stagefs mount" in stagefs("mount", origin, first, status=1).stderr
    refusal = stagefs("mount", "--state", first.state, origin, point, status=1).stderr
    assert f"in use by process {first.pid}" in refusal
    assert not is_mounted(point) and first.status()["pid"] == first.pid


@pytest.mark.parametrize("user", [None, USER])
@pytest.mark.parametrize("how", ["SIGTERM", "fusermount3"])
def test_other_ways_to_end_also_flush(mount, origin, how, user):
    mounted = mount(flush_delay="1h", user=user)
    mounted.sh("mkdir d; echo x >d/f")
    if how == "SIGTERM":
        os.kill(mounted.pid, signal.SIGTERM)
    else:
        run("fusermount3", "-u", mounted, user=user)
    assert mounted.process.wait() == 0
    assert contents(origin) == {"d": None, "d/f": "x\n"}
    assert not mounted.mounted() and not mounted.state.exists() and mounted.log() == ""


def test_sigterm_keeps_every_acknowledged_byte_of_an_open_file(mount, origin):
    mounted = mount(flush_delay="1h")
    writer = mounted.spawn("exec 3>f; printf early >&3; echo; read -r; printf ', late' >&3",
                           stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    os.kill(mounted.pid, signal.SIGTERM)
    code = mounted.process.wait()
    assert contents(origin) == {"f": "early"}
    writer.communicate("\n")
    # A write by passthrough succeeds even without a daemon, so there the state must stay.
    acknowledged = writer.returncode == 0
    assert code == acknowledged == mounted.state.exists(), mounted.log()
    if acknowledged:
        stagefs("recover", "--state", mounted.state)
        assert contents(origin) == {"f": "early, late"}


def test_sigterm_keeps_what_the_origin_refuses(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    with meter.refuse("create", "*", errno.EDQUOT):
        os.kill(mounted.pid, signal.SIGTERM)
        assert mounted.process.wait() == 1
    for part in "f: Disk quota", socket.gethostname(), f"stagefs recover --state {mounted.state}":
        assert part in mounted.log()
    stagefs("recover", "--state", mounted.state)
    assert contents(origin) == {"f": "x\n"}


@once
def test_failed_umount_stays_mounted_until_forced(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    with meter.refuse("create", "*", errno.EACCES):
        assert "cannot flush f: Permission denied" in mounted.umount(status=1).stderr
        assert (mounted / "f").read_text() == "x\n"
        assert "stagefs recover --state" in mounted.umount("--force", status=1).stderr
        assert not mounted.mounted()
    mounted.start().umount()
    assert contents(origin) == {"f": "x\n"}


@once
def test_umount_gives_up_on_a_hung_origin(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    with meter.hold("create"):
        assert "still mounted" in mounted.umount("--timeout", "100ms", status=1).stderr
        assert mounted.mounted()
    mounted.umount()
    assert contents(origin) == {"f": "x\n"}


@pytest.mark.parametrize("user", [None, USER])
def test_umount_spares_a_mount_in_use(mount, user):
    mounted = mount(user=user)
    job = mounted.spawn("echo ready; exec sleep 100", stdout=subprocess.PIPE)
    job.stdout.readline()
    assert "in use" in mounted.umount(status=1).stderr
    mounted.umount("--force")
    assert not mounted.mounted()


@once
def test_umount_of_other_paths(mount, origin):
    mounted = mount()
    (mounted / "d").mkdir()
    assert "not a mount point" in stagefs("umount", mounted / "d", status=1).stderr
    assert "not in a stagefs mount" in stagefs("umount", origin, status=1).stderr


@once
@pytest.mark.parametrize("user", [None, USER])
def test_next_mount_clears_a_dead_one_and_finishes_its_flush(origin, point, user):
    make_directory(origin, user), make_directory(point, user)
    words = "mount", "--flush-delay", "1h", origin, point
    stagefs(*words, user=user)
    sh("echo x >f", cwd=point, user=user)
    os.kill(status(point, user=user)["pid"], signal.SIGKILL)
    stagefs(*words, user=user)
    stagefs("umount", point, user=user)
    assert contents(origin) == {"f": "x\n"} and not is_mounted(point)


@once
@pytest.mark.parametrize("user", [None, USER])
def test_dead_daemon_does_not_hide_the_shared_directory(mount, origin, user):
    populate(origin, {"input": "in"})
    mount(at=origin, user=user).kill()
    wait_until(lambda: not is_mounted(origin), "the dead mount to go")
    assert contents(origin) == {"input": "in"}


def threads(pid):
    return [dict(line.split(":\t", 1) for line in path.read_text().splitlines() if ":\t" in line)
            for path in Path(f"/proc/{pid}/task").glob("*/status")]


@pytest.mark.parametrize("mode, kept", [("auto", 0), ("passthrough", CAP_SYS_ADMIN)])
def test_user_option_takes_the_users_ids_and_no_privilege(origin, point, mode, kept):
    account = pwd.getpwnam(USER)
    make_directory(origin, USER), make_directory(point, USER)
    if mode == "passthrough" and stagefs("run", "--io", mode, origin, point, "true",
                                         status=None).returncode:
        pytest.skip("this build or kernel has no passthrough")
    run("env", "-i", "/usr/bin/setpriv", "--groups=4242", Path.cwd().parent / "build/stagefs",
        "mount", "--user", USER, "--io", mode, origin, point)
    sh("echo x >f", cwd=point, user=USER)
    daemon = status(point)
    for thread in threads(daemon["pid"]):
        assert thread["Uid"].split() == [str(account.pw_uid)] * 4
        assert thread["Gid"].split() == [str(account.pw_gid)] * 4
        assert thread["Groups"].split() == [str(account.pw_gid)]
        assert int(thread["CapPrm"], 16) == kept
    assert Path(daemon["state"]).owner() == USER
    assert (daemon["io"] == "passthrough") == bool(kept)
    stagefs("umount", point)
    assert contents(origin) == {"f": "x\n"} and (origin / "f").owner() == USER


@once
def test_user_option_reaches_only_what_the_user_may(origin, point):
    words = "mount", "--user", USER, origin, point
    assert "a directory of your own" in stagefs(*words, status=1).stderr
    make_directory(point, USER)
    origin.chmod(0o700)
    assert "Permission denied" in stagefs(*words, status=1).stderr
    assert not is_mounted(point)


def ask(state, line, user=None):
    script = ("import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('control')\n"
              "try: s.sendall(sys.stdin.buffer.read())\nexcept OSError: pass\n"
              "print(s.makefile().readline())")
    return json.loads(run("/usr/bin/python3", "-c", script, cwd=state, user=user,
                          input=line + "\n").stdout)


@once
def test_control_socket_answers_only_the_owner_and_root(mount):
    mounted = mount(user=USER)
    assert "only its owner" in stagefs("sync", mounted, user=OTHER_USER, status=1).stderr
    mounted.state.chmod(0o755)
    (mounted.state / "control").chmod(0o666)
    question = '{"request": "status"}'
    assert "only its owner" in ask(mounted.state, question, OTHER_USER)["error"]
    assert ask(mounted.state, question, USER)["pid"] == ask(mounted.state, question)["pid"]


@once
def test_control_socket_refuses_bad_requests_and_goes_on(mount):
    mounted = mount()
    for line in ["", "[]", "{", "{}", '{"request": 1}', '{"request": "end"}', "x" * 100000,
                 '{"request": "set", "max_ops": -1}', '{"request": "set", "log_level": "loud"}',
                 json.dumps({"request": "set", "log": str(mounted / "log")})]:
        assert "error" in ask(mounted.state, line), line
    assert mounted.status()["pid"] == mounted.pid


@once
@pytest.mark.parametrize("abstract", [False, True])
def test_readiness_comes_once_the_mount_serves(work, origin, point, abstract):
    name = f"{work}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" * abstract + name)
        daemon = spawn("stagefs", "mount", "-f", origin, point,
                       env={"NOTIFY_SOCKET": "@" * abstract + name})
        assert manager.recv(100).decode().split() == ["READY=1", f"MAINPID={daemon.pid}"]
    assert status(point)["pid"] == daemon.pid


@once
def test_mount_in_a_slurm_step_refuses_and_says_what_to_do(origin, point):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}
    refusal = stagefs("mount", origin, point, env=step, status=1).stderr
    assert "batch script" in refusal and "stagefs run" in refusal and not is_mounted(point)
    interactive = {**step, "SLURM_STEP_ID": 4294967290}
    for words, env in (["--this-step"], step), ([], {"SLURM_JOB_ID": 7}), ([], interactive):
        stagefs("mount", *words, origin, point, env=env)
        stagefs("umount", point)


@once
def test_default_cache_is_a_quarter_of_the_bodies_filesystem(mount, work):
    disk = make_directory(work / "disk")
    run("mount", "-t", "tmpfs", "-o", "size=64M", "tmpfs", disk)
    first, second = mount(data=disk, flush_delay="1h"), mount(data=disk)
    assert first.status()["cache"]["limit"] == 16 << 20
    (first / "f").write_text("the body")
    assert "the body" in contents(disk).values()
    second.umount()
    assert (first / "f").read_text() == "the body"
    first.umount()
    assert contents(disk) == {}


@once
def test_default_cache_respects_the_memory_limit(mount):
    run("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
    populate("/sys/fs/cgroup", {"memory.max": f"{128 << 20}\n",
                                "memory/memory.limit_in_bytes": f"{128 << 20}\n"})
    assert mount().status()["cache"]["limit"] == 32 << 20


@once
def test_site_defaults_yield_to_the_command_line(mount, work):
    (work / "site").write_text("cache-size = 8M\nmax-ops = 500\n")
    seen = mount(max_ops=900, env={"STAGEFS_CONFIG": work / "site"}).status()
    assert (seen["cache"]["limit"], seen["sent"]["max_ops"]) == (8 << 20, 900)


@once
def test_stats_trace_and_log_files(mount, work):
    mounted = mount(flush_delay="1h", stats="stats-%h-%p%%", trace="trace", log_level="info",
                    start=False)
    mounted.start(log=work / "log")
    mounted.sh("echo 12345 >f")
    mounted.umount()
    stats = json.loads((work / f"stats-{socket.gethostname()}-{mounted.pid}%").read_text())
    assert stats["version"] == 1 and stats["sent"]["bytes_written"] == 6
    assert '"flush"' in json.dumps(json.loads((work / "trace").read_text()))
    assert "serving" in (work / "log").read_text()


def test_idle_daemon_never_wakes(mount):
    mounted = mount(flush_delay="0s")
    mounted.exec("echo x >f; cat f")
    mounted.sync()

    def switches():
        return sum(int(thread["voluntary_ctxt_switches"]) for thread in threads(mounted.pid))

    def slept():
        before = switches()
        run("sleep", "1.5")
        return switches() == before

    if "libtsan" in Path(f"/proc/{mounted.pid}/maps").read_text():
        pytest.skip("ThreadSanitizer has a timer of its own")
    wait_until(slept, "1.5 s without a wake-up", timeout=20)


@once
@pytest.mark.slow
def test_timeouts_hold_when_the_daemon_is_stopped(mount, origin):
    mounted = mount(flush_delay="1h")
    mounted.sh("echo x >f")
    mounted.freeze()
    assert "stopped or stuck" in mounted.sync(timeout="1ms", status=1).stderr
    assert "unknown" in stagefs("list").stdout
    mounted.umount("--force", "--timeout=1ms", status=1)
    assert not mounted.mounted()
    os.kill(mounted.pid, signal.SIGCONT)
    assert mounted.process.wait() == 0 and contents(origin) == {"f": "x\n"}


@once
def test_mount_that_fails_late_leaves_nothing(origin, point):
    make_directory(origin, USER), make_directory(point, USER)
    refusal = stagefs("mount", "--io", "passthrough", origin, point, user=USER, status=1).stderr
    assert "passthrough" in refusal
    if "user_allow_other" not in Path("/etc/fuse.conf").read_text().splitlines():
        refusal = stagefs("mount", "--allow-other", origin, point, user=USER, status=1).stderr
        assert "user_allow_other" in refusal
    assert not is_mounted(point) and states() == []
