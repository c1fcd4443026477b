"""One mixed workload, run again and again with a fault at each call to the origin in turn.

The same steps run on a plain directory, which gives the right end and every whole version that a
file has had. The default tests take a sample of the calls; the slow ones take them all.
"""

import errno
import itertools
import os
import shutil
import signal

import pytest

from harness import Meter, alive, assert_same_tree, populate, random_bytes, snapshot, wait_until
from harness.faults import CHANGES, MIB, AtCalls, published
from harness.logs import assert_log

RULES = "*.log log\n*.done marker\n"
INPUTS = {
    "in/read": random_bytes(70_000, 1), "in/edited": random_bytes(300_000, 2),
    "in/replaced": "old", "in/removed": "old", "in/moved": "moved", "in/a": "was a",
    "in/b": "was b", "old/deep/kept": "kept", "gone/deep/file": "gone", "run.log": "earlier\n",
    "file-then-directory": "file", "directory-then-file": None,
}
SYNC = None


# Each step can be repeated, since one that a fault interrupts may or may not have happened.
def write(name, data, at=None):
    def step(top):
        with open(top / name, "wb" if at is None else "r+b") as file:
            file.seek(at or 0)
            file.write(data)
    return step


def append(name, line):
    def step(top):
        with open(top / name, "ab+") as file:
            file.seek(0)
            if not file.read().endswith(line):
                file.write(line)
    return step


def exists(path):
    """Unlike os.path.lexists, it does not take an error for an answer."""
    try:
        return bool(path.lstat())
    except FileNotFoundError:
        return False


def move(old, new):
    return lambda top: exists(top / old) and os.rename(top / old, top / new)


def remove(name):
    return lambda top: exists(top / name) and os.unlink(top / name)


def remove_directory(name):
    return lambda top: exists(top / name) and os.rmdir(top / name)


def make(name, how):
    return lambda top: exists(top / name) or how(top / name)


def link(old, new):
    return lambda top: exists(top / new) or os.link(top / old, top / new)


def read(name, expected):
    def step(top):
        assert (top / name).read_bytes() == expected
    return step


STEPS = [
    read("in/read", INPUTS["in/read"]),
    make("out", os.mkdir), make("out/sub", os.mkdir),
    write("out/small", b"first"), write("out/sub/large", random_bytes(MIB + 5000, 3)),
    write("out/empty", b""), make("out/symlink", lambda path: path.symlink_to("small")),
    make("out/fifo", os.mkfifo), link("out/small", "out/hard"),
    write("in/edited", b"patch", at=100_000), write("in/replaced", b"new"), remove("in/removed"),
    move("in/moved", "out/moved"), move("old", "new"),
    append("run.log", b"one\n"), append("out/own.log", b"one\n"), write("out/first.done", b""),
    SYNC,
    move("in/a", "in/c"), move("in/b", "in/a"), move("in/c", "in/b"),
    remove("gone/deep/file"), remove_directory("gone/deep"), remove_directory("gone"),
    write("out/small", b"second"), write("out/hard", b"second"), move("out/sub", "new/sub"),
    write("out/draft", b"final"), move("out/draft", "out/moved"),
    remove("out/symlink"), make("out/symlink", lambda path: path.symlink_to("moved")),
    lambda top: (top / "in/read").chmod(0o600), lambda top: (top / "new").chmod(0o750),
    remove("file-then-directory"), make("file-then-directory", os.mkdir),
    remove_directory("directory-then-file"), write("directory-then-file", b"file"),
    append("run.log", b"two\n"), read("new/deep/kept", b"kept"),
    SYNC,
]


class Sweep:
    def __init__(self, work, meter, mount):
        self.meter, self.mount = meter, mount(origin=meter, rules=RULES, flush_delay="1h",
                                              ttl="1h", start=False)
        plain = work / "plain"
        populate(plain, INPUTS)
        self.versions = set(published(plain).items())
        for step in filter(None, STEPS):
            step(plain)
            self.versions |= set(published(plain).items())
        self.expected = snapshot(plain, ignore=["mtime"])
        self.logs = {name: data.splitlines(keepends=True)
                     for name, data in published(plain).items() if name.endswith(".log")}

    def assert_nothing_torn(self, origin):
        found = published(origin)
        for name, lines in self.logs.items():
            assert_log(found.pop(name, b""), [lines], [INPUTS.get(name, "").count("\n")])
        for name, data in found.items():
            assert (name, data) in self.versions, f"{name} is torn"

    def attempt(self, step):
        if step is SYNC:
            return self.mount.sync(status=None).returncode == 0
        try:
            step(self.mount.path)
        except OSError as error:
            assert error.errno != errno.ENOENT, "a fault made a name look absent"
            return False
        return True

    def run(self, number, kinds, verdict, kill):
        """Returns whether there was such a call."""
        mount, origin = self.mount, self.meter.directory / str(number)
        populate(origin, INPUTS)
        mount.origin = self.meter.point / str(number)
        mount.start()
        fault = AtCalls(kinds, [number], verdict,
                        lambda: kill and os.kill(mount.pid, signal.SIGKILL))
        with self.meter.interfere(fault):
            try:
                self.run_steps(origin, fault, kill, by_recover=number % 2)
            except AssertionError as error:
                raise AssertionError(f"with the fault at call {number}, {fault.seen}") from error
        self.meter.interferences.remove(fault)
        mount.umount()
        shutil.rmtree(origin)
        return bool(fault.seen)

    def run_steps(self, origin, fault, kill, by_recover):
        mount, met = self.mount, False
        for step in STEPS:
            done = self.attempt(step)
            if fault.seen and not met and kill:
                wait_until(lambda: not alive(mount.pid), "the daemon's death")
                mount.process.wait()
                self.assert_nothing_torn(origin)
                if by_recover:
                    mount.stagefs("recover", "--state", mount.state)
                mount.start()
            if not done:
                assert fault.seen and not met, f"a step failed for no cause: {mount.status()}"
                assert self.attempt(step), f"a step failed twice: {mount.status()}"
            met = met or not done or (kill and bool(fault.seen) and alive(mount.pid))
        fault.end()
        # The state that follows a `recover` is a new one, to which two names are two files.
        ignore = ["mtime", "links"] if kill and by_recover else ["mtime"]
        assert_same_tree(origin, self.expected, ignore)
        assert_same_tree(mount.path, self.expected, ignore)
        for name in "out/small", "new/sub/large", "in/edited":
            assert (origin / name).stat().st_mtime_ns == (mount / name).stat().st_mtime_ns


FAULTS = {
    "fails": (errno.EIO, False),
    "fails-after-it-happened": (-errno.EIO, False),
    "is-refused": (errno.EACCES, False),
    "killed-before": (errno.EIO, True),
    "killed-after": (0, True),
}


@pytest.fixture
def meter(sandbox, origin):
    """Keeps names, as the client of a shared filesystem does."""
    made = Meter(origin, sandbox.work / "meter", sandbox.logs / "meter", cache="1h")
    yield made
    made.close()


def sweep(work, meter, mount, fault, kinds, numbers):
    each = Sweep(work, meter, mount)
    return len([*itertools.takewhile(lambda n: each.run(n, kinds, *FAULTS[fault]), numbers)])


@pytest.mark.parametrize("fault", FAULTS)
def test_some_calls(work, meter, mount, fault):
    first = 4 * list(FAULTS).index(fault)
    assert sweep(work, meter, mount, fault, CHANGES, itertools.count(first, 23)) >= 2


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_call(work, meter, mount, fault):
    calls = sweep(work, meter, mount, fault, "*", itertools.count())
    print(f"{fault}: {calls} calls")
    assert calls >= 100
