"""The scale targets: long runs, a large directory and many mounts."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from suite.rig import Failure, run
from suite.site import Place, Site, put_inputs
from suite.speed import Figure, Outcome, scaled
from suite.storms import Sample, check, median, ratio, rounds

LONG_RUN = 65535
MOUNTS, SERVER_OPS = 16, 10000
MIB = 1 << 20


def observe(place: Place, began: float) -> Sample:
    status = place.status()
    return {"seconds": time.monotonic() - began, "cpu": place.cpu_seconds(),
            "heap": place.heap_bytes(), "links": status["absorbed"]["by_kind"].get("symlink", 0),
            "entries": status["cache"]["entries"], "metadata": status["cache"]["metadata"],
            "pending": status["pending"]["entries"]}


def watch(options: Namespace, place: Place, tasks: int) -> list[Sample]:
    """Runs a storm, and samples the daemon. Every task makes as many symlinks as any other, so
    their count tells how far the storm is."""
    began = time.monotonic()
    course = [observe(place, began)]
    with ThreadPoolExecutor() as pool:
        storm = pool.submit(run, options.storm, place.path / "run", tasks, options.workers)
        while not wait([storm], 0.5).done:
            course.append(observe(place, began))
        storm.result()
    return course + [observe(place, began)]


def tenths(course: list[Sample], key: str) -> list[float]:
    """How much `key` grew during each tenth of the tasks."""
    def at(share: float) -> float:
        goal = course[-1]["links"] * share
        before, after = next((a, b) for a, b in zip(course, course[1:])
                             if b["links"] >= goal and b["links"] > a["links"])
        part = (goal - before["links"]) / (after["links"] - before["links"])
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
        place.drain()
        course.append(observe(place, began))
        requests = site.requests()
        check(site.backing / "run", tasks)
    return {"daemon": course}, [
        Figure("Long run, tasks, all found whole at the origin", tasks),
        Figure("Long run, tasks/s", tasks / sum(seconds)),
        Figure("Long run, rate of the last tenth against the first", seconds[0] / seconds[-1], 0.8,
               1.2),
        Figure("Long run, tasks/s until all is flushed", tasks / course[-1]["seconds"]),
        Figure("Long run, origin requests per task", requests["total"] / tasks),
        Figure("Long run, peak heap, MiB", max(each["heap"] for each in course) / MIB),
        Figure("Long run, bytes of metadata per entry",
               course[-1]["metadata"] / course[-1]["entries"], most=400)]


def null(options: Namespace) -> Outcome:
    """Ten times as many tasks on null:, once, with a cache that cannot hold their entries."""
    tasks = scaled(options, 10 * LONG_RUN, options.workers)
    with Site(options) as site:
        place = site.stagefs("daemon", "null:", "--profile=swift", "--cache-size=512M")
        put_inputs(place.path / "run")
        course = watch(options, place, tasks)
    cpu = tenths(course, "cpu")
    print("CPU µs/task by tenth:", *(round(each * 1e7 / tasks) for each in cpu), file=sys.stderr)
    return {"daemon": course}, [
        Figure("On null:, tasks", tasks),
        Figure("On null:, tasks/s", tasks / course[-1]["seconds"]),
        Figure("On null:, daemon's CPU per task, µs", 1e6 * sum(cpu) / tasks),
        Figure("On null:, CPU per task of the last tenth against the first",
               cpu[-1] / max(cpu[0], 1e-9), most=1.2),
        Figure("On null:, peak heap, MiB", max(each["heap"] for each in course) / MIB, most=100),
        Figure("On null:, peak metadata, MiB", max(each["metadata"] for each in course) / MIB),
        Figure("On null:, entries kept per task, of 3 left", course[-1]["entries"] / tasks)]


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
                seen = observe(place, 0)
                return {"first": first / sizes[name], "again": again / sizes[name],
                        "bytes": seen["metadata"] / seen["entries"], "heap": seen["heap"]}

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
    """Sixteen clients of one server that takes 10,000 requests a second, until all is flushed.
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
