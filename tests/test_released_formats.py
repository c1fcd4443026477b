"""What an earlier release stored opens whole. data/make_released.py says what the archives hold."""

import errno
import json
import os
from pathlib import Path

import pytest

from harness import Meter, assert_same_tree, run, snapshot, stagefs
from harness.faults import CHANGES
from harness.released import EXPECTED, ORIGIN, PACKS, POINT, STATE, STORE, UNPACKED, adopt, restore

DATA = Path(__file__).parent / "data"
CONFLICT = "clash/f.conflict-node1-1"
XATTRS = {"user.text": b"value", "user.bytes": b"\0\xff\0"}
LOCAL = "r/f.local"
CUT = [f"cut-{name.replace('/', f'-{when}/', 1)}" for when in ("before", "after")
       for name in ("write/old", "publish/old", "append/a.log", "mkdir/d/f")]
# Files whose bytes are all in the state, and those of which a part is only at the origin.
WHOLE = ["new/deep/f", "new/empty", "new/\udcff\né", "new/one", "new/sparse", "new/xattrs",
         "new/open", "in/edited", "in/replaced", "r/new.log", "r/result", "r/task.done", "job/f",
         "p2/out/d/f", *(path for path in CUT if not path.endswith(".log"))]
PARTLY = ["in/large", "r/run.log", *(path for path in CUT if path.endswith(".log"))]
PENDING = {
    "new/deep": "create", "new/deep/f": "create", "new/symlink": "create", "new/fifo": "create",
    "new/open": "create", "job/f": "create", "r/task.done": "create", "p2/out/d/f": "create",
    "in/edited": "write", "in/large": "write", "r/run.log": "write", "in/mode": "attributes",
    "in/mtime": "attributes", "in/removed": "remove", "in/gone": "remove", "new/moved": "rename",
    "in/renamed": "rename", "in/a": "rename", "in/b": "rename",
}
FLUSHED = {"in/kept", "r/flushed", "p1/out/f"}


@pytest.fixture(autouse=True, params=["200f509"])
def release(request, sandbox):
    restore(DATA / f"release-{request.param}.tar.gz")


def assert_as_expected(top, also=()):
    """The mtime of a log or a marker is the origin's own. `also` has patterns of other names."""
    __tracebackhide__ = True
    expected = snapshot(EXPECTED)
    for name, facts in expected.items():
        if name.endswith((".log", ".done")) or name.startswith("clash/"):
            del facts["mtime"]
    seen = {name: facts for name, facts in snapshot(top).items()
            if not any(Path(name).match(pattern) for pattern in also)}
    # A file that was open at the kill gets its body's mtime, which is of about the same instant.
    written = expected["new/open"].pop("mtime")
    assert_same_tree(seen, expected)
    assert abs(seen["new/open"]["mtime"] - written) < 10**8
    assert {name: os.getxattr(top / "new/xattrs", name)
            for name in os.listxattr(top / "new/xattrs")} == XATTRS


def assert_all_arrived():
    __tracebackhide__ = True
    assert [len(list(STORE.glob(f"p{number}/out/*"))) for number in (1, 2, 3)] == [1, 1, 1]
    stagefs("unpack", "--remove", STORE)
    assert_as_expected(STORE)
    assert (STORE / "new/sparse").stat().st_blocks * 512 < 1 << 20


@pytest.mark.once
def test_check_lists_the_changes_and_copies_the_files(work):
    adopt()
    before = snapshot(STATE / "bodies"), (STATE / "namespace.mdb").read_bytes()
    report = json.loads(stagefs("check", "--json", "--state", STATE).stdout)
    changes = {row["path"]: row["change"] for row in report["unflushed"]}
    assert {path: changes.get(path) for path in PENDING} == PENDING
    assert not changes.keys() & FLUSHED
    stagefs("check", "--copy-to", work / "copy", "--state", STATE)
    for path in WHOLE:
        assert (work / "copy" / path).read_bytes() == (EXPECTED / path).read_bytes(), path
    for path in PARTLY:
        copy, whole = ((top / path).read_bytes() for top in (work / "copy", EXPECTED))
        assert len(copy) == len(whole) and any(copy), path
        assert all(ours in (0, theirs) for ours, theirs in zip(copy, whole)), path
    assert (work / "copy" / LOCAL).read_text() == "mine\n"
    assert (snapshot(STATE / "bodies"), (STATE / "namespace.mdb").read_bytes()) == before


@pytest.mark.once
@pytest.mark.parametrize("rebooted", [False, True])
def test_recover_delivers_everything_and_reports_the_conflict(rebooted):
    adopt(rebooted)
    if rebooted:
        assert "before a reboot" in stagefs("recover", "--state", STATE, status=1).stderr
    message = stagefs("recover", *["--trust"] * rebooted, "--state", STATE, status=1).stderr
    assert Path(CONFLICT).name in message and message.count("conflict on") == 1
    assert not (STATE / "namespace.mdb").exists()
    assert_all_arrived()


@pytest.mark.parametrize("look_first", [False, True])
def test_a_new_mount_goes_on(mount, look_first):
    adopt()
    mounted = mount(origin=ORIGIN, at=POINT, state=STATE, rules=(STATE / "rules").read_text(),
                    xattrs=True, flush_delay="1h")
    if look_first:
        assert_as_expected(POINT, also=[LOCAL, "stagefs-*.tar"])
    assert (mounted / LOCAL).read_text() == "mine\n"
    assert Path(CONFLICT).name in mounted.sync(status=1).stderr
    mounted.sync()
    mounted.evict()
    assert_as_expected(POINT, also=[LOCAL, "stagefs-*.tar"])
    mounted.umount()
    assert_all_arrived()


@pytest.mark.once
def test_pending_lists_the_changes_of_a_mount_that_cannot_flush(mount, sandbox):
    adopt()
    run("umount", ORIGIN)
    meter = Meter(STORE, ORIGIN, sandbox.logs / "meter")
    with meter.refuse(CHANGES, "*", errno.EROFS):
        mounted = mount(origin=meter, at=POINT, state=STATE, rules=(STATE / "rules").read_text(),
                        xattrs=True, flush_delay="1h")
        rows = json.loads(mounted.stagefs("pending", "--json", POINT).stdout)
    paths = {row["path"] for row in rows}
    # The flusher may have gathered that file into an archive by now.
    assert PENDING.keys() - {"p2/out/d/f"} <= paths and not paths & FLUSHED
    meter.close()


@pytest.mark.once
@pytest.mark.parametrize("where", ["beside", "into"])
def test_unpack_restores_the_packs(work, where):
    assert len(list(PACKS.glob("out/stagefs-*.tar"))) == 2
    stagefs("unpack", *["--remove"] if where == "beside" else ["--into", work / "into"], PACKS)
    assert_same_tree(PACKS if where == "beside" else work / "into", UNPACKED)


@pytest.mark.once
def test_the_packs_can_be_merged():
    assert "packs merged: 2," in stagefs("pack", "--remove", PACKS / "out").stdout
    stagefs("unpack", "--remove", PACKS)
    assert_same_tree(PACKS, UNPACKED)
