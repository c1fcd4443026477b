"""The scale targets: long runs, a large directory and many mounts."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterator

from suite.rig import Failure, run
from suite.site import Place, Site, put_inputs
from suite.speed import Figure, Outcome, scaled
from suite.storms import Sample, check, median, ratio, rounds

LONG_RUN = 65535
MOUNTS, SERVER_OPS = 16, 5000
MIB = 1 << 20


def family(pid: int) -> Iterator[Path]:
    yield Path(f"/proc/{pid}")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        yield from family(int(child))


def writes(pid: int) -> int:
    """The write calls of a process and of all its children, ended or not."""
    while True:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return sum(int((process / "io").read_text().partition("syscw:")[2].split()[0])
                       for process in family(pid))


def watch(options: Namespace, place: Place, tasks: int) -> list[Sample]:
    """Runs a storm, and takes samples without asking the daemon anything. Every task writes as
    often as any other, so the storm's write calls tell how far it is."""
    def observe(done: int) -> Sample:
        return {"seconds": time.monotonic() - began, "writes": done, "cpu": place.cpu_seconds(),
                "heap": place.heap_bytes()}

    began = time.monotonic()
    course = [observe(0)]
    storm = subprocess.Popen([options.storm, place.path / "run", str(tasks), str(options.workers)],
                             stdout=subprocess.DEVNULL)
    with open(os.pidfd_open(storm.pid)) as end:
        while not select.select([end], [], [], 0.25)[0]:
            course.append(observe(writes(storm.pid)))
    course.append(observe(writes(storm.pid)))
    if storm.wait():
        raise Failure(f"the storm exited {storm.returncode}")
    return course


def tenths(course: list[Sample], key: str) -> list[float]:
    """How much `key` grew during each tenth of the tasks."""
    def at(share: float) -> float:
        goal = course[-1]["writes"] * share
        before, after = next((a, b) for a, b in zip(course, course[1:])
                             if b["writes"] >= goal and b["writes"] > a["writes"])
        part = (goal - before["writes"]) / (after["writes"] - before["writes"])
        return before[key] + part * (after[key] - before[key])

    return [at((tenth + 1) / 10) - at(tenth / 10) for tenth in range(10)]


def long(options: Namespace) -> Outcome:
    """65,535 tasks over the slow origin, once."""
    tasks = scaled(options, LONG_RUN, options.workers)
    with Site(options) as site:
        put_inputs(site.backing / "run")
        place = site.place("daemon")
        began = time.monotonic()
        course = watch(options, place, tasks)
        seconds = tenths(course, "seconds")
        print("tasks/s by tenth:", *(round(tasks / 10 / each) for each in seconds), file=sys.stderr)
        backlog = place.status()["pending"]["entries"]
        place.drain()
        flushed, cache = time.monotonic() - began, place.status()["cache"]
        heap = max(place.heap_bytes(), *(each["heap"] for each in course))
        requests = site.requests()
        check(site.backing / "run", tasks)
    return {"daemon": course}, [
        Figure("Long run, tasks, all found whole at the origin", tasks),
        Figure("Long run, tasks/s", tasks / sum(seconds)),
        Figure("Long run, rate of the last tenth against the first", seconds[0] / seconds[-1], 0.8,
               1.2),
        Figure("Long run, entries pending when the storm ends", backlog),
        Figure("Long run, tasks/s until all is flushed", tasks / flushed),
        Figure("Long run, origin requests per task", requests["total"] / tasks),
        Figure("Long run, peak heap, MiB", heap / MIB),
        Figure("Long run, bytes of metadata per entry", cache["metadata"] / cache["entries"],
               most=400)]


def null(options: Namespace) -> Outcome:
    """Ten times as many tasks on null:, once, with a cache that cannot hold their entries."""
    tasks = scaled(options, 10 * LONG_RUN, options.workers)
    with Site(options) as site:
        place = site.stagefs(options.modes[-1], "null:", "--profile=swift", "--cache-size=512M")
        put_inputs(place.path / "run")
        course = watch(options, place, tasks)
        cache = place.status()["cache"]
    cpu = tenths(course, "cpu")
    print("CPU µs/task by tenth:", *(round(each * 1e7 / tasks) for each in cpu), file=sys.stderr)
    return {options.modes[-1]: course}, [
        Figure(f"On null:, tasks: {options.modes[-1]}", tasks),
        Figure("On null:, tasks/s", tasks / course[-1]["seconds"]),
        Figure("On null:, daemon's CPU per task, µs", 1e6 * sum(cpu) / tasks),
        Figure("On null:, CPU per task of the last tenth against the first",
               cpu[-1] / max(cpu[0], 1e-9), most=1.2),
        Figure("On null:, peak heap, MiB", max(each["heap"] for each in course) / MIB, most=100),
        Figure("On null:, metadata, MiB", cache["metadata"] / MIB),
        Figure("On null:, entries kept per task, of 3 left", cache["entries"] / tasks)]


def list_once(directory: Path, entries: int) -> float:
    began = time.monotonic()
    with os.scandir(directory) as listing:
        found = sum(1 for _ in listing)
    if found != entries:
        raise Failure(f"a directory of {entries} entries listed {found}")
    return time.monotonic() - began


def directory(options: Namespace) -> Outcome:
    """Lists 100,000 and 1,000,000 entries of an origin on tmpfs, in a new mount and then again."""
    sizes = {"small": scaled(options, 10**5), "large": 10 * scaled(options, 10**5)}
    with Site(options) as origin:
        for name, entries in sizes.items():
            (origin.backing / name).mkdir()
            for number in range(entries):
                os.mknod(f"{origin.backing}/{name}/result-{number:07}.dat")

        def measure(name: str) -> Sample:
            with Site(options) as site:
                place = site.stagefs("daemon", origin.backing, "--ttl=1h")
                first, again = (list_once(place.path / name, sizes[name]) for _ in range(2))
                cache = place.status()["cache"]
                return {"first": first / sizes[name], "again": again / sizes[name],
                        "bytes": cache["metadata"] / cache["entries"], "heap": place.heap_bytes()}

        samples = rounds(options, sizes, measure)
    large = samples["large"]
    return samples, [
        Figure("Large directory, entries", sizes["large"]),
        Figure("Large directory, first listing, µs per entry", 1e6 * median(large, "first")),
        Figure("Large directory, second listing, µs per entry", 1e6 * median(large, "again")),
        Figure("Large directory, time per entry against a tenth of the size",
               ratio(samples, "first", "large", "small"), most=1.5),
        Figure("Large directory, bytes of metadata per entry", median(large, "bytes"), most=400),
        Figure("Large directory, heap afterwards, MiB", median(large, "heap") / MIB)]


def mounts(options: Namespace) -> Outcome:
    """Sixteen clients of one server that takes 5,000 requests a second, until all is flushed.
    The clients are meters, since only they share a cap."""
    tasks = scaled(options, 100, options.workers)

    def client(number: int, place: Place) -> None:
        run(options.storm, place.path / f"run{number}", tasks, options.workers)
        place.drain()

    def measure(name: str) -> Sample:
        with Site(options) as site, ThreadPoolExecutor(MOUNTS) as pool:
            for number in range(MOUNTS):
                put_inputs(site.backing / f"run{number}")
            origins = [site.meter(SERVER_OPS) for _ in range(MOUNTS)]
            places = [Place(origin) if name == "origin" else
                      site.stagefs(name, origin, "--profile=swift") for origin in origins]
            began = time.monotonic()
            list(pool.map(client, range(MOUNTS), places))
            seconds = time.monotonic() - began
            for number in range(MOUNTS):
                check(site.backing / f"run{number}", tasks)
            return {"seconds": seconds, "total": site.requests()["total"] / tasks / MOUNTS}

    samples = rounds(options, ["origin", "daemon"], measure)
    return samples, [
        *(Figure(f"Sixteen clients, seconds: {name}", median(taken, "seconds"))
          for name, taken in samples.items()),
        Figure("Sixteen mounts, times sooner than sixteen direct clients",
               ratio(samples, "seconds", "origin", "daemon"), 3)]
