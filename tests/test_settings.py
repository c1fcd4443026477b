"""What an administrator sets: site defaults, --user, limits and logging, also on a live mount."""

import errno
import grp
import os
import pwd
import re
import socket
import time
from pathlib import Path

import pytest

from harness import (
    OTHER_USER, SOURCE, USER, Meter, contents, is_mounted, populate, random_bytes, run, sh, spawn,
    stagefs, wait_until,
)
from harness.mount import make_directory

once = pytest.mark.once

CAP_SYS_ADMIN = 1 << 21


def site(work, text):
    (work / "stagefs.conf").write_bytes(os.fsencode(text))
    return {"STAGEFS_CONFIG": work / "stagefs.conf"}


@once
def test_site_defaults_apply_and_the_command_line_wins(mount, work):
    env = site(work, "\ufeff# site\r\nCache_Size = 48M\r\n\r\nmax-ops: 700 ; busy\r\n"
                     "log = Syslog\r\n")
    status = mount(env=env, max_ops=900).status()
    assert (status["cache"]["limit"], status["sent"]["max_ops"]) == (48 * 2**20, 900)
    assert status["log"].lower() == "syslog"


@once
def test_the_shipped_defaults_are_valid_once_uncommented(mount, work):
    text = re.sub(r"^#(?=\w)", "", (SOURCE / "packaging/stagefs.conf").read_text(), flags=re.M)
    assert mount(env=site(work, text)).status()["sent"]["max_ops"] == 200


@once
@pytest.mark.parametrize("line, message", [
    ("cache-size = lots", "a size such as 64M"), ("cache = 1G", "unknown option 'cache'"),
    ("data =\u00a0/local", "no-break space"), ("data = $TMPDIR", "absolute"),
    ("log = syslog.", "absolute"), ("cache-size = 8", "at least 4K"),
    ("input-cache-size = 8", "at least 4K"), ("cache-size-ceiling = 32", "a size such as 64M")])
def test_a_wrong_site_file_stops_the_mount(work, origin, line, message):
    error = stagefs("mount", origin, origin, env=site(work, f"ttl = 1s\n{line}\n"), status=1).stderr
    assert "stagefs.conf:2: " in error and message in error
    assert not is_mounted(origin)


@once
def test_a_tiny_cache_works_with_a_warning(work, origin):
    job = stagefs("run", "--cache-size=4K", origin, origin, "--",
                  "sh", "-c", f"seq 9999 >{origin}/f")
    assert "give 64M or more" in job.stderr and len((origin / "f").read_text().split()) == 9999


def credentials(pid):
    """The ids and capabilities of each thread."""
    fields = "Uid", "Gid", "Groups", "CapPrm", "CapEff"
    return {tuple(re.search(rf"^{field}:\s*(.*?)\s*$", status.read_text(), re.M)[1]
                  for field in fields) for status in Path(f"/proc/{pid}/task").glob("*/status")}


def mount_for(user, mount, work, **options):
    """Root mounts for `user`."""
    m = mount(at=make_directory(work / "point", user), start=False, **options)
    return m.start(user=user)


def test_user_gives_the_daemon_that_users_ids_and_groups(mount, origin, work, io):
    extra = 4242
    assert extra not in [group.gr_gid for group in grp.getgrall()]
    (work / "group").write_text(Path("/etc/group").read_text() + f"project:x:{extra}:{USER}\n")
    run("mount", "--bind", work / "group", "/etc/group")
    account = pwd.getpwnam(USER)
    os.chown(origin, 0, extra)
    origin.chmod(0o770)
    populate(origin, {"secret": "root's"})
    (origin / "secret").chmod(0o600)

    m = mount_for(USER, mount, work)
    capabilities = f"{CAP_SYS_ADMIN if io == 'passthrough' else 0:016x}"
    assert credentials(m.pid) == {(
        "\t".join([str(account.pw_uid)] * 4), "\t".join([str(account.pw_gid)] * 4),
        " ".join(map(str, sorted([extra, account.pw_gid]))), capabilities, capabilities)}
    assert m.state.stat().st_uid == account.pw_uid

    m.sh("echo result >out; if cat secret; then exit 1; fi", user=USER)
    assert "Permission denied" in run("ls", m.point, user=OTHER_USER, status=2).stderr
    m.umount()
    assert not m.mounted()
    assert (origin / "out").read_text() == "result\n"
    assert (origin / "out").stat().st_uid == account.pw_uid


@once
def test_user_keeps_no_capability_under_auto(mount, origin, work):
    make_directory(origin, USER)
    m = mount_for(USER, mount, work, io="auto")
    assert {int(thread[3], 16) for thread in credentials(m.pid)} == {0}
    assert m.status()["io"] == "daemon"


@once
@pytest.mark.parametrize("option", ["origin", "--state", "--data", "--log"])
def test_user_reaches_nothing_with_roots_rights(origin, work, option):
    closed = make_directory(work / "closed")
    closed.chmod(0o700)
    point = make_directory(work / "point", USER)
    make_directory(origin, USER)
    words = [closed] if option == "origin" else [option, closed / "new", origin]
    assert "Permission denied" in stagefs("mount", "--user", USER, *words, point, status=1).stderr
    assert contents(closed) == {} and not is_mounted(point)


@once
def test_user_needs_root_and_an_account(origin):
    make_directory(origin, USER)
    assert "no-such" in stagefs("mount", "--user", "no-such", origin, origin, status=1).stderr
    error = stagefs("mount", "--user", OTHER_USER, origin, origin, user=USER, status=1).stderr
    assert "root" in error and not is_mounted(origin)


@once
@pytest.mark.parametrize("option, limit, counter", [
    ("--max-ops", 40, "total"), ("--max-bandwidth", 256 * 1024, "bytes_written")])
def test_a_limit_is_set_and_lifted_in_mid_flush(mount, origin, sandbox, option, limit, counter):
    meter = Meter(origin, sandbox.work / "meter", sandbox.logs / "meter", cache="1h")
    m = mount(origin=meter, flush_delay="1h")
    files = {f"f{i}": random_bytes(128 * 1024, i) for i in range(400)}
    populate(m, files)
    stagefs("set", option, limit, m.point)
    began, before = time.monotonic(), m.sent()[counter]
    earlier = meter.counts()
    sync = spawn("stagefs", "sync", m.point)
    sent = wait_until(lambda: (n := m.sent()[counter] - before) >= limit and n, "slow progress")
    # A loaded machine only sends less.
    assert max(sent, meter.counts(earlier)[counter]) <= limit * (time.monotonic() - began + 0.5)
    assert sync.poll() is None

    stagefs("set", option, 0, m.point)
    assert sync.wait(timeout=30) == 0
    assert {name: (origin / name).read_bytes() for name in files} == files


@once
def test_a_fetch_and_a_flush_do_not_starve_each_other(mount, origin):
    populate(origin, {"small": random_bytes(2**16), "large": bytes(2**27)})
    m = mount(flush_delay="1h", max_bandwidth="512K")
    (m / "large.out").write_bytes(b"x" * 2**27)
    sync = spawn("stagefs", "sync", m / "large.out")
    wait_until(lambda: m.sent()["bytes_written"], "the long flush")
    assert (m / "small").read_bytes() == random_bytes(2**16)

    fetch = spawn("stagefs", "prefetch", m / "large")
    wait_until(lambda: m.sent()["bytes_read"] > 2**17, "the long fetch")
    m.exec("echo data >small.out")
    assert (origin / "small.out").read_text() == "data\n"
    assert sync.poll() is None and fetch.poll() is None


@once
def test_mounts_that_write_together_do_not_flush_together(mount, origin):
    mounts = [mount(flush_delay="2s") for _ in range(10)]
    for number, m in enumerate(mounts):
        (m / str(number)).write_text("data")
    for m in mounts:
        m.wait_flushed()
    delays = [path.stat().st_ctime - path.stat().st_mtime for path in origin.iterdir()]
    assert len(delays) == 10 and min(delays) > 1.9
    assert max(delays) - min(delays) > 0.07


@once
def test_debug_shows_the_calls_to_the_origin(mount):
    m = mount()
    m.exec("mkdir quiet")
    stagefs("set", "--log-level", "debug", m.point)
    m.exec("mkdir told")
    stagefs("set", "--log-level", "warning", m.point)
    m.exec("mkdir quiet-again")
    assert re.search("mkdir.*told", m.log()) and "quiet" not in m.log()


@once
def test_set_changes_only_what_it_is_given(mount):
    m = mount(max_ops=500, max_bandwidth="1M", log_level="error")
    stagefs("set", "--max-bandwidth", "3M", m.point)
    error = stagefs("set", "--max-ops", 1, "--log", "/no/such/log", m.point, status=1).stderr
    assert "cannot log to /no/such/log" in error
    assert "in the mount" in stagefs("set", "--log", m / "log", m.point, status=1).stderr
    assert "nothing to set" in stagefs("set", m.point, status=2).stderr
    assert "whole number" in stagefs("set", "--max-ops=-1", m.point, status=2).stderr
    stagefs("set", "--max-ops", 1, m.point, user=USER, status=1)
    status = m.status()
    assert (status["sent"]["max_ops"], status["sent"]["max_bandwidth"]) == (500, 3 * 2**20)
    assert (status["log_level"], status["log"]) == ("error", "stderr")


def test_a_healthy_mount_logs_nothing(mount, origin):
    populate(origin, {"input": "data"})
    m = mount(flush_delay="10ms")
    m.exec("mkdir job; cp input job/out; mv job/out .; rmdir job; cat missing 2>&1 || true")
    m.sh("echo more >>out")
    m.wait_flushed()
    m.umount()
    assert m.log() == ""
    assert stagefs("run", origin, origin, "--", "touch", origin / "f").stderr == ""


def fail_to_flush(m, name):
    (m / name).write_text("data")
    m.sync(status=1)
    (m / name).unlink()


@once
def test_level_and_file_change_on_a_live_mount(mount, meter, work):
    m = mount(origin=meter, flush_delay="1h", log_level="error")
    meter.refuse("create", "*", errno.EDQUOT)
    stagefs("set", "--log-level", "debug", "--log", "daemon.log", m.point)
    fail_to_flush(m, "first\n2026-01-01T00:00:00.000Z stagefs[1]: error: forged\x1b[2J")
    (work / "daemon.log").rename(work / "daemon.log.1")
    stagefs("set", "--log", "daemon.log", m.point)
    fail_to_flush(m, "second")

    old, new = (work / "daemon.log.1").read_text(), (work / "daemon.log").read_text()
    assert r"first\x0a2026" in old and "Disk quota exceeded" in old and "second" not in old
    assert "second" in new and m.log() == ""
    for line in old[:-1].split("\n"):
        assert re.match(rf"[-\d]+T[:.\d]+Z stagefs\[{m.pid}\]: \w+: ", line) and line.isprintable()
    assert m.status()["log_level"] == "debug"


@once
def test_a_daemon_in_the_background_logs_to_syslog(meter, work):
    point = make_directory(work / "point")
    sh("""mkdir dev; mount -t tmpfs tmpfs dev; cp -a /dev/null /dev/fuse /dev/urandom dev
          mkdir dev/shm; mount --move dev /dev""")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind("/dev/log")
        syslog.settimeout(60)
        stagefs("mount", "--flush-delay", "0", meter, point)
        meter.refuse("create", "*", errno.EDQUOT)
        (point / "result").write_text("data")
        assert re.fullmatch(r"<2[78]>.* stagefs\[\d+\]: .*result.*Disk quota exceeded.*",
                            syslog.recv(4096).decode())
