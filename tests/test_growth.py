"""A file that has only grown is extended at the origin, and nothing else of it crosses."""

import contextlib
import errno
import fcntl
import os
import random

import pytest

from harness import Node, contents, wait_until
from harness.faults import AtCalls, kill_in_flush
from harness.tree import files

KIB, MIB = 1024, 1024 * 1024
BASE = random.Random(1).randbytes(MIB)
TAIL = random.Random(2).randbytes(3 * MIB + 100)


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


@pytest.fixture
def series(origin):
    (origin / "f").write_bytes(BASE)
    return origin / "f"


@pytest.fixture
def mounted(mount, meter):
    return mount(origin=meter, node=Node("one"), flush_delay="1h", ttl="1h")


def test_an_append_moves_only_its_own_bytes(mounted, meter, series):
    inode = series.stat().st_ino
    mounted.sh("echo one >>f; stagefs sync f; echo two >>f; truncate -s +1M f; echo three >>f")
    mounted.sync()
    assert meter.counts()["bytes_read"] == 0 and meter.counts()["bytes_written"] < 16 * KIB
    assert series.read_bytes() == BASE + b"one\ntwo\n" + bytes(MIB) + b"three\n"
    assert series.read_bytes() == (mounted / "f").read_bytes()
    assert series.stat().st_ino == inode and series.stat().st_blocks * 512 < MIB + 64 * KIB
    assert series.stat().st_mtime_ns == (mounted / "f").stat().st_mtime_ns


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_WRONLY | os.O_APPEND, os.O_RDWR])
def test_each_fsync_of_a_new_file_sends_what_is_new(mounted, meter, origin, flags):
    inodes = set()
    with open(os.open(mounted / "f", os.O_CREAT | flags), "wb", buffering=0) as file:
        for part in range(4):
            file.write(TAIL[part * 200_000:][:200_000])
            os.fsync(file.fileno())
            inodes.add((origin / "f").stat().st_ino)
        file.write(b"end")
    mounted.sync()
    assert files(origin) == {"f": TAIL[:800_000] + b"end"}
    assert inodes == {(origin / "f").stat().st_ino}
    assert (meter.counts()["bytes_read"], meter.counts()["bytes_written"]) == (0, 800_003)


@pytest.mark.parametrize("killed", [False, True])
def test_a_file_that_was_also_overwritten_is_replaced(mounted, origin, killed):
    fd = os.open(mounted / "f", os.O_CREAT | os.O_WRONLY)
    os.write(fd, BASE)
    os.fsync(fd)
    with open(origin / "f", "rb") as old:
        os.write(fd, b"more")
        os.pwrite(fd, b"head", 0)
        if killed:
            mounted.kill()
            with contextlib.suppress(OSError):  # an older libfuse has the kernel report each close
                os.close(fd)
            mounted.start()
        else:
            os.close(fd)
        mounted.sync()
        assert old.read() == BASE
    assert files(origin) == {"f": b"head" + BASE[4:] + b"more"}


def test_every_link_grows(mounted, origin, series):
    os.link(series, origin / "known")
    os.link(series, origin / "unknown")
    mounted.sh("stat known; echo line >>f; ln f new")
    mounted.sync()
    assert files(origin) == dict.fromkeys(["f", "known", "unknown", "new"], BASE + b"line\n")
    assert series.stat().st_nlink == 4


def test_a_file_may_outgrow_the_cache(mount, meter, series):
    inode = series.stat().st_ino
    mounted = mount(origin=meter, cache_size="4M", io="daemon", flush_delay="1h")
    append(mounted / "f", 4 * TAIL)
    mounted.sync()
    assert (meter.counts()["bytes_read"], meter.counts()["bytes_written"]) == (0, 4 * len(TAIL))
    assert (series.read_bytes(), series.stat().st_ino) == (BASE + 4 * TAIL, inode)


@pytest.mark.once
@pytest.mark.parametrize("theirs", [b"theirs, longer\n", b"THEM\n", b"ours\n"])
def test_two_nodes_extend_one_version(mount, mounted, origin, series, theirs):
    other = mount(node=Node("two"), flush_delay="1h")
    append(mounted / "f", b"ours\n")
    append(other / "f", theirs)
    other.sync()
    if theirs == b"ours\n":
        mounted.sync()
        assert files(origin) == {"f": BASE + theirs}
    else:
        assert "f.conflict-one-1" in mounted.sync(status=1).stderr
        assert files(origin) == {"f": BASE + theirs, "f.conflict-one-1": BASE + b"ours\n"}
    mounted.sync()
    assert files(mounted.path) == files(origin)


@pytest.mark.once
@pytest.mark.parametrize("change", ["replace", "remove", "rewrite"])
def test_the_new_bytes_outlast_the_rest_of_the_file(mounted, origin, series, change):
    append(mounted / "f", b"ours\n")
    if change != "rewrite":
        series.unlink()
    if change != "remove":
        series.write_bytes(b"theirs")
    assert "zeros for the parts that were not fetched" in mounted.sync(status=1).stderr
    theirs = {} if change == "remove" else {"f": b"theirs"}
    assert files(origin) == {**theirs, "f.conflict-one-1": bytes(MIB) + b"ours\n"}
    mounted.sync()


@pytest.mark.once
def test_a_program_at_the_origin_appends_during_the_flush(mounted, meter, origin, series):
    append(mounted / "f", b"ours\n")
    with meter.hold("write", "f") as held:
        barrier = mounted.spawn("stagefs sync f")
        held.wait()
        append(series, b"theirs\n")
    assert barrier.wait() == 1
    assert files(origin) == {"f": BASE + b"theirs\nours\n", "f.conflict-one-1": BASE + b"ours\n"}


@pytest.mark.parametrize("kind, number", [("write", 0), ("write", 2), ("setattr", 0), ("fsync", 0)])
def test_a_kill_in_mid_append_costs_nothing(mounted, meter, origin, series, kind, number):
    inode = series.stat().st_ino
    append(mounted / "f", TAIL)
    kill_in_flush(mounted, meter, kind, number)
    mounted.start()
    append(mounted / "f", b"more")
    mounted.sync()
    assert (files(origin), series.stat().st_ino) == ({"f": BASE + TAIL + b"more"}, inode)


@pytest.mark.once
@pytest.mark.parametrize("kind, number", [("write", 1), ("fsync", 0)])
def test_another_writer_goes_on_after_the_kill(mounted, meter, origin, series, kind, number):
    append(mounted / "f", TAIL)
    kill_in_flush(mounted, meter, kind, number)
    append(series, b"theirs")
    theirs = series.read_bytes()
    mounted.start().sync(status=int(kind == "write"))
    ours = {"f.conflict-one-1": BASE + TAIL} if kind == "write" else {}
    assert files(origin) == {"f": theirs, **ours}


@pytest.mark.once
def test_a_refused_append_is_finished_later(mounted, meter, origin, series):
    append(mounted / "f", TAIL)
    with meter.interfere(AtCalls("write", range(1, 10_000), errno.EDQUOT)):
        assert "Disk quota exceeded" in mounted.sync(status=1).stderr
        assert (BASE + TAIL).startswith(series.read_bytes())
        assert (mounted / "f").read_bytes() == BASE + TAIL
    mounted.sync()
    assert files(origin) == {"f": BASE + TAIL}


@pytest.mark.once
def test_a_program_that_keeps_its_lock_does_not_hold_up_the_flush(mount, origin, series):
    mounted = mount(flush_delay="1h")
    with open(series, "r+b") as locked:
        fcntl.lockf(locked, fcntl.LOCK_EX)
        append(mounted / "f", b"line\n")
        mounted.sync()
        assert locked.read() == BASE
    assert files(origin) == {"f": BASE + b"line\n"}


@pytest.mark.once
def test_a_small_file_stays_whole_whatever_happens_there(mounted, origin):
    (origin / "f").write_text("old\n")
    mounted.sh("echo new >>f")
    (origin / "f").unlink()
    mounted.sync()
    assert contents(origin) == {"f": "old\nnew\n"}


@pytest.mark.once
def test_a_reader_gets_its_turn_beside_a_writer_that_keeps_syncing(mounted, series):
    writer = mounted.spawn("""python3 -c 'if True:
        import os
        fd = os.open("f", os.O_WRONLY | os.O_APPEND)
        while not os.path.exists("stop"):
            os.write(fd, b"line")
            os.fsync(fd)'""")
    wait_until(lambda: series.stat().st_size > MIB, "the first line")
    with open(mounted / "f", "rb") as file:
        assert file.read(MIB) == BASE
    mounted.sh("touch stop")
    assert writer.wait() == 0


def test_an_empty_file_gets_its_first_bytes_whole(mounted, meter, origin):
    mounted.sh(": >f; sync f")
    with open(origin / "f", "rb") as empty:
        mounted.sh("echo data >>f; sync f")
        assert empty.read() == b""
    assert files(origin) == {"f": b"data\n"}
