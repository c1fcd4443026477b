"""Two nodes reach for one name at once, and what a lost node leaves behind."""

import errno
import os
import time

import pytest

from harness import Meter, Node, contents, populate, sh, spawn, wait_until
from harness.faults import paused, preload

DAY = 24 * 3600


@pytest.fixture
def racers(mount, meter, origin, sandbox):
    """Two mounts, each through a client of its own. The first one's is `meter`."""
    other = Meter(origin, sandbox.work / "other-meter", sandbox.logs / "other-meter")
    yield [mount(origin=client, node=Node(name), flush_delay="1h", ttl="1h")
           for client, name in ((meter, "first"), (other, "second"))]
    other.close()


def begin_sync(m):
    return spawn("stagefs", "sync", m.point, node=m.node)


@pytest.mark.parametrize("script, ours", [
    ("printf A >new", "A"), ("mv old new", "old"), ("ln old new", "old"),
    ("ln -s A new", "-> A"), (": >new", "")])
def test_a_name_that_is_taken_at_the_last_moment_is_not_replaced(racers, meter, origin, script,
                                                                 ours):
    populate(origin, {"old": "old"})
    racers[0].sh(script)
    racers[1].sh("printf B >new")
    with meter.hold("link rename symlink create", "new") as held:
        first = begin_sync(racers[0])
        held.wait()
        racers[1].sync()
    assert first.wait() == 1
    found = contents(origin)
    assert found.pop("new") == "B"
    assert found.pop("new.conflict-first-1") == ours
    assert found == ({} if script.startswith("mv") else {"old": "old"})


@pytest.mark.parametrize("script, after", [
    ("printf A >new", {"old": "old", "new": "A"}), ("mv old new", {"new": "old"}),
    ("ln old new", {"old": "old", "new": "old"})])
@pytest.mark.parametrize("error", [errno.EEXIST, errno.EACCES])
def test_a_link_that_fails_after_its_effect_arrives(mount, meter, origin, script, after, error):
    populate(origin, {"old": "old"})
    m = mount(origin=meter, flush_delay="1h")
    m.sh(script)
    with meter.refuse("link", "new", -error) as twice:
        m.sync()
    assert len(twice.seen) == 1
    assert contents(origin) == after


@pytest.mark.parametrize("script, after", [
    ("printf A >new", {"old": "old", "new": "A"}), ("mv old new", {"new": "old"})])
def test_a_kill_between_the_link_and_the_unlink_leaves_one_name(mount, meter, origin, script,
                                                                after):
    populate(origin, {"old": "old"})
    m = mount(origin=meter, flush_delay="1h")
    m.sh(script)
    held = meter.hold("unlink")
    begin_sync(m)
    held.wait()
    assert (origin / "new").stat().st_nlink == 2
    os.kill(m.pid, 9)
    held.end(errno.EIO)
    m.process.wait()
    m.start().sync()
    assert contents(origin) == after


def test_an_origin_without_links_still_takes_files(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    with meter.refuse("link", "*", errno.EOPNOTSUPP) as refused:
        m.sh("printf A >a; stagefs sync .; printf B >b; mv a c; stagefs sync .")
    assert len(refused.seen) == 1
    assert contents(origin) == {"b": "B", "c": "A"}


@pytest.mark.parametrize("through_meter", [False, True])
def test_a_renamed_directory_does_not_replace_an_unseen_empty_one(mount, meter, origin,
                                                                  through_meter):
    populate(origin, {"d/f": "text"})
    m = mount(origin=meter if through_meter else origin, node=Node("n"), flush_delay="1h", ttl="1h")
    m.sh("mv d e")
    (origin / "e").mkdir()
    m.sync(status=1)
    assert contents(origin) == {"e": None, "e.conflict-n-1": None, "e.conflict-n-1/f": "text"}


@pytest.mark.parametrize("script, after", [
    ("printf ours >f", {"f": "theirs", "f.conflict-n-1": "ours"}), ("rm f", {"f": "theirs"})])
def test_a_local_origin_leaves_no_window_after_the_check(mount, origin, work, script, after):
    populate(origin, {"f": "old"})
    flag = work / "paused"
    library = paused(work, "renameat2",
                     "int a, const char *b, int c, const char *d, unsigned flags", flag)
    m = mount(node=Node("n"), flush_delay="1h", ttl="1h", env=preload(library))
    m.sh(f"cat f; {script}")
    sync = begin_sync(m)
    wait_until(flag.exists, "the rename")
    (origin / "f").write_text("theirs")
    flag.unlink()
    assert sync.wait() == 1
    assert contents(origin) == after


@pytest.mark.parametrize("script", [
    "printf same >new", ": >new", "ln -s same new", "printf same >old", "seq 500000 >new"])
def test_equal_bytes_are_no_conflict(racers, origin, script):
    populate(origin, {"old": "old"})
    for m in racers:
        m.sh(f"cat old; {script}")
    racers[0].sync()
    first = contents(origin)
    racers[1].sync()
    assert contents(origin) == first
    racers[1].sh("rm -f new old; stagefs sync .")
    assert contents(origin) == {}


def test_a_spilled_file_with_equal_bytes_is_no_conflict(mount, origin):
    m = mount(flush_delay="1h", cache_size="4M")
    data = os.urandom(12 << 20)
    with open(m / "f", "w+b") as file:
        file.write(data)
        assert [name for name in os.listdir(origin) if name.startswith(".stagefs-")]
        (origin / "f").write_bytes(data)
    m.sync()
    assert os.listdir(origin) == ["f"]
    assert (m / "f").read_bytes() == data


@pytest.mark.parametrize("number, days, stays", [
    ("1f", 8, False), ("1f", 6, True), ("01f", 40, True)])
def test_only_abandoned_temporaries_go_with_their_directory(mount, origin, number, days, stays):
    name = f"d/.stagefs-0123456789abcdef-{number}.tmp"
    populate(origin, {name: "left"})
    os.utime(origin / name, (time.time() - days * DAY,) * 2)
    mount().sh("rmdir d; stagefs sync .")
    assert contents(origin) == ({"d": None, name: "left"} if stays else {})


def test_an_abandoned_tree_goes_but_not_beside_anothers_file(mount, origin):
    hidden = ".stagefs-0123456789abcdef-1.tmp"
    populate(origin, {f"d/{hidden}/sub/f": "left", f"e/{hidden}": "left"})
    for each in "de":
        os.utime(origin / each / hidden, (0, 0))
    m = mount(flush_delay="1h")
    m.sh("rmdir d e")
    populate(origin, {"e/new": "new"})
    m.sync()
    assert contents(origin) == {"e": None, f"e/{hidden}": "left", "e/new": "new"}


def test_a_cut_log_line_is_not_completed_after_anothers(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h", rules="*.log log")
    line = "x" * (3 << 19) + "\n"
    (m / "a.log").write_text(line)
    first = meter.hold("write", "a.log")
    sync = begin_sync(m)
    first.wait()
    with meter.refuse("write", "a.log", errno.EDQUOT):
        first.end()
        assert sync.wait() == 1
        m.sync(status=1)
        cut = (origin / "a.log").read_text()
        assert 0 < len(cut) < len(line)
        with open(origin / "a.log", "a") as log:
            log.write("other\n")
    m.sync()
    assert (origin / "a.log").read_text() == cut + "other\n" + line


def test_equal_bytes_that_arrive_again_during_the_comparison_are_no_conflict(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    m.sh("echo same >f")
    sh("echo same >f", cwd=origin)
    with meter.hold("open", "f") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        sh("echo same >f; touch -d @9 f", cwd=origin)
    assert sync.wait() == 0
    assert contents(origin) == {"f": "same\n"}
