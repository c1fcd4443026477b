"""The things that can pile up in a mount, and how to make a number of each."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Callable

from suite.rig import Failure, run, wait_for
from suite.site import Site

RULES = ("/held/** hold", "/scratch/** local", "/locks/** through", "/packed/** pack",
         "*.done marker")


class Scene:
    """A mount in which nothing leaves by itself. The calls work in `home`, and on its `file`."""

    def __init__(self, site: Site) -> None:
        self.site, self.origin = site, site.backing
        for name in "home", "pile", "locks", "packed":
            (self.origin / name).mkdir()
        self.place = site.stagefs("daemon", self.origin, "--flush-delay=1h", "--ttl=1h",
                                  *(f"--rule={rule}" for rule in RULES))
        self.holding = site.undo.enter_context(contextlib.ExitStack())
        self.top = self.place.path
        self.home = self.top / "home"

    def open(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, flags)
        self.holding.callback(os.close, descriptor)
        return descriptor

    def keep_open(self, descriptors: list[int]) -> None:
        """Hands them to another process. Each program that this one starts would close them."""
        self.holding.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE,
                                                    pass_fds=descriptors))
        for descriptor in descriptors:
            os.close(descriptor)

    def start(self, *words: object) -> subprocess.Popen[bytes]:
        """A command of stagefs, whose input ends when the pile is let go."""
        return self.holding.enter_context(subprocess.Popen(
            [self.place.program, *map(str, words)], stdin=subprocess.PIPE, stdout=subprocess.PIPE))


@dataclass
class Pile:
    """`prepare` is not measured. What `make` puts in `scene.holding` ends before the flush, which
    comes before the calls if the pile is `flushed`."""
    size: int
    make: Callable[[Scene, int], object]
    prepare: Callable[[Scene, int], object] = lambda *_: None
    flushed: bool = False


def write(directory: Path, count: int, suffix: str = "") -> None:
    directory.mkdir(exist_ok=True)
    for number in range(count):
        (directory / f"{number}{suffix}").write_bytes(b"result")


def files(directory: str, scene: Scene, count: int, suffix: str = "") -> None:
    write(scene.top / directory, count, suffix)


def inputs(directory: str, scene: Scene, count: int) -> None:
    write(scene.origin / directory, count)


def directories(scene: Scene, count: int) -> None:
    for number in range(count):
        write(scene.top / f"pile/{number}", 1)


def removals(scene: Scene, count: int) -> None:
    for number in range(count):
        (scene.top / f"pile/{number}").unlink()


def refused(scene: Scene, count: int) -> None:
    run("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", scene.origin / "pile")
    scene.holding.callback(run, "mount", "-o", "remount,rw", scene.origin / "pile")
    files("pile", scene, count)
    subprocess.run([scene.place.program, "sync", scene.top], capture_output=True)


def entries(scene: Scene, count: int) -> None:
    for number in range(count):
        (scene.home / str(number)).stat()


def depth(scene: Scene, count: int) -> None:
    for _ in range(count):
        scene.home /= "d"
        write(scene.home, 1)


def links(directory: str, scene: Scene, count: int) -> None:
    scene.home = scene.top / directory
    scene.home.mkdir(exist_ok=True)
    (scene.home / "file").write_bytes(b"result")
    for number in range(count):
        os.link(scene.home / "file", scene.home / str(number))


def open_files(flags: int, use: Callable[[int], object], scene: Scene, count: int) -> None:
    descriptors = [os.open(scene.top / f"pile/{number}", flags) for number in range(count)]
    for descriptor in descriptors:
        use(descriptor)
    scene.keep_open(descriptors)


readers = partial(open_files, os.O_RDONLY, lambda file: os.read(file, 1))
writers = partial(open_files, os.O_WRONLY | os.O_CREAT, lambda file: os.write(file, b"result"))
locks = partial(open_files, os.O_RDONLY, lambda file: fcntl.flock(file, fcntl.LOCK_SH))


def tasks(scene: Scene, count: int) -> None:
    script = 'echo result >"$0"; echo; exec cat'
    for task in [scene.start("exec", "--mount", scene.top, "--", "sh", "-c", script,
                             scene.top / f"pile/{number}") for number in range(count)]:
        assert task.stdout
        if not task.stdout.readline():
            raise Failure("a task did not start")


def barriers(scene: Scene, count: int) -> None:
    """All wait for one directory, which a stopped part of the origin is to make."""
    site = scene.site
    meter = site.serve(scene.origin / "pile", scene.place.program, "meter", "-f", "--latency=0s",
                       site.directory(), scene.origin / "pile")
    site.undo.callback(scene.holding.close)
    write(scene.top / "pile/new", count)
    os.kill(meter, signal.SIGSTOP)
    try:
        waiting = [scene.start("sync", scene.top / f"pile/new/{number}") for number in range(count)]
        wait_for(lambda: all(has_socket(each.pid) for each in waiting), "the barriers")
    finally:
        scene.holding.callback(os.kill, meter, signal.SIGCONT)


def has_socket(pid: int) -> bool:
    return any(each.is_socket() for each in Path(f"/proc/{pid}/fd").iterdir())


def packs(scene: Scene, count: int) -> None:
    scene.home = scene.top / "packed"
    for number in range(count):
        with open(scene.home / str(number), "wb", buffering=0) as file:
            file.write(b"result")
            os.fsync(file.fileno())


def allow_descriptors() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


PILES = {
    "pending": Pile(2000, partial(files, "pile")),
    "held": Pile(2000, partial(files, "held")),
    "local": Pile(2000, partial(files, "scratch")),
    "markers": Pile(1000, partial(files, "pile", suffix=".done")),
    "packable": Pile(2000, partial(files, "packed")),
    "directories": Pile(1000, directories),
    "removals": Pile(2000, removals, partial(inputs, "pile")),
    "refused": Pile(1000, refused),
    "entries": Pile(2000, entries, partial(inputs, "home")),
    "depth": Pile(10, depth, flushed=True),
    "links": Pile(300, partial(links, "home"), flushed=True),
    "local-links": Pile(300, partial(links, "scratch")),
    "readers": Pile(300, readers, partial(inputs, "pile")),
    "writers": Pile(300, writers),
    "locks": Pile(300, locks, partial(inputs, "pile")),
    "tasks": Pile(20, tasks),
    "barriers": Pile(20, barriers),
    "packs": Pile(30, packs)}
