"""A killed daemon's state with its origin, kept in an archive and put back as they were.

A state knows the origin's files by inode number, birth time and ctime. So the origin lies in a new
tmpfs, which numbers its inodes in order, and plain_times.c hides the two times that no copy can
have. A copy then has the same versions, and the namespace is not touched.
"""

import json
import os
import shutil
from pathlib import Path

from harness.commands import run
from harness.faults import preload, small_tmpfs
from harness.mount import make_directory
from harness.tree import walk

# Each test has a /dev/shm of its own.
TOP = Path("/dev/shm/released")
STORE, ORIGIN, STATE, POINT = (TOP / name for name in ("store", "origin", "state", "mount"))
EXPECTED, PACKS, UNPACKED = (TOP / name for name in ("expected", "packs", "unpacked"))
TAR = "tar", "--xattrs", "--numeric-owner", "--sparse", "--format=posix"


def new_store():
    """The directory that holds the origin's files. Later programs see plain times."""
    small_tmpfs(STORE, "64M")
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", TOP / "plain_times.so",
        Path(__file__).with_name("plain_times.c"))
    os.environ.update(preload(TOP / "plain_times.so"))
    return STORE


def save(archive):
    (TOP / "inodes.json").write_text(json.dumps({name: st.st_ino for name, _, st in walk(STORE)}))
    run(*TAR, "-C", TOP, "--sort=name", "--exclude=state/control*", "-czf", archive, "inodes.json",
        *(each.name for each in (STORE, STATE, EXPECTED, PACKS, UNPACKED)))


def make_with_number(number, model):
    """Makes an inode like `model` at the top of the store, after using up the lower numbers."""
    path = STORE / str(number)
    while True:
        if model.is_symlink():
            path.symlink_to(os.readlink(model))
        elif model.is_dir():
            path.mkdir()
        else:
            path.touch()
        made = path.lstat().st_ino
        if made == number:
            return
        assert made < number, "this tmpfs does not number its inodes in order (Linux 5.9 does)"
        (os.rmdir if path.is_dir() and not path.is_symlink() else os.unlink)(path)


def restore(archive):
    run(*TAR, "-C", make_directory(TOP), "-xzf", archive)
    copy = STORE.rename(TOP / "copy")
    numbers = json.loads((TOP / "inodes.json").read_text())
    new_store()
    for number, name in sorted({number: name for name, number in numbers.items()}.items()):
        make_with_number(number, copy / name)
    placed = {}
    for name, number in numbers.items():
        if number in placed:
            os.link(placed[number], STORE / name)
        else:
            placed[number] = (STORE / str(number)).rename(STORE / name)
    for name, path, _ in walk(copy):
        if path.is_file() and not path.is_symlink():
            shutil.copyfile(path, STORE / name)
        shutil.copystat(path, STORE / name, follow_symlinks=False)
    shutil.copystat(copy, STORE)
    run("mount", "--bind", STORE, make_directory(ORIGIN))
    make_directory(POINT)


def adopt(rebooted=False):
    """Makes the state one of this boot, or of another."""
    identity = json.loads((STATE / "identity").read_text())
    source = "/proc/sys/kernel/random/" + ("uuid" if rebooted else "boot_id")
    identity["boot_id"] = Path(source).read_text().strip()
    (STATE / "identity").write_text(json.dumps(identity))
