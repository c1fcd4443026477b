"""What is closed to others leaves the archives that they can read, or the barrier fails."""

import errno
import os
import stat

import pytest

from harness import assert_same_tree, contents, need, sh, stagefs

START = """mkdir -p out/d/e out/closed closed; chmod 700 out/closed closed
           echo secret >out/d/e/f; echo public >out/g"""
GROW = "head -c 2M /dev/zero >>out/d/e/f"

pytestmark = pytest.mark.once

OF_MEMBERS = {
    "chmod": "chmod 600 out/d/e/f",
    "chmod and touch": "chmod 600 out/d/e/f; touch -d 2001-02-03 out/d/e/f",
    "chmod a directory": "chmod 700 out/d",
    "rewrite": "echo new >out/d/e/f; chmod 600 out/d/e/f",
    "grow": f"{GROW}; chmod 600 out/d/e/f",
    "rename": "mv out/d/e/f out/closed",
    "rename a directory": "mv out/d out/closed",
    "move out": "mv out/d/e/f closed",
    "move a directory out": "mv out/d closed",
}
OF_ORDINARY_NAMES = ["chmod", "chmod a directory", "rename", "rename a directory"]


def readable(origin, bit=stat.S_IROTH, gid=None):
    return b"".join(pack.read_bytes() for pack in origin.glob("out/stagefs-*.tar")
                    if pack.stat().st_mode & bit and gid in (None, pack.stat().st_gid))


def assert_withdrawn(origin):
    assert b"public" in readable(origin) and b"secret" not in readable(origin)


@pytest.fixture
def node(mount):
    need("setfacl", "acl")
    return lambda **options: mount(rules="out/** pack", flush_delay="1h", ttl="1h", **options)


@pytest.mark.parametrize("change, hidden", [*((name, False) for name in OF_MEMBERS),
                                            *((name, True) for name in OF_ORDINARY_NAMES)])
def test_the_barrier_fails_until_the_packs_are_merged(node, meter, origin, change, hidden):
    if hidden:
        sh(START, cwd=origin)
        stagefs("pack", origin / "out")
    fs = node(origin=meter)
    if not hidden:
        fs.exec(START)
    with meter.refuse("create", "out/.stagefs-pack-*", errno.EDQUOT):
        fs.sh(OF_MEMBERS[change])
        for _ in range(2):
            stderr = fs.sync(status=1).stderr
            assert "others may still read" in stderr and "Disk quota exceeded" in stderr
    fs.sync()
    assert_withdrawn(origin)
    assert_same_tree(node(), fs, ignore=["mtime"])


@pytest.mark.parametrize("kind, pattern", [("create", "out/.stagefs-pack-*"),
                                           ("unlink", "out/stagefs-*")])
def test_a_merge_that_was_killed_is_finished(node, meter, origin, kind, pattern):
    fs = node(origin=meter)
    fs.exec(START)
    fs.sh(OF_MEMBERS["rename"])
    with meter.hold(kind, pattern) as held:
        fs.spawn("stagefs sync .")
        held.wait()
        os.kill(fs.pid, 9)
        held.end(errno.EIO)
    fs.process.wait()
    fs.start()
    fs.sync()
    assert_withdrawn(origin)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("change", ["u:12345:- out/d/e/f", "g:12345:- out/d"])
def test_an_acl_that_denies_closes_too(node, origin, change, hidden):
    sh(START, cwd=origin)
    stagefs("pack", *([] if hidden else ["--remove"]), origin / "out")
    fs = node()
    fs.exec(f"setfacl -m {change}")
    assert_withdrawn(origin)
    assert_same_tree(node(), fs, ignore=["mtime"])


def test_a_new_group_shuts_out_the_old_one(node, origin):
    fs = node()
    fs.exec("mkdir out; echo secret >out/f; chgrp 5 out/f; chmod 640 out/f")
    assert b"secret" in readable(origin, stat.S_IRGRP, 5)
    fs.exec("chgrp 6 out/f")
    assert b"secret" not in readable(origin, stat.S_IRGRP, 5)


def test_a_directory_that_was_closed_outside_a_mount_counts(node, origin):
    fs = node()
    fs.exec(f"{START}; mkdir out/open; head -c 2M /dev/zero >out/open/large")
    (origin / "out/open").chmod(0o700)
    fs.exec("mv out/d out/open")
    assert_withdrawn(origin)


def test_an_acl_that_only_grants_closes_nothing(node, origin):
    fs = node()
    fs.exec(START)
    fs.exec("setfacl -m u:12345:rwx out/d; setfacl -d -m u:12345:- out/d/e")
    stagefs("pack", origin / "out")
    assert b"secret" in readable(origin)
    assert contents(node() / "out/d") == {"e": None, "e/f": "secret\n"}
