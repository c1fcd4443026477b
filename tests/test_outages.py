"""An origin that fails, refuses or hangs."""

import errno
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import (
    contents, fails_with, populate, random_bytes, run, spawn, wait_for_contents, wait_until,
)
from harness.faults import MIB, AtCalls, small_tmpfs


@pytest.fixture
def m(mount, meter):
    return mount(origin=meter, flush_delay="1h")


def listed(m, what):
    return {item["path"]: item for item in m.status()[what]}


def test_passing_errors_are_retried_ever_more_slowly(mount, meter, origin):
    m = mount(origin=meter, flush_delay="0s")
    tries = []
    meter.interfere(AtCalls("create", range(4), errno.EIO, lambda: tries.append(time.monotonic())))
    (m / "f").write_text("data")
    m.wait_flushed()
    assert contents(origin) == {"f": "data"}
    assert len(tries) == 4 and tries[3] - tries[0] > 0.1
    assert not m.status()["failed"]


@pytest.mark.parametrize("error", [errno.EIO, errno.ETIMEDOUT, errno.ESTALE, errno.ENOTCONN])
def test_a_barrier_outlasts_a_passing_error(m, meter, origin, error):
    (m / "f").write_text("data")
    with meter.interfere(AtCalls("write", [0], error)) as fault:
        m.sync()
    assert fault.seen and contents(origin) == {"f": "data"}


@pytest.mark.parametrize("call, error", [
    ("create open", errno.EACCES), ("create", errno.EROFS), ("write", errno.ENOSPC),
    ("fsync", errno.EDQUOT), ("close", errno.EDQUOT), ("setattr", errno.EPERM),
    ("rename", errno.EDQUOT)])
def test_a_lasting_error_fails_one_file_by_name(m, meter, origin, call, error):
    populate(origin, {"bad/f": "old"})
    populate(m, {"bad/f": "new", "good/f": "fine"})
    with meter.refuse(call, "bad/*", error):
        message = m.sync(status=1).stderr
        assert "bad/f" in message and os.strerror(error) in message and "good" not in message
        assert os.strerror(error) in listed(m, "failed")["bad/f"]["error"]
        wait_for_contents(origin, {"bad": None, "bad/f": "old", "good": None, "good/f": "fine"})
        m.sync("good")
        m.umount(status=1)
        assert (m / "bad/f").read_text() == "new"
    m.sync()
    assert contents(origin / "bad") == {"f": "new"}
    assert not m.status()["failed"]


@pytest.mark.parametrize("call", ["write", "fsync", "close"])
def test_fsync_reports_what_the_origin_said(m, meter, origin, call):
    with open(m / "f", "wb", buffering=0) as file:
        file.write(b"data")
        with meter.refuse(call, "*", errno.EDQUOT):
            with fails_with(errno.EDQUOT):
                os.fsync(file.fileno())
            wait_for_contents(origin, {})
        os.fsync(file.fileno())
        assert contents(origin) == {"f": "data"}


@pytest.mark.parametrize("call", ["write", "fsync", "close"])
def test_a_refused_batch_of_a_log_arrives_once(mount, meter, origin, call):
    m = mount(origin=meter, flush_delay="1h", rules="*.log log")
    m.sh("echo one >>a.log")
    with meter.refuse(call, "*", errno.EDQUOT):
        assert "a.log" in m.sync(status=1).stderr
    m.sh("echo two >>a.log")
    m.sync()
    assert contents(origin) == {"a.log": "one\ntwo\n"}


def test_a_temporary_that_could_not_be_removed_goes_later(m, meter, origin):
    (m / "f").write_text("data")
    with meter.refuse("write unlink", "*", errno.EROFS):
        m.sync(status=1)
        assert len(os.listdir(origin)) == 1
        (m / "f").unlink()
    m.sync()
    assert contents(origin) == {}


def test_an_error_that_never_passes_ends_a_barrier_with_a_time_limit(m, meter, origin):
    (m / "f").write_text("data")
    with meter.refuse("*", "*", errno.EIO):
        assert "f" in m.sync(timeout="500ms", status=1).stderr.replace(":", " ").split()
        assert m.status()["pending"]["entries"] == 1
    m.sync()
    assert contents(origin) == {"f": "data"}


@pytest.mark.parametrize("rules", ["", "f log"])
def test_a_barrier_that_gave_up_leaves_its_changes_urgent(mount, meter, origin, rules):
    m = mount(origin=meter, flush_delay="1h", rules=rules)
    m.sh("echo one >>f")
    with meter.hold("fsync") as held:
        m.sync(timeout="10ms", status=1)
        held.wait()
        m.sh("echo two >>f")
        m.sync(timeout="10ms", status=1)
    wait_for_contents(origin, {"f": "one\ntwo\n"})


@pytest.mark.parametrize("call", ["mkdir", "create", "fsync", "link"])
def test_a_barrier_outlives_the_error_of_an_earlier_attempt(mount, meter, origin, call):
    m = mount(origin=meter, flush_delay="1h")
    m.sh("mkdir a b; sync .; mkdir a/d; echo x >a/d/f")
    with meter.hold(call, "a/*") as held:
        m.sync(timeout="10ms", status=1)
        held.wait()
        m.sh("echo y >b/witness")
        later = spawn("stagefs", "sync", m)
        wait_until((origin / "b/witness").exists, "the later barrier")
        held.end(errno.EDQUOT)
    assert later.wait() == 0
    assert contents(origin / "a") == {"d": None, "d/f": "x\n"}


def test_a_failed_fetch_is_an_error_and_never_zeros(m, meter, origin):
    data = random_bytes(3 * MIB)
    populate(origin, {"f": data})
    with meter.refuse("read", "f", errno.EACCES), fails_with(errno.EACCES, errno.EIO):
        (m / "f").read_bytes()
    assert (m / "f").read_bytes() == data


def test_transfers_without_progress_are_stuck_and_others_go_on(m, meter, origin):
    populate(origin, {"in/f": "input"})
    populate(m, {"hung/f": "one", "free/f": "two"})
    with meter.hold("write", "hung/*"), meter.hold("read", "in/f"):
        reader = m.spawn("cat in/f", stdout=subprocess.PIPE)
        m.sync(timeout="200ms", status=1)
        m.sync("free")
        assert contents(origin / "free") == {"f": "two"}
        wait_until(lambda: listed(m, "stuck").keys() == {"hung/f", "in/f"}, "two stuck transfers")
        age = listed(m, "stuck")["hung/f"]["age"]
        assert age >= 1
        wait_until(lambda: listed(m, "stuck")["hung/f"]["age"] > age)
        assert "hung/f" in m.stagefs("status", m.point, status=None).stdout
    assert reader.communicate()[0] == "input"
    m.sync()
    assert not m.status()["stuck"] and contents(origin / "hung") == {"f": "one"}


def waits_in_the_mount(process):
    try:
        stack = Path(f"/proc/{process.pid}/wchan").read_text()
    except OSError:
        return False
    return any(word in stack for word in ("request_wait", "fuse", "folio", "page", "d_alloc"))


# What a reader runs, and what the origin hangs in.
READERS = {
    "many-files": ("cat in/{i}", "read"),
    "one-file": ("cat in/0", "read"),
    "open": ("cat in/{i}", "open"),
    "lookup": ("stat dir{i}/f", "*"),
    "listing": ("ls dir{i}", "*"),
    "program": ("in/true", "read"),
}


@pytest.mark.concurrent
@pytest.mark.parametrize("kind", READERS)
def test_forty_readers_of_a_hung_origin_can_be_killed(mount, meter, origin, kind):
    command, calls = READERS[kind]
    populate(origin, {f"in/{i}": random_bytes(200_000, i) for i in range(40)})
    populate(origin, {f"dir{i}/f": "" for i in range(40)})
    populate(origin, {"cached": "here", "in/true": Path("/bin/true").read_bytes()})
    (origin / "in/true").chmod(0o755)
    m = mount(origin=meter, flush_delay="1h", ttl="1h")
    m.sh("cat cached; mkdir job; stat in dir{0..39}")

    with meter.hold(calls) as hang:
        readers = [spawn("sh", "-c", "exec " + command.format(i=i), cwd=m.point,
                         stdout=subprocess.DEVNULL) for i in range(40)]
        hang.wait()
        wait_until(lambda: all(map(waits_in_the_mount, readers)), "40 blocked readers")
        assert m.sh("cat cached; cd job; mkdir a; echo x >a/f; mv a b; ls b").stdout == "heref\n"
        assert m.status()["pending"]["entries"] >= 1
        for reader in readers:
            reader.kill()
        assert [reader.wait(30) for reader in readers] == [-signal.SIGKILL] * 40
    assert (m / "in/0").read_bytes() == random_bytes(200_000, 0)
    m.sync()
    assert contents(origin / "job") == {"b": None, "b/f": "x\n"}


def test_a_process_in_fsync_can_be_killed(m, meter, origin):
    (m / "f").write_text("data")
    with meter.hold("fsync") as hang:
        process = spawn("sync", m / "f")
        hang.wait()
        process.kill()
        assert process.wait(30) == -signal.SIGKILL
    m.sync()
    assert contents(origin) == {"f": "data"}


def test_cached_files_are_served_through_an_outage(mount, meter, origin):
    populate(origin, {"d/f": "cached"})
    m = mount(origin=meter, ttl="1ms")
    assert m.sh("ls d; cat d/f").stdout == "f\ncached"
    with meter.hold("*") as hang:
        reader = m.spawn("cat d/f; ls d", stdout=subprocess.PIPE)
        assert reader.communicate(timeout=60)[0] == "cachedf\n"
        assert hang.seen


def test_a_dead_origin_is_recovered_from_once_it_is_back(m, meter, origin, work):
    populate(m, {"d/f": "data"})
    meter.process.kill()
    meter.process.wait()
    m.sync(timeout="300ms", status=1)
    assert (m / "d/f").read_text() == "data"
    m.umount("--force", "--timeout", "300ms", status=1)
    m.process.wait()
    assert spawn("umount", "-l", meter.point).wait() == 0
    assert spawn("mount", "--bind", origin, meter.point).wait() == 0
    m.stagefs("recover", "--state", m.state)
    assert contents(origin) == {"d": None, "d/f": "data"}


@pytest.mark.parametrize("kill", [False, True])
def test_a_link_that_was_undone_is_not_taken_for_a_change_by_another_node(m, meter, kill):
    daemon = m.process
    m.sh("echo 1 >a; ln a b")
    m.sync()
    m.sh("echo 2 >a")
    # The first rename brings the new file; the second, a link to it in place of the other name.
    with meter.interfere(AtCalls("rename", range(1, 1000), errno.EACCES,
                                 lambda: kill and daemon.kill())) as fault:
        m.sync(status=1)
        assert fault.seen
        if kill:
            daemon.wait()
            m.start().sync(status=1)
        m.sh("echo 3 >a")
    m.sync()
    assert contents(meter.directory) == {"a": "3\n", "b": "3\n"}
    assert (meter.directory / "a").samefile(meter.directory / "b")


def test_attributes_that_were_set_in_part_are_not_taken_for_such_a_change(mount, work):
    # On tmpfs, extended attributes count against the inodes, at 1 KiB each.
    origin = small_tmpfs(work / "small", "1M,nr_inodes=8")
    populate(origin, {"f": "x"})
    m = mount(origin=origin, flush_delay="1h", xattrs=True)
    for name in "user.a", "user.b":
        os.setxattr(m / "f", name, b"x" * 4000)
    m.sync(status=1)
    assert len(os.listxattr(origin / "f")) == 1
    run("mount", "-o", "remount,nr_inodes=100", origin)
    m.sync()
    assert sorted(os.listxattr(origin / "f")) == ["user.a", "user.b"]
