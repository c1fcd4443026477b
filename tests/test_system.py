"""mount(8), fstab and the systemd unit, as `meson install` sets them up."""

import errno
import json
import os
import pwd
import shlex
import socket
from pathlib import Path

import pytest

from harness import USER, alive, contents, is_mounted, need, run, sh, spawn, stagefs, wait_until
from harness.mount import make_directory

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]

UNIT = "/usr/local/lib/systemd/system/stagefs@.service"


@pytest.fixture(autouse=True)
def installed(build):
    """Lays the install over /usr, in the test's namespace."""
    sh(f"""meson install -C {build} --no-rebuild --quiet --destdir "$PWD/root"
           cp {build}/stagefs root/usr/local/bin
           mkdir root/usr/sbin; cp root/usr/local/sbin/* root/usr/sbin
           mount -t overlay -o "lowerdir=$PWD/root/usr:/usr" overlay /usr
           mount -t tmpfs tmpfs /run""")


@pytest.fixture
def point(work):
    return make_directory(work / "mount point")


def status(point):
    return json.loads(stagefs("status", "--json", point).stdout)


def test_mount_passes_options_on_and_umount_flushes(origin, point, work):
    (work / "a,b").write_text("*.tmp local\n")
    run("mount", "-t", "stagefs", "-o",
        f'noatime,flush_delay=1h,cache-size=32M,rules="{work}/a,b",allow_other', origin, point)
    daemon = status(point)
    assert daemon["cache"]["limit"] == 32 << 20
    sh("echo data >out; touch a.tmp", cwd=point)
    assert run("cat", point / "out", user=USER).stdout == "data\n"
    assert contents(origin) == {}
    run("umount", point)
    assert contents(origin) == {"out": "data\n"} and not is_mounted(point)
    wait_until(lambda: not alive(daemon["pid"]), "the daemon's end")


def test_fstab_mounts_for_a_user_and_only_once(origin, point, work):
    make_directory(origin, USER), make_directory(point, USER)
    where = str(point).replace(" ", r"\040")
    (work / "fstab").write_text(f"{origin} {where} stagefs defaults,_netdev,nofail,user={USER},"
                                "x-systemd.requires-mounts-for=/lustre 0 0\n")
    run("mount", "-a", "--fstab", "fstab")
    first = status(point)["pid"]
    assert run("mount", "-a", "--fstab", "fstab").stderr == ""
    assert status(point)["pid"] == first
    run("mount", "-t", "stagefs", make_directory(work / "other"), point, status=32)

    run("touch", point / "f", user=USER)
    run("umount", point)
    assert (origin / "f").stat().st_uid == pwd.getpwnam(USER).pw_uid


@pytest.mark.parametrize("options, source, code, message", [
    ("ro", "origin", 1, "cannot be mounted ro"),
    ("cache_size=lots", "origin", 1, "a size such as"),
    ("colour=red", "origin", 1, "unknown option '--colour=red'"),
    ("defaults", "missing", 32, "No such file"),
])
def test_a_wrong_line_mounts_nothing(origin, point, work, options, source, code, message):
    error = run("mount", "-t", "stagefs", "-o", options, work / source, point, status=code).stderr
    assert message in error and not is_mounted(point)


def test_umount_stays_mounted_until_it_can_flush(meter, point):
    run("mount", "-t", "stagefs", "-o", "flush-delay=1h", meter, point)
    (point / "result").write_text("data")
    with meter.refuse("create", "*", errno.EDQUOT):
        assert "Disk quota exceeded" in run("umount", point, status=32).stderr
        assert is_mounted(point)
    run("umount", point)
    assert contents(meter.directory) == {"result": "data"}
    assert "x-stagefs" not in Path("/run/mount/utab").read_text()


def test_systemd_accepts_the_unit(work):
    os.symlink(UNIT, work / "stagefs@scratch-stage.service")
    result = run(need("systemd-analyze", "systemd"), "verify", "--man=no",
                 work / "stagefs@scratch-stage.service")
    assert "stagefs" not in result.stdout + result.stderr


def test_the_units_command_reports_readiness_and_flushes_at_sigterm(origin, work):
    with open(UNIT) as file:
        unit = dict(line.rstrip().split("=", 1) for line in file if line[0].isupper())
    command = unit["ExecStart"]
    for name, value in (word.split("=", 1) for word in shlex.split(unit["Environment"])):
        command = command.replace(f"${{{name}}}", value).replace(f"${name}", value)
    (work / "site.conf").write_text("flush-delay = 1h\n")

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(work / "notify"))
        manager.settimeout(60)
        env = {"NOTIFY_SOCKET": work / "notify", "STAGEFS_CONFIG": work / "site.conf"}
        service = spawn(*shlex.split(command.replace("%f", str(origin))), env=env)
        assert b"READY=1" in manager.recv(4096).split(b"\n")
    assert status(origin)["pid"] == service.pid
    (origin / "result").write_text("data")
    service.terminate()
    assert service.wait() == 0
    assert not is_mounted(origin) and contents(origin) == {"result": "data"}
