"""Random operations, drains, evictions and kills on a mount and on a plain directory.

They must agree in every result, and the origin must end equal. A failure prints its script, which
harness.twin.replay() runs again.
"""

import stat

import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test,
)

from harness import USER
from harness.calls import KEEP_SIZE, PUNCH_HOLE, RENAME_EXCHANGE, RENAME_NOREPLACE
from harness.side import OPEN_FLAGS
from harness.twin import NAMES, Twin


def one(*values):
    return st.sampled_from(values)


def existing(test=lambda mode: True, also=()):
    return st.runner().flatmap(lambda model: one(*also, *model.twin.paths(test) or NAMES))


names = one(*NAMES)
directories = existing(stat.S_ISDIR)
places = st.builds(lambda parent, name: f"{parent}/{name}".lstrip("/"),
                   existing(stat.S_ISDIR, also=["", ""]), names)
paths = existing() | places
handles = st.integers(0, 2)
regular = existing(stat.S_ISREG)
files = regular | st.runner().flatmap(
    lambda model: one(*model.twin.plain.handles) if model.twin.plain.handles else places)
# Around pages, the kernel's requests and the ranges that are fetched.
offsets = one(0, 1, 50, 4095, 4096, 65_536, 131_071, 1_048_575, 1_048_576, 2_200_000, 3_000_000)
sizes = one(1, 7, 100, 4096, 5000, 140_000, 1_100_000)
seeds = st.integers(0, 255)


class Model(RuleBasedStateMachine):
    def __init__(self, mount):
        super().__init__()
        self.new_mount, self.twin, self.failed = mount, None, False

    @initialize(inputs=one(True, True, False), nfs=st.booleans(), user=one(None, None, USER),
                flush_delay=one("1h", "0s", "3ms"), ttl=one("1h", "0s"),
                cache_size=one(None, "4M"), xattrs=st.booleans())
    def start(self, nfs, xattrs, **options):
        self.twin = Twin(self.new_mount, nfs=nfs, xattrs=xattrs and not nfs, **options)

    def step(self, *step):
        self.failed = True
        self.twin.step(*step)
        self.failed = False

    def teardown(self):
        if not self.twin:
            return
        try:
            if not self.failed:
                self.twin.finish()
        finally:
            note(f"replay(mount, {', '.join(map(repr, self.twin.script))})")
            self.twin.discard()

    @rule(path=places, size=sizes, seed=seeds)
    def create(self, path, size, seed):
        self.step("write", path, "replace", 0, size, seed)

    @rule(file=files, how=one(*OPEN_FLAGS), offset=offsets, size=sizes, seed=seeds)
    def write(self, file, how, offset, size, seed):
        self.step("write", file, how, offset, size, seed)

    @rule(file=files, offset=offsets, size=sizes)
    def read(self, file, offset, size):
        self.step("read", file, offset, size)

    @rule(file=files, size=offsets)
    def truncate(self, file, size):
        self.step("truncate", file, size)

    @rule(file=files, mode=one(0, KEEP_SIZE, PUNCH_HOLE), offset=offsets, size=sizes)
    def allocate(self, file, mode, offset, size):
        self.step("allocate", file, mode, offset, size)

    @rule(file=files, offset=offsets, size=sizes, seed=seeds)
    def store(self, file, offset, size, seed):
        self.step("store", file, offset, size, seed)

    @rule(source=files, file=files | places, start=offsets, offset=offsets, size=sizes)
    def copy(self, source, file, start, offset, size):
        self.step("copy", source, file, start, offset, size)

    @rule(handle=handles, path=regular | places, how=one(*OPEN_FLAGS))
    def open(self, handle, path, how):
        self.step("open", handle, path, how)

    @rule(handle=handles)
    def close(self, handle):
        self.step("close", handle)

    @rule(file=files | directories)
    def fsync(self, file):
        self.step("fsync", file)

    @rule(how=one("stat", "list", "readlink"), path=paths)
    def look(self, how, path):
        self.step(how, path)

    @rule(handle=handles)
    def fstat(self, handle):
        self.step("stat", handle)

    @rule(path=places)
    def mkdir(self, path):
        self.step("mkdir", path)

    @rule(path=places)
    def mkfifo(self, path):
        self.step("mkfifo", path)

    @rule(text=one("a", "b", "a/b"), path=places)
    def symlink(self, text, path):
        self.step("symlink", text, path)

    @rule(old=regular | existing(), new=places)
    def link(self, old, new):
        self.step("link", old, new)

    @rule(old=existing(), new=paths)
    def rename(self, old, new):
        self.step("rename", old, new)

    @rule(old=directories, new=places)
    def move_directory(self, old, new):
        self.step("rename", old, new)

    @rule(old=existing(), new=paths, flags=one(RENAME_EXCHANGE, RENAME_NOREPLACE))
    def rename_with_flags(self, old, new, flags):
        self.step("rename", old, new, flags)

    @rule(how=one("remove", "unlink", "rmdir"), path=existing())
    def remove(self, how, path):
        self.step(how, path)

    @rule(path=existing(), mode=one(0o644, 0o600, 0o755, 0o444, 0o2775))
    def chmod(self, path, mode):
        # Who keeps a set-id bit through a write is for test_posix.py.
        self.step("chmod", path, mode if (self.twin.plain.top / path).is_dir() else mode & 0o777)

    @precondition(lambda self: not self.twin.user)
    @rule(path=existing(), owner=one(0, 1, 2))
    def chown(self, path, owner):
        self.step("chown", path, owner)

    @rule(path=existing(), mtime=one(10**18, 10**18 + 1, 123_456_789))
    def utime(self, path, mtime):
        self.step("utime", path, mtime)

    @precondition(lambda self: self.twin.xattrs)
    @rule(path=existing(), name=one("user.a", "user.b"), value=one(None, b"", b"x", b"\0y"))
    def setxattr(self, path, name, value):
        self.step("setxattr", path, name, value)

    @rule(below=existing(stat.S_ISDIR, also=["", ""]))
    def sync(self, below):
        self.step("sync", below if below in self.twin.paths(stat.S_ISDIR) else "")

    @rule(step=one(("evict",), ("forget",), ("compare",), ("pause", 1), ("pause", 10)))
    def disturb(self, step):
        self.step(*step)

    @precondition(lambda self: self.twin.paths(stat.S_ISREG) and not self.setting("cache_size"))
    @rule(path=regular)
    def prefetch(self, path):
        self.step("prefetch", path)

    @rule(step=one(("kill", "mount"), ("kill", "mount"), ("kill", "recover"), ("remount",)))
    def restart(self, step):
        self.step(*step)

    @precondition(lambda self: self.setting("ttl") == "0s")
    @rule(step=st.tuples(st.just("write"), paths, one("replace", "append"), offsets, sizes, seeds)
          | st.tuples(one("mkdir", "remove"), paths)
          | st.tuples(one("rename", "link"), paths, paths))
    def elsewhere(self, step):
        self.step("elsewhere", *step)

    def setting(self, name):
        return self.twin.script[0][name]


def explore(mount, first_seed, examples, steps):
    run_state_machine_as_test(seed(first_seed)(lambda: Model(mount)), settings=settings(
        max_examples=examples, stateful_step_count=steps, deadline=None, database=None,
        suppress_health_check=HealthCheck.all(), report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink]))


@pytest.mark.concurrent
@pytest.mark.timeout(300)
@pytest.mark.parametrize("part", range(2))
def test_quick(mount, part, request):
    explore(mount, request.config.option.seed + part, examples=25, steps=40)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(100, 110))
def test_long(mount, part, request):
    explore(mount, request.config.option.seed + part, examples=300, steps=100)
