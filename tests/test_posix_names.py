"""Promise 1, for names and attributes."""

import errno
import os
import socket
import stat

import pytest

from harness import OTHER_USER, USER, as_user, contents, fails_with, next_tick, populate, sh
from harness.calls import RENAME_EXCHANGE, RENAME_NOREPLACE, forget_names, renameat2

TREE = {"file": "f", "other": "o", "empty": None, "full/sub/leaf": "leaf"}


@pytest.fixture(params=["unflushed", "unfetched"])
def tree(request, inside, origin):
    """TREE in the current directory: made in the mount, or not yet seen by it."""
    if request.param == "unfetched":
        populate(origin, TREE)
        return inside()
    mounted = inside()
    populate(".", TREE)
    return mounted


def test_calls_fail_with_the_right_errors(tree):
    os.symlink("loop", "loop")
    before = contents(".")
    for errors, call, *arguments in [
        ([errno.ENOENT], os.stat, "absent"),
        ([errno.ENOENT], os.mkdir, "absent/new"),
        ([errno.ENOENT], os.rename, "absent", "new"),
        ([errno.ENOTDIR], os.stat, "file/below"),
        ([errno.ENOTDIR], os.rmdir, "file"),
        ([errno.ENOTDIR], os.rename, "empty", "file"),
        ([errno.EISDIR], os.rename, "file", "empty"),
        ([errno.EISDIR], os.unlink, "empty"),
        ([errno.EISDIR], os.open, "empty", os.O_WRONLY),
        ([errno.EEXIST], os.mkdir, "file"),
        ([errno.EEXIST], os.symlink, "x", "empty"),
        ([errno.EEXIST], os.link, "file", "other"),
        ([errno.EEXIST], os.open, "file", os.O_CREAT | os.O_EXCL),
        ([errno.ENOTEMPTY], os.rmdir, "full"),
        ([errno.ENOTEMPTY, errno.EEXIST], os.rename, "empty", "full"),
        ([errno.EINVAL], os.rename, "full", "full/sub/inner"),
        ([errno.EINVAL], os.readlink, "file"),
        ([errno.EPERM], os.link, "empty", "new"),
        ([errno.ELOOP], os.stat, "loop"),
        ([errno.ENAMETOOLONG], os.mkdir, "n" * 256),
        ([errno.ENAMETOOLONG], os.stat, "n" * 256),
        ([errno.ENAMETOOLONG], os.rename, "file", "n" * 256),
        ([errno.ENAMETOOLONG], os.open, "n" * 600, os.O_CREAT),
    ]:
        with fails_with(*errors):
            call(*arguments)
    assert contents(".") == before


def test_hard_links_are_one_file(tree, origin):
    os.link("file", "full/twin")
    sh("echo -n g >>full/twin; chmod 600 file")
    first, second = os.stat("file"), os.stat("full/twin")
    assert first == second and first.st_nlink == 2 and first.st_mode & 0o777 == 0o600
    os.rename("file", "full/twin")
    assert os.stat("file").st_nlink == 2
    tree.sync()
    assert (origin / "file").samefile(origin / "full/twin")
    os.unlink("file")
    assert os.stat("full/twin").st_nlink == 1
    assert contents("full")["twin"] == "fg"


def test_hard_links_of_the_origin_are_one_file(inside, origin):
    sh("mkdir d; echo a >f; ln f d/g", cwd=origin)
    inside()
    assert os.path.samefile("f", "d/g") and os.stat("f").st_nlink == 2
    assert sh("echo b >>f; cat d/g").stdout == "a\nb\n"


@pytest.mark.parametrize("target", ["file", "/no/such/file", "../up", "\udcff\n", "x" * 4095],
                         ids=["relative", "absolute", "upward", "odd", "longest"])
def test_a_symlink_keeps_its_target(inside, target):
    inside()
    os.symlink(target, "link")
    assert os.readlink("link") == target
    assert os.lstat("link").st_size == len(os.fsencode(target))


def test_a_renamed_directory_takes_its_contents(tree):
    held = os.open("full", os.O_RDONLY)
    os.rename("full", "empty")
    os.mkdir("full")
    assert contents("empty") == {"sub": None, "sub/leaf": "leaf"}
    assert os.listdir("full") == []
    os.mkdir("made", dir_fd=held)
    os.close(held)
    os.rename("empty/sub", "full/sub")
    assert os.listdir("empty") == ["made"]
    assert os.path.samefile("full/sub/..", "full")


def test_rename_noreplace(tree):
    with fails_with(errno.EEXIST):
        renameat2("file", "other", RENAME_NOREPLACE)
    renameat2("file", "new", RENAME_NOREPLACE)
    assert sh("cat new other; test ! -e file").stdout == "fo"


def test_rename_exchange(tree):
    with fails_with(errno.ENOENT):
        renameat2("file", "absent", RENAME_EXCHANGE)
    renameat2("file", "other", RENAME_EXCHANGE)
    renameat2("file", "full", RENAME_EXCHANGE)
    assert contents(".") == {"empty": None, "file": None, "file/sub": None, "file/sub/leaf": "leaf",
                             "full": "o", "other": "f"}


def test_inode_numbers_are_stable_and_distinct(tree):
    def numbers(*names):
        return [os.stat(name).st_ino for name in names]

    before = numbers("file", "other", "full", "full/sub/leaf")
    assert len(set(before)) == 4
    assert all(entry.inode() == os.stat(entry).st_ino for entry in os.scandir())
    sh("echo more >>file; mv file moved; mv full renamed")
    for disturb in tree.sync, tree.evict, lambda: forget_names(tree.point):
        disturb()
        assert numbers("moved", "other", "renamed", "renamed/sub/leaf") == before


def test_a_directory_counts_its_subdirectories(inside):
    inside()
    sh("mkdir -p d/a d/b e; touch d/f")
    assert os.stat("d").st_nlink == 4
    sh("mv d/a e; rmdir d/b")
    assert (os.stat("d").st_nlink, os.stat("e").st_nlink) == (2, 3)


def test_a_removed_directory_takes_no_new_names(tree):
    held = os.open("empty", os.O_RDONLY)
    os.rmdir("empty")
    assert os.fstat(held).st_nlink == 0
    with fails_with(errno.ENOENT):
        os.mkdir("new", dir_fd=held)
    os.close(held)


@pytest.mark.parametrize("where", ["mount", "origin"])
def test_a_listing_that_is_changed_meanwhile_has_each_lasting_name_once(inside, origin, where):
    names = [f"{number}-{'x' * (number % 200)}" for number in range(1500)]
    mounted = inside()
    populate(origin if where == "origin" else mounted, {f"d/{name}": "" for name in names})
    listed = []
    for entry in os.scandir("d"):
        if not entry.name.startswith("new"):
            listed.append(entry.name)
            os.unlink(entry)
            if len(listed) % 100 == 0:
                os.mkdir(f"d/new{len(listed)}")
    assert sorted(listed) == sorted(names)


def test_a_rewound_listing_is_new(inside):
    inside()
    held = os.open(".", os.O_RDONLY)
    assert os.listdir(held) == []
    os.mkdir("d")
    assert os.listdir(held) == ["d"]
    os.close(held)
    assert sh("ls -a d").stdout.split() == [".", ".."]


def test_a_deep_tree(inside):
    inside()
    path = "/".join(["d" * 50] * 60) + "/f"
    populate(".", {path: "deep"})
    assert sh(f"mv {'d' * 50} top; cat top/{path[51:]}").stdout == "deep"


def test_times_can_be_set_to_the_nanosecond(tree):
    os.symlink("file", "link")
    for name in "file", "empty", "link":
        os.utime(name, ns=(1_000_000_123, 5_000_000_000_000_000_456), follow_symlinks=False)
        st = os.lstat(name)
        assert (st.st_atime_ns, st.st_mtime_ns) == (1_000_000_123, 5_000_000_000_000_000_456)
    sh("touch -a file; touch -d @-1.5 other")
    assert os.stat("file").st_mtime_ns == 5_000_000_000_000_000_456
    assert os.stat("other").st_mtime_ns == -1_500_000_000


def test_changes_move_the_right_times(tree):
    for change, name, moves_mtime in [
        ("echo x >>file", "file", True), ("truncate -s 1 file", "file", True),
        (": >file", "file", True), (": >file", "file", True), ("chmod 600 file", "file", False),
        ("ln file twin", "file", False), ("rm twin", "file", False),
        ("touch empty/new", "empty", True), ("mv empty/new full", "empty", True),
        ("mv full/new empty", "empty", True), ("rm empty/new", "empty", True),
    ]:
        os.utime(name, (1, 1))
        before = os.stat(name)
        next_tick()
        sh(change)
        after = os.stat(name)
        assert after.st_ctime_ns > before.st_ctime_ns, change
        assert (after.st_mtime > 1) == moves_mtime, change


def test_the_umask_applies_once(inside):
    inside()
    assert sh("umask 027; mkdir d; touch f; umask 0; mkdir e; touch g; stat -c %a d f e g"
              ).stdout.split() == ["750", "640", "777", "666"]


def test_a_setgid_directory_hands_on_its_group(inside):
    inside()
    assert sh("mkdir d; chgrp 7 d; chmod 2775 d; mkdir d/e; touch d/f; stat -c %g:%a d/e d/f"
              ).stdout.split() == ["7:2755", "7:644"]


def test_permissions_hold_between_users(inside):
    inside(allow_other=True)
    sh("mkdir -m 1777 sticky; mkdir closed; (umask 077; echo secret >private)")
    sh("echo mine >sticky/f; chmod 4777 sticky/f", user=USER)
    assert os.stat("sticky/f").st_uid == as_user(USER, os.getuid)
    for error, call, *arguments in [
        (errno.EACCES, os.open, "private", os.O_RDONLY), (errno.EACCES, os.mkdir, "closed/d"),
        (errno.EPERM, os.unlink, "sticky/f"), (errno.EPERM, os.chmod, "sticky/f", 0o600),
    ]:
        with fails_with(error):
            as_user(OTHER_USER, call, *arguments)
    sh("echo theirs >>sticky/f", user=OTHER_USER)
    assert not os.stat("sticky/f").st_mode & stat.S_ISUID


def test_fifos_sockets_and_device_nodes(inside):
    inside()
    assert sh("mkfifo pipe; echo through >pipe & cat pipe").stdout == "through\n"
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        client.connect("socket")
        assert stat.S_ISSOCK(os.stat("socket").st_mode)
    for name, kind in ("character", stat.S_IFCHR), ("block", stat.S_IFBLK):
        os.mknod(name, kind | 0o600, os.makedev(300, 70_000))
        assert (os.stat(name).st_mode, os.stat(name).st_rdev) == (kind | 0o600,
                                                                  os.makedev(300, 70_000))
    os.mknod("regular")
    assert sh("echo x >regular; cat regular").stdout == "x\n"


def test_extended_attributes_are_refused_by_default(tree):
    with fails_with(errno.EOPNOTSUPP):
        os.setxattr("file", "user.key", b"value")


@pytest.mark.parametrize("name", ["file", "empty"])
def test_extended_attributes(inside, origin, name):
    def attributes(path):
        return {key: os.getxattr(path, key) for key in os.listxattr(path)}

    populate(origin, TREE)
    os.setxattr(origin / name, "user.old", b"old")
    os.setxattr(origin / name, "user.doomed", b"x")
    mounted = inside(xattrs=True)
    with fails_with(errno.EEXIST):
        os.setxattr(name, "user.old", b"", os.XATTR_CREATE)
    with fails_with(errno.ENODATA):
        os.setxattr(name, "user.absent", b"", os.XATTR_REPLACE)
    with fails_with(errno.ENODATA):
        os.getxattr(name, "user.absent")
    wanted = {"user.old": b"old", "user.empty": b"", "user.binary": bytes(range(256)) * 8}
    os.removexattr(name, "user.doomed")
    os.setxattr(name, "user.empty", b"")
    os.setxattr(name, "user.binary", wanted["user.binary"])
    assert attributes(name) == wanted
    mounted.sync()
    assert attributes(origin / name) == wanted
    sh("echo more >>file")
    mounted.sync()
    assert attributes(origin / name) == wanted


def test_statx_for_the_birth_time_is_answered(tree):
    assert sh("stat -c '%s %w' file").stdout.startswith("1 ")


def test_statfs(inside):
    inside(cache_size="64M")
    space = os.statvfs(".")
    assert space.f_namemax == 255
    assert 0 < space.f_bavail <= space.f_bfree <= space.f_blocks
