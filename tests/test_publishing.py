"""How many new files get their names at the origin: trees, bursts, and each kind of filesystem."""

import errno
import os

import pytest

from harness import (
    SOURCE, USER, Meter, assert_same_tree, contents, need, populate, run, sh, spawn, wait_until,
)
from harness.faults import AtCalls, preload, published

pytestmark = pytest.mark.once
LUSTRE, GPFS = 0x0bd00bd0, 0x47504653
TREE = {f"new/{directory}{i}": f"{directory}{i}\n" for directory in ("", "a/", "a/b/", "c/")
        for i in range(5)}
BURST = {f"out/{i}": f"{i}\n" for i in range(200)}


def hidden(top):
    return [str(path) for path in top.rglob(".stagefs-*")]


def test_a_new_tree_appears_by_one_rename(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h", ttl="1h")
    populate(m, TREE)
    m.sh("ln -s 0 new/link; mkdir new/empty; chmod 640 new/1; touch -d @1000 new/2 new/a")
    with meter.hold("rename") as held, meter.watch("link unlink") as links:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        assert not (origin / "new").exists() and sync.poll() is None
        assert set(m.pending()) >= set(TREE)
    assert sync.wait() == 0
    assert [to for _, _, to in held.seen] == ["new"] and not links.seen
    assert meter.counts()["rename"] == 1
    assert meter.counts()["setattr"] <= len(TREE) + 1 + 2 * 5, "an mtime each, and no mode"
    assert_same_tree(origin, m.point)


def test_a_barrier_for_one_file_of_a_tree_waits_for_the_rename(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    populate(m, TREE)
    with meter.hold("rename") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        fsync = m.spawn("sync new/a/0")
        wait_until(lambda: m.status()["absorbed"]["by_kind"].get("fsync"), "the fsync")
        assert fsync.poll() is None
    assert fsync.wait() == 0 and (origin / "new/a/0").read_text() == "a/0\n"
    assert sync.wait() == 0


def test_what_is_changed_while_its_tree_is_built_arrives_as_changed(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    populate(m, TREE)
    with meter.hold("write", "*/c/4") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        m.sh("cd new; rm 0; echo other >0; echo more >>1; mv 2 ../out; mv a z; chmod 600 3; ln 4 5")
    assert sync.wait() == 0
    m.sync()
    assert_same_tree(origin, m.point)


def test_a_job_goes_on_in_a_tree_that_is_being_built(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h", ttl="0s")
    populate(m, TREE)
    with meter.hold("write", "*/c/4") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        assert m.exec("test ! -e new/missing; cat new/0").stdout == "0\n"
    assert sync.wait() == 0


@pytest.mark.parametrize("theirs", [{"new/theirs": "t\n"}, {"new/a/theirs": "t\n", "new/0": "0\n"}])
def test_a_tree_merges_with_one_that_came_meanwhile(mount, meter, origin, theirs):
    m = mount(origin=meter, flush_delay="1h")
    populate(m, TREE)
    with meter.hold("write", "*/c/4") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        populate(origin, theirs)
    assert sync.wait() == 0
    assert published(origin) == {name: text.encode() for name, text in (TREE | theirs).items()}
    assert not hidden(origin)
    assert meter.counts()["write"] <= len(TREE) + 1
    assert m.exec("cat " + " ".join(theirs)).stdout == "".join(theirs.values())


def test_a_merge_keeps_both_versions_of_a_file(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    populate(m, TREE)
    with meter.hold("write", "*/c/4") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        populate(origin, {"new/a/1": "theirs\n"})
    assert sync.wait() == 1
    assert (origin / "new/a/1").read_text() == "theirs\n"
    assert [path.read_text() for path in origin.glob("new/a/1.conflict-*")] == ["a/1\n"]


def test_a_file_that_is_refused_does_not_keep_its_tree_back(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    populate(m, TREE)
    with meter.refuse("create link rename", "*/b/3", errno.EDQUOT):
        assert "new/a/b/3: Disk quota exceeded" in m.sync(status=1).stderr
        assert set(published(origin)) == set(TREE) - {"new/a/b/3"}
    m.sync()
    assert_same_tree(origin, m.point)


def test_an_origin_that_renames_no_directory_gets_the_files_one_by_one(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h")
    populate(m, TREE)
    with meter.refuse("rename", "new", errno.EXDEV):
        m.sync()
    assert_same_tree(origin, m.point)


@pytest.mark.parametrize("files, kinds, number", [
    (TREE, "mkdir", 0), (TREE, "write", 9), (TREE, "rename", 0), (BURST, "write", 90),
    (BURST, "rmdir", 0)], ids=["tree-begun", "tree-half", "tree-renamed", "burst", "burst-end"])
def test_a_kill_leaves_nothing_hidden_and_no_conflict(mount, meter, origin, files, kinds, number):
    populate(origin, {"out/old": "old\n"})
    m = mount(origin=meter, flush_delay="1h")
    populate(m, files)
    with meter.interfere(AtCalls(kinds, {number}, 0, lambda: os.kill(m.pid, 9))):
        m.sync(status=None)
        m.process.wait()
    for name, data in published(origin).items():
        assert data == files.get(name, "old\n").encode()
    m.start()
    m.sh(f"echo changed >{next(iter(files))}; rm {list(files)[1]}")
    m.sync()
    assert not hidden(origin) and contents(origin) == contents(m.point)


def test_a_burst_shares_its_syncs_and_leaves_no_subdirectory(mount, meter, origin):
    (origin / "out").mkdir()
    m = mount(origin=meter, flush_delay="1h")
    populate(m, BURST)
    with meter.watch("create") as made, meter.watch("fsyncdir") as synced:
        m.sync()
    assert contents(origin / "out") == contents(m / "out") and not hidden(origin)
    assert sum(path.count("/") == 2 for _, path in made.seen) > len(BURST) * 0.9
    assert 1 <= len(synced.seen) <= len(BURST) / 4


def test_a_barrier_waits_for_the_shared_sync_and_hears_of_its_failure(mount, meter, origin):
    (origin / "out").mkdir()
    m = mount(origin=meter, flush_delay="1h")
    m.sh("touch out/{1..8}")
    with meter.hold("fsyncdir", "out") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        assert sync.poll() is None and len(m.pending()) == 8
        with meter.watch("fsyncdir", "out") as again:
            held.end(errno.EIO)
            assert sync.wait() == 0
    assert len(os.listdir(origin / "out")) == 8 and again.seen


def test_bursts_and_trees_inherit_group_and_default_acl(mount, origin, work):
    need("setfacl", "acl")
    plain = work / "plain"
    plain.mkdir()
    for top in origin, plain:
        sh(f"chown {USER} .; mkdir out; chown {USER}:4321 out; chmod 2770 out;"
           "setfacl -dm u:4322:rw out", cwd=top)
    script = "umask 077; cd out; mkdir -p t/u; for i in {1..60}; do echo $i | tee $i t/u/$i; done"
    m = mount(user=USER, flush_delay="1h")
    m.sh(script)
    sh(script, cwd=plain, user=USER)
    m.sync()
    assert m.sent()["rmdir"] == 2
    listing = "find out | sort | xargs getfacl -n"
    assert sh(listing, cwd=origin).stdout == sh(listing, cwd=plain).stdout


def test_a_marker_and_a_private_log_cost_no_needless_request(mount, meter, origin):
    m = mount(origin=meter, flush_delay="1h", rules="log log private\ndone marker")
    m.sh("echo line >log")
    m.sync()
    assert m.sent()["open"] == 0, "it takes no lock"
    with meter.watch("fsync fsyncdir") as synced:
        m.sh(": >done")
        m.sync()
    assert [kind for kind, _ in synced.seen] == ["fsyncdir"]
    assert contents(origin) == {"log": "line\n", "done": ""}


@pytest.fixture
def posing(mount, work):
    """Mounts an origin that says it is of some type. Gives the mount, and the calls so far."""
    library, calls = work / "fs_type.so", work / "calls"
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", library,
        SOURCE / "tests/harness/fs_type.c")

    def start(kind):
        env = {**preload(library), "FS_TYPE": str(kind), "FS_CALLS": str(calls)}
        m = mount(env=env, flush_delay="1h")
        calls.write_text("")
        return m, lambda: [line.split() for line in calls.read_text().splitlines()]
    return start


def test_on_lustre_no_new_file_takes_a_rename(posing, origin):
    m, calls = posing(LUSTRE)
    populate(m, TREE | BURST)
    m.sync()
    assert [call for call, *_ in calls()] == ["link"] * len(TREE | BURST)
    assert_same_tree(origin, m.point)


def test_on_gpfs_a_new_file_has_no_temporary_name(posing, origin):
    (origin / "out").mkdir()
    m, calls = posing(GPFS)
    populate(m, BURST)
    populate(origin, {"out/7": "theirs\n"})
    assert "out/7" in m.sync(status=1).stderr
    assert all(call == "link" and old.startswith("/proc/") for call, old, _ in calls())
    assert m.sent()["unlink"] == m.sent()["mkdir"] == 0
    assert sorted(published(origin).values()) == sorted(
        text.encode() for text in [*BURST.values(), "theirs\n"])
    m.sh("echo again >out/1")
    m.sync()
    assert (origin / "out/1").read_text() == "again\n"


def test_a_call_is_counted_with_all_that_it_implies_before_it_is_made(mount, origin, sandbox):
    meter = Meter(origin, sandbox.work / "meter", sandbox.logs / "meter", cache="1h")
    m = mount(origin=meter, flush_delay="1h")
    m.sh("echo data >first; sync first; echo data >f")
    before, earlier = m.sent()["total"], meter.counts()
    with meter.hold("create") as held:
        sync = spawn("stagefs", "sync", m.point)
        held.wait()
        assert m.sent()["total"] - before == 3, "the lookup, the creation, and its attributes"
    assert sync.wait() == 0
    assert meter.counts(earlier)["total"] == 11
    assert m.sent()["total"] - before == 12, "the meter does not count the directory's sync"
