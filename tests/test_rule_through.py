"""What `through` does to data: writers without a lock, and barriers over files that are locked."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from harness import contents, fails_with, populate, wait_until
from test_locks import BUSY, RULES, TAKE, TRY, Agent

REWRITE, UPDATE = "os.O_WRONLY | os.O_TRUNC", "os.O_RDWR"
APPEND = "os.O_WRONLY | os.O_APPEND"


@pytest.fixture
def two(mount):
    return [mount(rules=RULES, flush_delay="1h") for _ in range(2)]


def versions(origin):
    """What has the name, and what is beside it."""
    found = contents(origin)
    return found.pop("a.db"), list(found.values())


@pytest.mark.once
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("how", [REWRITE, UPDATE])
def test_writers_without_a_lock_conflict(two, origin, how, overlap):
    populate(origin, {"a.db": "old"})
    inode = (origin / "a.db").stat().st_ino
    first, second = (Agent(fs.point, "a.db", how) for fs in two)
    first("os.write(f, b'first')")
    if overlap:
        second("os.write(f, b'2nd')")
    assert contents(origin) == {"a.db": "old"}
    assert first("os.close(f)") is None
    if not overlap:
        second("os.write(f, b'2nd')")
    assert second("os.close(f)") == -errno.EIO
    assert "conflict on a.db" in two[1].sync(status=1).stderr
    theirs, (ours,) = versions(origin)
    assert theirs == "first" and ours.startswith("2nd")
    assert (origin / "a.db").stat().st_ino == inode


@pytest.mark.once
def test_equal_bytes_and_appends_in_turn_are_no_conflict(two, origin):
    populate(origin, {"a.db": "old"})
    for how, words in (REWRITE, ["same", "same"]), (APPEND, [" one", " two"]):
        for agent, word in zip([Agent(fs.point, "a.db", how) for fs in two], words):
            assert agent(f"os.write(f, b'{word}') and os.close(f)") is None
    for fs in two:
        fs.sync()
    assert contents(origin) == {"a.db": "same one two"}


@pytest.mark.once
def test_a_file_that_is_emptied_and_then_locked_yields_to_the_holders_write(two, origin):
    populate(origin, {"a.db": "old"})
    holder = Agent(two[0].point, "a.db")
    holder(TAKE["fcntl"])
    late = Agent(two[1].point, "a.db", REWRITE)
    holder("os.write(f, b'pid 7')")
    assert late(TRY["fcntl"]) == BUSY
    two[1].sync()
    assert contents(origin) == {"a.db": "pid 7"}


@pytest.mark.once
def test_a_file_that_lost_a_conflict_gets_no_lock(two, origin):
    populate(origin, {"a.db": "old"})
    holder, late = Agent(two[0].point, "a.db"), Agent(two[1].point, "a.db", REWRITE)
    holder(TAKE["flock"])
    holder("os.write(f, b'pid 7')")
    late("os.write(f, b'pid 8')")
    assert late(TRY["flock"]) == -errno.ENOLCK
    assert versions(origin) == ("pid 7", ["pid 8"])


def test_a_write_before_the_lock_is_there_under_it(two, origin):
    populate(origin, {"a.db": "old"})
    agent, reader = Agent(two[0].point, "a.db"), Agent(two[0].point, "a.db")
    agent("os.write(f, b'N')")
    assert reader("os.pread(f, 9, 0)") == b"Nld"
    assert agent(TAKE["fcntl"]) is None
    agent("os.write(f, b'EW')")
    assert contents(origin) == {"a.db": "NEW"} and reader("os.pread(f, 9, 0)") == b"NEW"


@pytest.fixture
def locked(mount, meter, origin):
    populate(origin, {"d/a.db": "old", "other": None})
    fs = mount(origin=meter, rules=RULES)
    agent = Agent(fs.point, "d/a.db")
    agent(TAKE["fcntl"])
    agent("os.write(f, b'new')")
    return fs


@pytest.mark.once
def test_sync_covers_a_file_that_is_open_at_the_origin(locked, meter):
    with meter.watch("fsync", "d/a.db") as syncs:
        locked.sync("other")
        locked.exec("true")
        assert not syncs.seen
        locked.sync("d")
        assert len(syncs.seen) == 1
        locked.sync()
        assert len(syncs.seen) == 1


@pytest.mark.once
def test_sync_names_such_a_file_if_the_origin_hangs_or_refuses(locked, meter):
    with meter.hold("fsync", "d/a.db") as held:
        assert "cannot flush d/a.db" in locked.sync(timeout="200ms", status=1).stderr
        held.wait()
        held.end(errno.EDQUOT)
    with meter.refuse("fsync", "d/a.db", errno.EDQUOT):
        assert "d/a.db: Disk quota exceeded" in locked.sync(status=1).stderr


LEFT_OPEN = """
import fcntl, os, sys
fd = os.open("a.db", os.O_RDWR)
fcntl.flock(fd, fcntl.LOCK_SH)
os.write(fd, b"new")
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.once
def test_a_task_covers_what_it_leaves_open_at_the_origin(mount, meter, origin):
    populate(origin, {"a.db": "old"})
    fs = mount(origin=meter, rules=RULES)
    with meter.watch("fsync", "a.db") as syncs:
        task = fs.spawn(f"read < <({sys.executable} -c '{LEFT_OPEN}')", task=True,
                        stdin=subprocess.PIPE)
        assert task.wait() == 0 and syncs.seen


@pytest.mark.once
def test_a_sync_that_failed_at_a_close_fails_the_next_barrier(mount, meter, origin):
    populate(origin, {"a.db": "old"})
    fs = mount(origin=meter, rules=RULES)
    fd = os.open(fs / "a.db", os.O_RDWR)
    fcntl.flock(fd, fcntl.LOCK_SH)
    os.write(fd, b"new")
    with meter.refuse("fsync", "a.db", errno.EDQUOT), fails_with(errno.EDQUOT):
        os.close(fd)
    wait_until(lambda: fs.status()["conflicts"], "the last close")
    assert "a.db: the origin could not sync it: Disk quota" in fs.sync(status=1).stderr
    fs.sync()


@pytest.mark.concurrent
def test_a_lock_gets_its_turn_beside_a_writer_without_one(two, origin, work):
    populate(origin, {"a.db": "old"})
    writer = two[0].spawn(f"until [ -e {work}/done ]; do echo busy >a.db; done")
    try:
        two[0].sh("for i in {1..20}; do flock a.db true; done")
    finally:
        (work / "done").touch()
    assert writer.wait() == 0
    two[0].sync()
    assert contents(origin) == {"a.db": "busy\n"}
