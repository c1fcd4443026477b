"""Renames and links that the origin refuses with EXDEV arrive as copies."""

import errno
import itertools
import os

import pytest

from harness import assert_same_tree, contents, need, populate, random_bytes, sh, spawn
from harness.faults import AtCalls, small_tmpfs

TREE = {"d/f": "text", "d/sub/g": "more", "d/empty": None}


@pytest.fixture
def origin(origin):
    """Its directory "far" is another filesystem."""
    small_tmpfs(origin / "far", "64m")
    return origin


def below(top):
    """What a tree must keep."""
    return sh("find . -printf '%p %y %m %U:%G %T@ %n %l\\n' | sort; getfacl -Rn . | sort;"
              "find . -type f -printf '%p %s %b\\n' | sort; getfattr -Rhd . | sort", cwd=top).stdout


def test_a_tree_arrives_with_all_that_it_has(mount, origin):
    need("getfattr", "attr")
    populate(origin, TREE)
    sh("ln f sub/twin; ln -s f link; mkfifo pipe; truncate -s 1G holes; echo end >>holes;"
       "chown -h 3:7 sub/g link; setfacl -m u:5:r f; setfacl -dm g:6:rx empty;"
       "setfattr -n user.note -v kept f; chmod 555 sub; touch -d @9 . sub", cwd=origin / "d")
    sh("setfacl -dm u:8:rwx far", cwd=origin)
    before = below(origin / "d")
    m = mount(flush_delay="1h")
    os.rename(m / "d", m / "far/d")
    m.sync()
    assert below(origin / "far/d") == before
    assert (os.listdir(origin), os.listdir(origin / "far")) == (["far"], ["d"])


@pytest.mark.parametrize("script", [
    "mv d/f far/f", "mv d/f far/old", "ln -s f l; stagefs sync .; mv l far/l", "ln d/f far/f",
    "ln d/f far/f; stagefs sync .; echo again >>d/f", "ln d/f far/f; stagefs sync .; rm far/f",
    "mv d far/d; stagefs sync .; mv far/d e", "mv d/f far/f; stagefs sync .; echo again >>far/f"])
def test_the_origin_ends_as_the_mount_shows_it(mount, origin, script):
    populate(origin, {**TREE, "far/old": "old"})
    m = mount(flush_delay="1h", ttl="1h")
    m.sh(script)
    expected = contents(m.path)
    m.sync()
    assert contents(origin) == expected


@pytest.mark.parametrize("between", [
    "stat d/f", "stat far/f", "chmod 600 d/f", "mv d/f d/h; ln d/h d/f"])
def test_a_link_that_arrived_as_a_copy_is_no_conflict_later(mount, origin, between):
    populate(origin, TREE)
    m = mount(flush_delay="1h", ttl="0s")
    m.sh(f"ln d/f far/f; stagefs sync .; {between}; stagefs sync .; echo again >>d/f")
    m.sync()
    assert (origin / "d/f").read_text() == (origin / "far/f").read_text() == "textagain\n"
    assert not m.status()["conflicts"]


def test_cached_entries_go_on_matching_their_copies(mount, origin):
    data = random_bytes(16 << 20)
    populate(origin, TREE)
    (origin / "d/sub/large").write_bytes(data)
    m = mount(flush_delay="1h", ttl="0s")
    names = ["", "f", "sub", "sub/g", "sub/large"]
    numbers = [(m / "d" / name).stat().st_ino for name in names]
    m.sh("cat d/f; printf + >>d/sub/g; printf start 1<>d/sub/large")
    os.rename(m / "d", m / "far/d")
    m.sync()
    fetched = m.sent()["bytes_read"]
    assert [(m / "far/d" / name).stat().st_ino for name in names] == numbers
    assert (m / "far/d/f").read_text() == "text"
    assert m.sent()["bytes_read"] == fetched
    assert (origin / "far/d/sub/g").read_text() == "more+"
    assert (origin / "far/d/sub/large").read_bytes() == b"start" + data[5:]
    assert_same_tree(origin, m)


def test_what_changes_during_the_copy_stays_at_the_source(mount, meter, origin):
    populate(origin, TREE)
    m = mount(origin=meter, flush_delay="1h")
    os.rename(m / "d", m / "far/d")
    with meter.hold("rename", "far/.stagefs-*") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        sh("cp -p f ../t; printf TEXT >f; touch -r ../t f; mv ../t new", cwd=origin / "d")
    assert sync.wait() == 0
    assert contents(origin / "d") == {"f": "TEXT", "new": "text"}
    assert contents(origin / "far/d") == {"f": "text", "sub": None, "sub/g": "more", "empty": None}


def test_a_target_without_room_loses_nothing(mount, meter, origin):
    populate(origin, TREE)
    before = contents(origin)
    m = mount(origin=meter, flush_delay="1h")
    os.rename(m / "d", m / "far/d")
    with meter.refuse("write", "far/*", errno.EDQUOT):
        assert "quota" in m.sync(status=1).stderr
        assert contents(origin) == before
    m.sync()
    assert contents(origin) == contents(m.path)


@pytest.mark.parametrize("moved", ["d", "d/f"])
def test_a_kill_at_any_change_is_recovered(mount, meter, origin, moved):
    m = mount(origin=meter, flush_delay="1h", start=False)
    for number in itertools.count():
        sh("rm -rf d far/*", cwd=origin)
        populate(origin, TREE)
        m.start().sh(f"mv {moved} far/new")
        expected = contents(m.path)
        with meter.interfere(AtCalls("mkdir create link rename unlink rmdir", {number}, 0,
                                     lambda: os.kill(m.pid, 9))) as calls:
            m.sync(status=None)
        reached = bool(calls.seen)
        if not reached:
            os.kill(m.pid, 9)
        m.process.wait()
        m.start().umount()
        assert contents(origin) == expected, number
        if not reached:
            break
    assert number > 5
