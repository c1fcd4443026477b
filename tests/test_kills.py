"""kill -9 at random instants, while writers and the flusher are at work.

Each writer knows what its directory must hold after every call that returned. A call that the kill
interrupted may have happened or not, and a write in part.
"""

import errno
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Meter, assert_same_tree, spawn
from harness.faults import published
from harness.logs import assert_log
from harness.sandbox import children
from harness.versions import is_whole

DEAD = errno.ENOTCONN, errno.ECONNABORTED, errno.EIO
NAMES = [f"f{i}" for i in range(6)]


def overlaid(old, data, at):
    return old[:at].ljust(at, b"\0") + data + old[at + len(data):] if data else old


class Writer:
    """Owns one directory, which holds a log and one subdirectory of files."""

    def __init__(self, top, seed):
        self.top, self.random = top, random.Random(seed)
        self.directory, self.files, self.lines = "d0", {}, []
        self.versions = {b""}
        self.unsure = self.unsure_line = None
        self.lines_sent = 0
        self.calls = 0
        (top / self.directory).mkdir(parents=True)

    def call(self, function, files, directory=None, write=None):
        """Makes a call that leads to `files`, in `directory`."""
        self.unsure = files, directory or self.directory, write
        result = function()
        self.files, self.directory, self.unsure = *self.unsure[:2], None
        self.versions.update(files.values())
        self.calls += 1
        return result

    def write_all(self, fd, name, data, at):
        """The kernel splits a write, so a kill can cut it short."""
        done = 0
        while done < len(data):
            done += os.pwrite(fd, data[done:], at + done)
            self.files = {**self.files, name: overlaid(self.files[name], data[:done], at)}
            self.versions.add(self.files[name])

    def write(self, name, path):
        flags = os.O_WRONLY | os.O_CREAT | self.random.choice([0, os.O_TRUNC])
        kept = b"" if flags & os.O_TRUNC else self.files.get(name, b"")
        fd = self.call(lambda: os.open(path, flags, 0o644), {**self.files, name: kept})
        try:
            for _ in range(self.random.randint(1, 3)):
                old = self.files[name]
                data = self.random.randbytes(self.random.choice([10, 3000, 50_000]))
                at = min(self.random.choice([len(old), self.random.randint(0, len(old))]), 150_000)
                self.call(lambda: self.write_all(fd, name, data, at),
                          {**self.files, name: overlaid(old, data, at)}, write=(name, data, at))
            if self.random.random() < 0.05:
                os.fsync(fd)
        finally:
            os.close(fd)

    def log(self):
        line = f"<{self.random.getrandbits(116):029x}>\n".encode()
        with open(self.top / "task.log", "ab", buffering=0) as file:
            self.unsure_line = line
            file.write(line)
            self.lines.append(line)
            self.unsure_line = None

    def step(self):
        name, other = self.random.sample(NAMES, 2)
        here = self.top / self.directory
        rest = {key: data for key, data in self.files.items() if key != name}
        choice = self.random.random()
        if choice < 0.5 or name not in self.files:
            self.write(name, here / name)
        elif choice < 0.65:
            self.call(lambda: os.rename(here / name, here / other),
                      {**rest, other: self.files[name]})
        elif choice < 0.72:
            self.call(lambda: os.unlink(here / name), rest)
        elif choice < 0.8:
            size = self.random.randint(0, len(self.files[name]))
            self.call(lambda: os.truncate(here / name, size),
                      {**rest, name: self.files[name][:size]})
        elif choice < 0.85:
            moved = f"d{(int(self.directory[1:]) + 1) % 3}"
            self.call(lambda: os.rename(here, self.top / moved), self.files, moved)
        else:
            self.log()

    def work_until_the_kill(self, killing):
        try:
            while True:
                self.step()
                time.sleep(self.random.choice([0, 0, 0.002, 0.01]))
        except OSError as error:
            if error.errno not in DEAD or not killing.is_set():
                raise

    def check(self):
        directory, = set(os.listdir(self.top)) - {"task.log"}
        found = published(self.top / directory)
        allowed = [(self.files, self.directory)]
        if self.unsure:
            files, after, write = self.unsure
            allowed.append((files, after))
            if write:
                name, data, at = write
                allowed += [({**files, name: overlaid(self.files[name], data[:size], at)}, after)
                            for size in range(-at % 4096, len(data), 4096)]
        if (found, directory) not in allowed:
            wrong = {name: (len(found.get(name, b"")), len(self.files.get(name, b"")))
                     for name in NAMES if found.get(name) != self.files.get(name)}
            pytest.fail(f"{self.top / directory} lost a change; sizes found and due: {wrong}")
        self.files, self.directory, self.unsure = found, directory, None
        self.versions.update(found.values())

    def check_log_size(self):
        """Reading the log would fetch what an eviction has dropped."""
        log = self.top / "task.log"
        size = log.stat().st_size if log.exists() else 0
        if self.unsure_line and size > sum(map(len, self.lines)):
            self.lines.append(self.unsure_line)
        self.unsure_line = None
        assert size == sum(map(len, self.lines)), f"{log} lost or gained a line"

    def check_log(self, at_origin):
        """No other node appends, so no line may be cut, and none that has arrived may go."""
        text = at_origin.get(f"{self.top.name}/task.log", b"")
        assert_log(text, [self.lines], [self.lines_sent])
        self.lines_sent = text.count(b"\n")


def kill_a_recovery(sandbox, state, after):
    """Kills the command and its daemon, which as an orphan becomes our child."""
    before = children(sandbox.runner)
    # A leak check that is killed complains of that.
    command = spawn("stagefs", "recover", "--state", state, env={"LSAN_OPTIONS": "detect_leaks=0"})
    time.sleep(after)
    command.kill()
    command.wait()
    while orphans := children(sandbox.runner) - before:
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def kill_at_random(work, origin, sandbox, mount, kills, seed, cache=None):
    chance = random.Random(seed)
    meter = Meter(origin, work / "meter", sandbox.logs / "meter", latency="200us", cache="1s")
    m = mount(origin=meter, rules="*.log log", flush_delay="10ms", cache_size=cache)
    writers = [Writer(m / f"w{i}", chance.random()) for i in range(3)]
    for kill in range(kills):
        killing = threading.Event()
        with ThreadPoolExecutor(len(writers)) as threads:
            working = [threads.submit(writer.work_until_the_kill, killing) for writer in writers]
            time.sleep(chance.uniform(0.01, 0.2))
            killing.set()
            m.kill()
        for each in working:
            each.result()
        at_the_kill = published(origin)

        if chance.random() < 0.25:
            kill_a_recovery(sandbox, m.state, after=chance.uniform(0, 0.05))
        m.start()
        for writer in writers:
            writer.check()
            writer.check_log_size()
            writer.check_log(at_the_kill)
            at_the_kill.pop(f"{writer.top.name}/task.log", None)
        for name, data in at_the_kill.items():
            versions = writers[int(name[1])].versions
            assert is_whole(data, versions), f"{name} was torn at kill {kill}"
        if kill % 10 == 9 or kill == kills - 1:
            m.sync()
            assert_same_tree(origin, m.path, ignore=["mtime", "size", "bytes"])
            for writer in writers:
                assert published(origin / writer.top.name / writer.directory) == writer.files
                writer.lines_sent = len(writer.lines)
                writer.check_log(published(origin))
            m.evict()
    calls = sum(writer.calls for writer in writers)
    print(f"{kills} kills, {calls} acknowledged calls")
    assert calls > kills


@pytest.mark.concurrent
@pytest.mark.parametrize("cache", [None, "1M"], ids=["roomy", "full"])
def test_a_few_kills(work, origin, sandbox, mount, cache):
    kill_at_random(work, origin, sandbox, mount, 6, seed=1, cache=cache)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_kills_with_a_full_cache(work, origin, sandbox, mount):
    kill_at_random(work, origin, sandbox, mount, 200, seed=3, cache="1M")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_thousand_kills(work, origin, sandbox, mount):
    kill_at_random(work, origin, sandbox, mount, 1000, seed=2)
