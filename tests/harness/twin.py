"""A mount and a plain directory that take the same steps, and must agree after each."""

import contextlib
import os
import shutil
import stat
import tempfile
import time
from pathlib import Path

from harness.calls import file_access_as, forget_names
from harness.commands import run, stagefs
from harness.meter import Meter
from harness.mount import make_directory
from harness.side import Side, digest
from harness.tree import assert_same_tree, snapshot, walk
from harness.versions import is_whole

NAMES = "abcd"
PATIENCE = "30s"

# What the origin holds at the start. The mount has seen none of it.
INPUTS = [
    ("mkdir", "a"), ("mkdir", "a/a"), ("mkdir", "a/d"), ("symlink", "b", "a/c"),
    ("write", "a/a/a", "create", 0, 100, 1), ("write", "a/b", "create", 0, 70_000, 2),
    ("write", "b", "create", 0, 2_500_000, 3),
]

# After these, filesystems differ on whether a file's mtime has moved.
VAGUE_MTIME = {"store", "allocate", "truncate", "copy"}
CHANGES_BYTES = VAGUE_MTIME | {"write"}


class Twin:
    """step("mkdir", "a") runs an operation of Side on both; step("sync") runs on_sync().

    `nfs` puts a meter between the mount and the origin: it is slower, has no rename flags and no
    extended attributes. `user` runs the daemon, and the operations, without privilege.
    """

    def __init__(self, mount, inputs=True, nfs=False, user=None, **options):
        options = {"flush_delay": "1h", "ttl": "1h", **options}
        self.script = [{"inputs": inputs, "nfs": nfs, "user": user, **options}]
        self.top = Path(tempfile.mkdtemp(dir=os.getcwd()))
        self.top.chmod(0o777)
        self.plain, self.origin, self.seen = (
            Side(make_directory(self.top / name, user)) for name in ("plain", "origin", "mount"))
        self.user, self.began = user, time.time_ns() - 10**9
        self.versions, self.vague = {b""}, set()
        for operation in INPUTS if inputs else []:
            self.apply(self.origin, *operation)
        self.meter = nfs and Meter(self.origin.top, self.top / "nfs", self.top / "nfs.log",
                                   user=user, latency="200us")
        self.xattrs = options.get("xattrs")
        self.mount = mount(origin=self.meter or self.origin.top, at=self.seen.top, start=False,
                           state=self.top / "state", **options)
        if user:
            self.mount.options.update(user=user, allow_other=True)
        self.mount.start()

    def paths(self, test=lambda mode: True):
        return [name for name, _, st in walk(self.plain.top) if test(st.st_mode)]

    def step(self, operation, *arguments):
        self.script.append((operation, *arguments))
        if event := getattr(self, "on_" + operation, None):
            event(*arguments)
        else:
            self.apply(self.seen, operation, *arguments)

    def apply(self, side, operation, *arguments):
        with file_access_as(self.user):
            expected = self.plain.outcome(operation, *arguments)
            got = side.outcome(operation, *arguments)
        assert got == expected, f"{operation}{arguments} gave {got}, not {expected}"
        if operation in CHANGES_BYTES:
            self.note_version(arguments[operation == "copy"], operation in VAGUE_MTIME)
        return expected

    def note_version(self, file, vague):
        with contextlib.suppress(OSError), self.plain.opened(file, "read") as fd:
            st = os.fstat(fd)
            self.versions.add(os.pread(fd, st.st_size, 0))
            if vague:
                self.vague.add(st.st_ino)

    def assert_like_plain(self, side, below="", ignore=()):
        __tracebackhide__ = True
        seen, expected = (snapshot(each.top / below, ignore) for each in (side, self.plain))
        if side is self.origin and self.holds_unlinked():
            seen = {name: facts for name, facts in seen.items() if ".stagefs-" not in name}
        for name, path, st in walk(self.plain.top / below):
            if name not in seen:
                continue
            if st.st_ino in self.vague or min(seen[name].get("mtime", 0),
                                              st.st_mtime_ns) > self.began:
                expected[name].pop("mtime", None)
            if self.xattrs and not stat.S_ISLNK(st.st_mode):
                for tree, each in (seen, side), (expected, self.plain):
                    tree[name]["xattrs"] = each.xattrs(Path(below, name))
        assert_same_tree(seen, expected)

    def holds_unlinked(self):
        """A large file that is open and has no name is kept at the origin, under a hidden one."""
        return any(not os.fstat(fd).st_nlink for fd in self.plain.handles.values())

    def assert_nothing_torn(self):
        """Each file under a real name at the origin holds what some file once held, or grows."""
        for directory, _, names in os.walk(self.origin.top):
            for path in (Path(directory, name) for name in names if name in NAMES):
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                with contextlib.suppress(OSError), open(os.open(path, flags), "rb") as file:
                    assert is_whole(file.read() or b"", self.versions), f"{path} is torn"

    def on_utime(self, path, mtime):
        if not self.apply(self.seen, "utime", path, mtime):
            self.vague.discard((self.plain.top / path).stat().st_ino)

    def on_fsync(self, file):
        if self.apply(self.seen, "fsync", file):
            return
        with self.plain.opened(file, "read") as fd:
            st = os.fstat(fd)
        for name, path, other in walk(self.plain.top):
            if other.st_ino == st.st_ino and stat.S_ISREG(st.st_mode) and st.st_nlink == 1:
                assert digest((self.origin.top / name).read_bytes()) == digest(path.read_bytes())

    def on_sync(self, below=""):
        self.mount.sync(below, timeout=PATIENCE)
        self.assert_like_plain(self.origin, below, ignore=["links"] if below else [])

    def on_compare(self):
        self.assert_like_plain(self.seen)

    def on_evict(self, below=""):
        self.mount.evict(below)

    def on_prefetch(self, path):
        self.mount.prefetch(path)

    def on_forget(self):
        forget_names(self.seen.top)

    def on_pause(self, milliseconds):
        time.sleep(milliseconds / 1000)
        self.assert_nothing_torn()

    def close_handles(self):
        for handle in list(self.plain.handles):
            self.apply(self.seen, "close", handle)

    def on_kill(self, then="mount"):
        self.mount.kill()
        self.plain.abandon_handles()
        self.seen.abandon_handles()
        self.assert_nothing_torn()
        if then == "recover":
            stagefs("recover", "--state", self.mount.state, user=self.user)
            self.assert_like_plain(self.origin)
        self.mount.start()
        if then == "recover":
            self.meet_links()
            self.own_modes()

    def on_remount(self):
        self.close_handles()
        self.mount.umount("--timeout", PATIENCE)
        self.assert_like_plain(self.origin)
        self.mount.start()
        self.meet_links()
        self.own_modes()

    def on_elsewhere(self, *operation):
        """Another node changes the origin, while this one has nothing unflushed. Needs ttl=0."""
        self.close_handles()
        self.on_sync()
        former = self.links()
        self.apply(self.origin, *operation)
        self.meet_links(former)

    def links(self):
        return [name for name, _, st in walk(self.plain.top)
                if st.st_nlink > 1 and not stat.S_ISDIR(st.st_mode)]

    def meet_links(self, former=()):
        """A file is flushed under the names that the node last saw it have, and no others."""
        for name in [*former, *self.links()]:
            self.apply(self.seen, "stat", name)

    def own_modes(self):
        """The flusher opens a read-only directory only if its mode was set through this state."""
        for name, _, st in list(walk(self.plain.top)):
            if self.user and stat.S_ISDIR(st.st_mode) and not st.st_mode & stat.S_IWUSR:
                for mode in st.st_mode | stat.S_IWUSR, st.st_mode:
                    self.apply(self.seen, "chmod", name, stat.S_IMODE(mode))

    def finish(self):
        """The origin is judged first: looking at the mount would fetch everything."""
        self.close_handles()
        self.on_sync()
        self.on_compare()
        assert_same_tree(self.origin.top, self.seen.top)
        assert self.mount.status()["pending"]["entries"] == 0
        self.mount.umount()
        self.assert_like_plain(self.origin)

    def discard(self):
        self.plain.abandon_handles()
        self.mount.process.kill()
        self.seen.abandon_handles()
        self.mount.process.wait()
        run("umount", "--lazy", self.seen.top, status=None)
        if self.meter:
            self.meter.process.terminate()
            self.meter.process.wait()
        shutil.rmtree(self.top)


def replay(mount, settings, *steps):
    """Runs a script as the model test prints it."""
    twin = Twin(mount, **settings)
    try:
        for step in steps:
            twin.step(*step)
        twin.finish()
    finally:
        twin.discard()
