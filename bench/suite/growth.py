"""Every kind of call, and what it costs the daemon beside a small pile and a large one."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Callable

from suite.piles import Pile, Scene, allow_descriptors
from suite.rig import print_table, run
from suite.site import Site

# The size of the pile -> a call -> the nanoseconds that one took in each round
Costs = dict[int, dict[str, list[float]]]

MOST_GROWTH = 2
SLICES = 5  # of a round, whose cheapest counts: other work on the machine can only add
LEAST_NOTICED = 5000  # nanoseconds: a smaller difference is noise


class Calls:
    """None of these needs the pile, so none may flush it."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.program = scene, scene.place.program
        self.numbers = itertools.count()
        # The kernel's walk along a path is no part of a call.
        self.descriptor = scene.open(scene.home, os.O_RDONLY)
        self.home = Path(f"/proc/self/fd/{self.descriptor}")
        self.file, self.directory = self.home / "file", self.home / "directory"
        if not self.file.exists():
            self.file.write_bytes(b"result")
        self.directory.mkdir()
        self.output = scene.open(self.home / "output", os.O_WRONLY | os.O_CREAT)
        self.lockable = scene.open(scene.top / "locks/lock", os.O_RDWR | os.O_CREAT)
        self.last = self.new()
        self.last.touch()

    def new(self) -> Path:
        return self.home / f"new{next(self.numbers)}"

    def lookup(self) -> None:
        self.new().exists()

    def read(self) -> None:
        self.file.read_bytes()

    def write(self) -> None:
        os.pwrite(self.output, b"result", 0)

    def create(self) -> None:
        (new := self.new()).write_bytes(b"result")
        new.unlink()

    def chmod(self) -> None:
        self.file.chmod(0o644)

    def link(self) -> None:
        os.link(self.file, new := self.new())
        new.unlink()

    def symlink(self) -> None:
        (new := self.new()).symlink_to("file")
        new.unlink()

    def rename(self) -> None:
        self.file.rename(self.new()).rename(self.file)

    def mkdir(self) -> None:
        (new := self.new()).mkdir()
        new.rmdir()

    def rename_directory(self) -> None:
        self.directory.rename(self.new()).rename(self.directory)

    def list_directory(self) -> None:
        os.listdir(self.directory)

    def statfs(self) -> None:
        os.statvfs(self.home)

    def lock(self) -> None:
        fcntl.flock(self.lockable, fcntl.LOCK_EX)
        fcntl.flock(self.lockable, fcntl.LOCK_UN)

    def fsync(self) -> None:
        self.write()
        os.fsync(self.output)

    def fsync_directory(self) -> None:
        os.link(self.file, self.new())
        os.fsync(self.descriptor)

    def sync(self) -> None:
        (new := self.new()).write_bytes(b"result")
        run(self.program, "sync", self.scene.home / new.name)

    def task(self) -> None:
        """Writes a file, removes that of the task before it, and leaves a marker."""
        old, self.last = self.last, self.new()
        run(self.program, "exec", "--", "sh", "-c", 'echo result >"$1"; rm "$0"; : >"$1.done"',
            old.name, self.last.name, cwd=self.scene.home)


QUICK = (Calls.lookup, Calls.read, Calls.write, Calls.create, Calls.chmod, Calls.link,
         Calls.symlink, Calls.rename, Calls.mkdir, Calls.rename_directory, Calls.list_directory,
         Calls.statfs, Calls.lock, Calls.fsync, Calls.fsync_directory)
PROGRAMS = (Calls.sync, Calls.task)


def cpu_time(scene: Scene, work: Callable[[], object], times: int = 1) -> float:
    clock = ~scene.place.pid << 3 | 2  # as clock_getcpuclockid() gives it
    began = time.clock_gettime_ns(clock)
    for _ in range(times):
        work()
    return (time.clock_gettime_ns(clock) - began) / times


def let_go(scene: Scene) -> None:
    scene.holding.close()
    scene.place.drain()


def prepared(site: Site, pile: Pile, size: int) -> Scene:
    scene = Scene(site)
    pile.prepare(scene, size)
    return scene


def has_grown(costs: Costs, call: str) -> bool:
    small, large = (statistics.median(taken[call]) for taken in costs.values())
    return large > max(MOST_GROWTH * small, small + LEAST_NOTICED)


def make_and_flush(options: Namespace, pile: Pile, costs: Costs) -> None:
    """Each round needs new mounts, so there is another only while a cost seems to grow."""
    for _ in range(options.rounds):
        for size, taken in costs.items():
            with Site(options) as site:
                scene = prepared(site, pile, size)
                taken["making one"].append(cpu_time(scene, partial(pile.make, scene, size)) / size)
                taken["flushing one"].append(cpu_time(scene, partial(let_go, scene)) / size)
        if not has_grown(costs, "making one") and not has_grown(costs, "flushing one"):
            return


def caller_beside(site: Site, pile: Pile, size: int) -> Calls:
    scene = prepared(site, pile, size)
    pile.make(scene, size)
    if pile.flushed:
        scene.place.drain()
    return Calls(scene)


def measure(options: Namespace, pile: Pile) -> Costs:
    """Two mounts take turns at each call, so that they meet the same load on the machine."""
    allow_descriptors()
    small = max(round(pile.size * options.scale), 1)
    costs: Costs = {size: defaultdict(list) for size in (small, 10 * small)}
    make_and_flush(options, pile, costs)
    with contextlib.ExitStack() as sites:
        callers = {size: caller_beside(sites.enter_context(Site(options)), pile, size)
                   for size in costs}
        for call in *QUICK, *PROGRAMS:
            times = options.calls if call in QUICK else options.calls // 10
            slices = min(SLICES, max(times, 1))
            for _ in range(options.rounds):
                turns = [[cpu_time(caller.scene, partial(call, caller), max(times // slices, 1))
                          for caller in callers.values()] for _ in range(slices)]
                for taken, each in zip(costs.values(), zip(*turns)):
                    taken[call.__name__.replace("_", " ")].append(min(each))
    return costs


def report(name: str, costs: Costs) -> list[str]:
    """Prints a pile's table, and returns the calls whose cost has grown too much."""
    rows, grown = [], [call for call in costs[min(costs)] if has_grown(costs, call)]
    for call in costs[min(costs)]:
        small, large = (statistics.median(taken[call]) for taken in costs.values())
        rows.append([call, f"{small / 1000:,.0f}", f"{large / 1000:,.0f}",
                     f"{large / max(small, 1):.1f}", "**grows**" if call in grown else ""])
    print_table([name, *(f"N = {size:,}" for size in costs), "Times", ""], rows)
    return grown
