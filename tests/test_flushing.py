"""What reaches the origin, when, and at what cost: promises 2, 3, 4 and 9."""

import os
import time
from pathlib import Path

import pytest

from harness import (
    USER, assert_same_tree, contents, need, populate, random_bytes, sh, wait_until,
)

MIB = 1 << 20


def test_what_does_not_survive_costs_no_change(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("""mkdir -p job/in; head -c 1M /dev/zero >job/f; ln job/f twin; ln -s f job/in/link
                  mkfifo pipe; chmod 700 job; mv job other; rm -r other twin pipe""")
    mounted.sync()
    assert meter.counts()["changes"] == meter.counts()["bytes_written"] == 0
    assert contents(origin) == {}


def test_a_file_is_written_once_under_its_last_name(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    watched = meter.watch("create mkdir rename link")
    mounted.sh("""mkdir draft; for i in {1..50}; do echo line >>draft/first; done
                  mv draft/first draft/second; mv draft/second last; rmdir draft""")
    mounted.sync()
    assert contents(origin) == {"last": "line\n" * 50}
    assert (meter.counts()["write"], meter.counts()["bytes_written"]) == (1, 250)
    assert not [request for request in watched.seen
                if any(word in str(request) for word in ("draft", "first", "second"))]


@pytest.mark.parametrize("script, renames", [
    ("mv d/f g", 1), ("mv d e", 1), ("mv d e; mv e/f e/g; mv e h", 2), ("mv d e; mv e d", 0),
    ("mv d/f t; mv d/sub/g d/f; mv t d/sub/g", 3), ("mv d/sub top; mv d top/d", 2),
])
def test_a_rename_moves_no_data(mount, meter, origin, work, script, renames):
    for top in origin, work / "plain":
        populate(top, {"d/f": "one", "d/sub/g": "two"})
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh(script)
    sh(script, cwd=work / "plain")
    mounted.sync()
    counts = meter.counts()
    assert contents(origin) == contents(work / "plain")
    assert (counts["bytes_read"], counts["bytes_written"], counts["mkdir"]) == (0, 0, 0)
    assert counts["rename"] <= renames + 1


def test_unfetched_children_of_a_renamed_directory_stay_readable(mount, origin):
    populate(origin, {"d/before": "1", "d/sub/after": "2"})
    mounted = mount(flush_delay="1h")
    assert mounted.sh("mv d e; mkdir d; cat e/before").stdout == "1"
    mounted.sync()
    assert mounted.sh("cat e/sub/after").stdout == "2"


@pytest.mark.parametrize("script", ["chmod 600 f", "touch -d @5 f", "chgrp 7 f", "ln f g", "rm f"])
def test_a_change_of_names_or_attributes_moves_no_data(mount, origin, script):
    populate(origin, {"f": random_bytes(MIB)})
    mounted = mount()
    mounted.sh(script)
    mounted.sync()
    assert mounted.sent()["bytes_read"] == mounted.sent()["bytes_written"] == 0
    assert_same_tree(origin, mounted)


def test_overwriting_an_input_does_not_fetch_it(mount, origin):
    populate(origin, {"f": random_bytes(MIB)})
    mounted = mount()
    mounted.sh("echo new >f; stagefs sync .")
    assert (origin / "f").read_text() == "new\n" and mounted.sent()["bytes_read"] == 0


def test_opening_for_writing_is_no_change(mount, origin):
    populate(origin, {"f": "data"})
    mounted = mount()
    mounted.sh("cat f; : <>f; : >>f; stagefs sync .")
    assert mounted.sent()["changes"] == 0


@pytest.mark.parametrize("user", [None, USER])
def test_the_origin_holds_ordinary_files(mount, origin, work, user):
    script = """mkdir -p a/b empty; echo one >a/f; : >a/none; ln a/f a/b/twin; ln -s ../f a/b/link
                head -c 3000000 /dev/zero | tr '\\0' x >big; printf '#!/bin/sh\\n' >run; mkfifo pipe
                chmod 750 run; chmod 400 big; chmod 500 a/b; chmod 1777 empty
                touch -d @1234567890.123456789 a/f a/none big run"""
    mounted = mount(user=user)
    mounted.sh(script)
    mounted.umount()
    sh(f"mkdir plain; cd plain; {script}", user=user, cwd=work)
    assert_same_tree(origin, work / "plain")


def test_groups_and_owners_are_kept(mount, origin):
    mount().sh("mkdir d; touch f; ln -s f link; chown -h 3:7 d f link; stagefs sync .")
    assert sh("stat -c %u:%g d f link", cwd=origin).stdout.split() == ["3:7"] * 3


@pytest.mark.parametrize("script", ["echo new >f", "echo new >t; mv t f"])
def test_a_rewritten_file_keeps_its_acl_and_another_does_not_take_it(mount, origin, script):
    need("setfacl", "acl")
    sh("echo old >f; setfacl -m u:daemon:r f", cwd=origin)
    mount().sh(f"{script}; stagefs sync .")
    assert (origin / "f").read_text() == "new\n"
    assert ("user:daemon:r--" in sh("getfacl f", cwd=origin).stdout) == ("mv" not in script)


@pytest.mark.parametrize("old", [None, "old"])
def test_a_file_appears_whole_or_not_at_all(mount, meter, origin, old):
    populate(origin, {"f": old} if old else {})
    mounted = mount(origin=meter, flush_delay="0s")
    with meter.hold("write") as held:
        (mounted / "f").write_bytes(random_bytes(3 * MIB))
        held.wait()
        assert contents(origin).get("f") == old
        assert all(name.startswith(".") for name in os.listdir(origin) if name != "f")
        assert os.listdir(mounted) == ["f"]
    mounted.sync()
    assert os.listdir(origin) == ["f"] and (origin / "f").read_bytes() == random_bytes(3 * MIB)


def test_a_change_leaves_by_itself_after_the_delay(mount, origin):
    mounted = mount(flush_delay="500ms")
    began = time.monotonic()
    populate(mounted, {"d/f": "data"})
    wait_until((origin / "d/f").exists, "the flush")
    assert time.monotonic() - began >= 0.5
    assert (origin / "d/f").read_text() == "data"


def test_an_open_file_waits_for_its_close_or_a_barrier(mount, origin):
    mounted = mount(flush_delay="0s")
    with open(mounted / "open", "wb", buffering=0) as file:
        file.write(b"one")
        populate(mounted, {"closed": ""})
        wait_until((origin / "closed").exists, "the flush")
        assert not (origin / "open").exists()
        mounted.sync()
        assert (origin / "open").read_text() == "one"
        file.write(b" two")
    wait_until(lambda: (origin / "open").read_text() == "one two", "the flush after the close")


def test_fsync_is_a_barrier_for_its_file(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    populate(mounted, {"a/b/f": "data", "neighbour": "x"})
    mounted.sh("sync a/b/f")
    assert contents(origin) == {"a": None, "a/b": None, "a/b/f": "data"}
    assert meter.counts()["fsync"] >= 1


def test_fsync_of_a_directory_makes_its_names_durable(mount, origin):
    populate(origin, {"d/old": "1", "d/doomed": "2"})
    mount(flush_delay="1h").sh("mv d/old d/new; rm d/doomed; sync d")
    assert contents(origin) == {"d": None, "d/new": "1"}


def test_fsync_of_a_directory_covers_a_synced_file_that_is_still_open(mount, origin):
    mounted = mount(flush_delay="1h")
    mounted.sh("exec 3>draft 4>other; echo data >&3; echo half >&4; sync draft; mv draft f; sync .;"
               f"cp -r {origin} ../seen")
    assert contents(mounted.path.parent / "seen") == {"f": "data\n"}


def test_fsync_local_stays_on_the_node(mount, origin):
    mounted = mount(flush_delay="1h", fsync="local")
    mounted.sh("echo data >f; sync f .")
    assert contents(origin) == {}


def test_a_flush_repeats_nothing(mount):
    mounted = mount()
    mounted.sh("mkdir d; echo data >d/f; ln -s f d/link; stagefs sync .")
    before = mounted.sent()
    mounted.sh("cat d/link; sync d/f; stagefs sync .")
    for kind in "changes", "bytes_written", "bytes_read":
        assert mounted.sent()[kind] == before[kind]


@pytest.mark.concurrent
def test_files_are_flushed_in_parallel(mount, meter, origin):
    populate(origin, {f"d{number}": None for number in range(8)})
    mounted = mount(origin=meter, flush_delay="0s")
    with meter.hold("write") as held:
        populate(mounted, {f"d{number}/f": "data" for number in range(8)})
        held.wait(4)
    mounted.wait_flushed()
    assert_same_tree(origin, mounted)


def test_a_write_during_a_flush_is_not_lost(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="0s")
    with meter.hold("fsync rename") as held:
        mounted.sh("echo first >f")
        held.wait()
        mounted.sh("echo again 1<>f; chmod 600 f")
    mounted.wait_flushed()
    assert contents(origin) == {"f": "again\n"}
    assert_same_tree(origin, mounted)


@pytest.mark.unsanitized
def test_an_idle_mount_neither_wakes_nor_asks(mount, meter, origin):
    def switches():
        return {thread.name: [line for line in (thread / "status").read_text().splitlines()
                              if "ctxt_switches" in line]
                for thread in Path(f"/proc/{mounted.pid}/task").iterdir()}

    def slept_through(seconds):
        before = switches()
        time.sleep(seconds)
        return switches() == before

    populate(origin, {"input": "data"})
    mounted = mount(origin=meter, flush_delay="10ms", ttl="10ms")
    mounted.sh("cp input output")
    mounted.wait_flushed()
    before = meter.counts()
    wait_until(lambda: slept_through(2.5), "2.5 s without a wake-up", timeout=30)
    assert meter.counts(before)["total"] == 0
