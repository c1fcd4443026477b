"""Changing what belongs to another user, or lies where the writer may not make names."""

import errno
import os
import pwd
import stat

import pytest

from harness import OTHER_USER, USER, contents, populate, random_bytes, sh, spawn
from harness.faults import kill_in_flush

WRITER, COLLEAGUE = pwd.getpwnam(USER), pwd.getpwnam(OTHER_USER)
SITUATIONS = {
    "colleague's file": f"chmod 777 d; chown {COLLEAGUE.pw_uid} d/f",
    "foreign group": f"chmod 777 d; chown {WRITER.pw_uid}:4321 d/f",
    "sticky directory": f"chmod 1777 d; chown {COLLEAGUE.pw_uid} d/f",
    "closed directory": f"chmod 755 d; chown {WRITER.pw_uid}:{WRITER.pw_gid} d/f",
}


def identity(path):
    st = path.stat()
    return st.st_ino, st.st_uid, st.st_gid, stat.S_IMODE(st.st_mode)


def prepare(origin, situation, text="old text"):
    populate(origin, {"d/f": text})
    sh(f"chmod 666 d/f; {SITUATIONS[situation]}", cwd=origin)
    return identity(origin / "d/f")


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("script, text", [
    ("printf new >d/f", "new"), ("printf + >>d/f", "old text+"), (": >d/f", ""),
    ("printf N 1<>d/f", "Nld text"), ("touch d/f", "old text")])
def test_a_file_keeps_its_owner_and_group(mount, origin, situation, script, text):
    before = prepare(origin, situation)
    os.utime(origin / "d/f", (1, 1))
    m = mount(user=USER, flush_delay="1h")
    m.sh(f"{script}; stagefs sync .")
    assert contents(origin) == {"d": None, "d/f": text}
    assert identity(origin / "d/f") == before
    assert (origin / "d/f").stat().st_mtime > 1
    m.sh("printf again >d/f; stagefs sync .")
    assert contents(origin) == {"d": None, "d/f": "again"}


def test_a_file_of_ones_own_is_still_replaced_whole(mount, origin):
    populate(origin, {"f": "old"})
    os.chown(origin / "f", WRITER.pw_uid, WRITER.pw_gid)
    with open(origin / "f") as reader:
        mount(user=USER).sh("printf new >f; stagefs sync .")
        assert reader.read() == "old"


def test_links_stay_and_only_the_growth_is_sent(mount, origin):
    prepare(origin, "closed directory", "x" * 100000)
    os.link(origin / "d/f", origin / "d/g")
    m = mount(user=USER, flush_delay="1h")
    m.sh("cat d/f d/g >/dev/null; printf more >>d/f; stagefs sync .")
    assert (origin / "d/g").read_text() == "x" * 100000 + "more"
    assert m.sent()["bytes_written"] == 4


def test_what_was_never_fetched_stays_in_place(mount, origin):
    prepare(origin, "colleague's file")
    data = random_bytes(20 << 20)
    (origin / "d/f").write_bytes(data)
    m = mount(user=USER, flush_delay="1h", cache_size="16M")
    m.sh("printf start 1<>d/f; stagefs sync .")
    assert (origin / "d/f").read_bytes() == b"start" + data[5:]
    assert m.sent()["bytes_written"] < len(data) // 2


def test_a_colleagues_new_version_is_not_overwritten(mount, origin):
    prepare(origin, "colleague's file")
    m = mount(user=USER, flush_delay="1h", ttl="1h")
    m.sh("printf ours >d/f")
    (origin / "d/f").write_text("theirs")
    m.sync(status=1)
    assert (origin / "d/f").read_text() == "theirs"
    assert [path.read_text() for path in origin.glob("d/f.conflict-*")] == ["ours"]


def test_a_set_id_bit_of_a_colleague_does_not_stop_a_write(mount, origin):
    prepare(origin, "colleague's file")
    (origin / "d/f").chmod(0o4777)
    mount(user=USER).sh("printf + >>d/f; stagefs sync .")
    assert identity(origin / "d/f")[1::2] == (COLLEAGUE.pw_uid, 0o777)


@pytest.mark.parametrize("killed", [False, True])
def test_a_half_written_copy_is_written_again(mount, meter, origin, killed):
    populate(origin, {"f": "old text"})
    m = mount(origin=meter, flush_delay="1h")
    m.sh("printf new >f")
    with meter.refuse("create", "*", errno.EACCES):
        held = meter.hold("write", "f")
        spawn("stagefs", "sync", m.point)
        held.wait()
        assert (origin / "f").read_text() == ""
        if killed:
            os.kill(m.pid, 9)
        held.end(errno.EIO)
        if killed:
            m.process.wait()
            m.start()
        m.sync()
    assert contents(origin) == {"f": "new"}


@pytest.mark.parametrize("theirs, text", [("printf hers >f", "hers"), ("printf + >>f", "+"),
                                          ("printf 'much longer' >f", "much longer")])
def test_what_another_wrote_into_a_half_written_copy_is_kept(mount, meter, origin, theirs, text):
    populate(origin, {"f": "old text"})
    m = mount(origin=meter, flush_delay="1h")
    m.sh("printf 'new text' >f")
    with meter.refuse("create", "*", errno.EACCES):
        kill_in_flush(m, meter, "write", error=errno.EIO)
    sh(theirs, cwd=origin)
    assert "conflict" in m.start().sync(status=1).stderr
    assert sorted(contents(origin).values()) == sorted([text, "new text"])


def test_nothing_of_ours_lands_on_anothers_directory_of_the_same_name(mount, origin):
    m = mount(flush_delay="1h", ttl="1h")
    m.sh("mkdir d; chmod 777 d; chgrp 7 d; touch -d @5 d")
    sh(f"mkdir -m 700 d; chown {COLLEAGUE.pw_uid} d", cwd=origin)
    before = identity(origin / "d"), (origin / "d").stat().st_mtime_ns
    m.sync()
    assert (identity(origin / "d"), (origin / "d").stat().st_mtime_ns) == before


def test_a_directorys_time_costs_one_change_and_may_be_refused(mount, meter, origin):
    populate(origin, {"d": None})
    m = mount(origin=meter, flush_delay="1h")
    m.sh("touch -d @5 d")
    before = meter.counts()
    m.sync()
    sent = meter.counts(before)
    assert ((origin / "d").stat().st_mtime, sent["changes"], sent["fsync"]) == (5, 1, 0)
    with meter.refuse("setattr", "d", errno.EPERM) as refused:
        m.sh("touch -d @6 d; stagefs sync .")
    assert len(refused.seen) == 1


@pytest.mark.parametrize("script", ["mv d/f d/g; printf new >d/g", "printf new >d/f; mv d/f d/g"])
def test_a_colleagues_file_that_is_renamed_and_written_stays_theirs(mount, origin, script):
    before = prepare(origin, "colleague's file")
    mount(user=USER, flush_delay="1h").sh(f"{script}; stagefs sync .")
    assert contents(origin) == {"d": None, "d/g": "new"}
    assert identity(origin / "d/g") == before


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_file_that_outgrows_the_cache_keeps_its_owner_and_group(mount, origin, work, situation):
    before, data = prepare(origin, situation), random_bytes(12 << 20, 1)
    (work / "data").write_bytes(data)
    mount(user=USER, cache_size="4M").sh(f"cat {work}/data >d/f; stagefs sync .")
    assert os.listdir(origin / "d") == ["f"] and (origin / "d/f").read_bytes() == data
    assert identity(origin / "d/f") == before
