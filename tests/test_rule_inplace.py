"""The rule word `inplace`: files are made under their own names, and only changes are sent."""

import errno
import json
import os
import random
import stat

import pytest

from harness import Node, contents
from harness.faults import AtCalls, kill_in_flush, preceded, preload
from harness.tree import files

BLOCK, MIB = 4096, 1024 * 1024
DATA = random.Random(1).randbytes(3 * MIB)
RULES = "** inplace\ndone marker -inplace\n"


def patch(path, changes):
    with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
        for offset, data in changes.items():
            os.pwrite(file.fileno(), data, offset)


def patched(changes):
    data = bytearray(DATA)
    for offset, new in changes.items():
        data[offset:offset + len(new)] = new
    return bytes(data)


@pytest.fixture
def table(origin):
    (origin / "f").write_bytes(DATA)
    return origin / "f"


@pytest.fixture
def mounted(mount, meter):
    return mount(origin=meter, node=Node("one"), rules=RULES, flush_delay="1h", ttl="1h")


def test_a_new_file_takes_no_other_name(mounted, meter, origin):
    mounted.sh("umask 027; echo result >f; touch -d 2020-01-01 f")
    with meter.watch() as requests:
        mounted.sync()
    assert [kind for kind, path in requests.seen if path == "f" and kind != "getattr"] == [
        "create", "write", "setattr", "fsync", "close"]
    assert {path for _, path in requests.seen} <= {"f", "", "."}
    assert contents(origin) == {"f": "result\n"}
    there, here = (origin / "f").stat(), (mounted / "f").stat()
    assert (stat.S_IMODE(there.st_mode), there.st_mtime_ns) == (0o640, here.st_mtime_ns)


@pytest.mark.once
def test_the_word_is_independent_and_can_be_taken_back(mounted):
    rows = json.loads(mounted.stagefs("rules", "--json", mounted.point / "f",
                                      mounted.point / "done").stdout)
    assert [[each["word"] for each in row["words"]] for row in rows] == [
        ["flush", "inplace"], ["marker", "-inplace"]]


@pytest.mark.parametrize("cached", [False, True])
def test_a_changed_byte_costs_a_block(mounted, meter, table, cached):
    inode, changes = table.stat().st_ino, {5: b"x", 2 * MIB + 7: b"y"}
    if cached:
        mounted.sh("cat f >/dev/null")
    before = meter.counts()
    patch(mounted / "f", changes)
    mounted.sync()
    moved = meter.counts(since=before)
    assert moved["bytes_read"] <= 2 * BLOCK and moved["bytes_written"] <= 2 * BLOCK
    assert (table.read_bytes(), table.stat().st_ino) == (patched(changes), inode)
    assert (mounted / "f").read_bytes() == patched(changes)


def test_cuts_holes_and_rewrites_arrive(mounted, table):
    inode = table.stat().st_ino
    mounted.sh("fallocate -p -o 4096 -l 1M f; truncate -s 2M f; truncate -s 4M f; echo end >>f")
    mounted.sync()
    assert table.read_bytes() == patched({BLOCK: bytes(MIB)})[:2 * MIB] + bytes(2 * MIB) + b"end\n"
    mounted.exec("echo short >f")
    assert (table.read_bytes(), table.stat().st_ino) == (b"short\n", inode)


def test_the_changed_ranges_survive_a_kill(mounted, meter, table):
    changes = {BLOCK * number: b"changed" for number in range(0, 600, 100)}
    patch(mounted / "f", changes)
    mounted.kill()
    mounted.start().sync()
    assert table.read_bytes() == patched(changes)
    assert meter.counts()["bytes_written"] <= len(changes) * BLOCK


@pytest.mark.once
@pytest.mark.parametrize("kind, number", [("create", 0), ("write", 1), ("fsync", 0)])
def test_a_half_written_file_of_ours_is_finished(mounted, meter, origin, kind, number):
    (mounted / "f").write_bytes(DATA)
    mounted.sh("touch done")
    kill_in_flush(mounted, meter, kind, number)
    assert os.listdir(origin) == ["f"]
    mounted.start().sync()
    assert files(origin) == {"f": DATA, "done": b""}


@pytest.mark.once
@pytest.mark.parametrize("kind, number, error", [("create", 0, errno.EIO), ("write", 1, 0)])
def test_what_another_wrote_after_the_kill_stays(mounted, meter, origin, kind, number, error):
    (mounted / "f").write_bytes(DATA)
    mounted.sh("touch done")
    kill_in_flush(mounted, meter, kind, number, error)
    (origin / "f").write_bytes(b"theirs")
    assert "conflict" in mounted.start().sync(status=1).stderr
    assert files(origin) == {"f": b"theirs", "f.conflict-one-1": DATA}


@pytest.mark.once
@pytest.mark.parametrize("theirs", [{}, {2 * MIB: b"THEM"}, {0: b"THEM"}])
def test_a_half_changed_file(mounted, meter, origin, table, theirs):
    ours = {0: b"ours", MIB: b"ours", 2 * MIB: b"ours"}
    patch(mounted / "f", ours)
    kill_in_flush(mounted, meter, "write", 1, errno.EIO)
    patch(table, theirs)
    mounted.start().sync(status=int(bool(theirs)))
    both = {"f": patched({0: b"ours", **theirs}), "f.conflict-one-1": patched(ours)}
    assert files(origin) == (both if theirs else {"f": patched(ours)})


@pytest.mark.once
def test_two_nodes_make_one_name(mount, mounted, origin):
    other = mount(node=Node("two"), rules=RULES, flush_delay="1h")
    mounted.sh("echo ours >f; echo same >g")
    other.exec("echo theirs >f; echo same >g")
    assert "f.conflict-one-1" in mounted.sync(status=1).stderr
    assert contents(origin) == {"f": "theirs\n", "f.conflict-one-1": "ours\n", "g": "same\n"}


@pytest.mark.once
def test_a_file_is_taken_away_while_it_is_being_made(mount, mounted, meter, origin):
    other = mount(node=Node("two"), rules=RULES, flush_delay="1h")
    mounted.sh("echo ours >f")
    with meter.hold("write", "f") as held:
        barrier = mounted.spawn("stagefs sync .")
        held.wait()
        other.exec("echo them >f")
    assert barrier.wait() == 1
    assert contents(origin) == {"f": "them\n", "f.conflict-one-1": "ours\n"}


@pytest.mark.once
def test_a_removal_waits_for_a_half_written_file(mounted, meter, origin):
    (origin / "old").write_text("checkpoint")
    (mounted / "new").write_bytes(DATA)
    mounted.sh("rm old")
    with meter.interfere(AtCalls("write", range(1, 10_000), errno.EDQUOT)):
        assert "Disk quota exceeded" in mounted.sync(status=1).stderr
        assert sorted(os.listdir(origin)) == ["new", "old"]
    mounted.sync()
    assert files(origin) == {"new": DATA}


@pytest.mark.once
def test_old_bytes_are_not_opened_to_others(mounted, meter, table):
    table.chmod(0o600)
    patch(mounted / "f", {0: b"no secret"})
    mounted.sh("chmod 644 f")
    with open(table, "rb") as old:
        mounted.sync()
        assert stat.S_IMODE(os.fstat(old.fileno()).st_mode) == 0o600
    assert (table.read_bytes(), table.stat().st_mode & 0o777) == (patched({0: b"no secret"}), 0o644)


@pytest.mark.once
def test_a_swift_task_is_retried_over_a_half_written_output(mount, meter, origin):
    task = ("mkdir -p run/jobs/{0}; yes {0} | head -c 3M >run/jobs/{0}/out || :; "
            "mv run/jobs/{0}/out run/shared/; rmdir run/jobs/{0}; touch run/status/{0}-success")
    for directory in "jobs", "shared", "status":
        (origin / "run" / directory).mkdir(parents=True)
    lost = mount(origin=meter, node=Node("lost"), profile="swift", flush_delay="1h")
    lost.sh(task.format("a"))
    kill_in_flush(lost, meter, "write", 1, errno.EIO)
    assert 0 < (origin / "run/shared/out").stat().st_size < 3 * MIB
    mount(node=Node("other"), profile="swift").exec(task.format("b"))
    assert files(origin / "run/shared") == {"out": b"b\n" * (3 * MIB // 2)}
    assert os.listdir(origin / "run/status") == ["b-success"]


@pytest.mark.once
def test_a_kill_between_new_xattrs_and_the_cut_is_no_conflict(mount, work, origin, table):
    killer = preceded(work, "ftruncate64", "int fd, long size", f"""
        struct stat st;
        if (!fstat(fd, &st) && st.st_ino == {table.stat().st_ino} && st.st_size == {len(DATA)})
            kill(getpid(), 9);""")
    mounted = mount(rules=RULES, xattrs=True, flush_delay="1h", env=preload(killer))
    mounted.sh("echo new >f; setfattr -n user.step -v 2 f")
    mounted.sync(status=None)
    mounted.process.wait()
    assert os.getxattr(table, "user.step") == b"2" and table.read_bytes() == DATA
    mount(state=mounted.state, rules=RULES, xattrs=True).sync()
    assert files(origin) == {"f": b"new\n"}
