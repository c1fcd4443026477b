"""The speed targets. Each benchmark returns its samples and its figures."""

from __future__ import annotations

import math
import os
import time
from argparse import Namespace
from dataclasses import dataclass

from suite.rig import SOURCE, Failure, run, warm_memory
from suite.site import Site
from suite.storms import Sample, Samples, median, ratio, rounds, storm

WORKLOAD = SOURCE / "examples" / "workload.sh"
BLOCK = 1 << 20


@dataclass
class Figure:
    label: str
    value: float
    least: float = -math.inf
    most: float = math.inf


Outcome = tuple[Samples, list[Figure]]


def scaled(options: Namespace, count: int, least: int = 1) -> int:
    return max(least, round(count * float(options.scale)))


def sustained(options: Namespace) -> Outcome:
    """Storms that last 10 s or more, so that flushing competes. What is left is discarded."""
    seconds = 10 * options.scale
    rates: dict[str, float] = {}

    def measure(name: str) -> Sample:
        while True:
            tasks = math.ceil(rates.get(name, 0) * seconds * 1.15) + options.workers
            sample = storm(options, name, tasks, drain=False)
            if sample["seconds"] >= seconds:
                return sample
            # A first guess comes from a run of about a second.
            brief = sample["seconds"] < seconds / 20
            rates[name] = sample["rate"] / 10 if brief else sample["rate"] * 1.05

    samples = rounds(options, ["origin", "bindfs", "no-rules", *options.modes], measure)
    figures = [Figure(f"Storm, tasks/s: {name}", median(taken, "rate"))
               for name, taken in samples.items()]
    figures.append(Figure("Storm against the bare origin: no rules",
                          ratio(samples, "rate", "no-rules", "origin"), 5))
    for io, origin, bindfs in zip(options.modes, (12, 17), (1.2, 1.7)):
        figures += [
            Figure(f"Storm against the bare origin: {io}", ratio(samples, "rate", io, "origin"),
                   origin),
            Figure(f"Storm against bindfs on tmpfs: {io}", ratio(samples, "rate", io, "bindfs"),
                   bindfs),
            Figure(f"Daemon's CPU per task, µs: {io}", 1e6 * median(samples[io], "cpu"))]
    return samples, figures


def flushed(options: Namespace) -> Outcome:
    """One storm until all of it is at the origin."""
    tasks = scaled(options, options.tasks, options.workers)
    samples = rounds(options, ["rclone", *options.modes],
                     lambda name: storm(options, name, tasks, drain=True))
    return samples, [Figure(f"Storm until flushed, times faster than rclone: {io}",
                            ratio(samples, "flushed", "rclone", io), 2.5) for io in options.modes]


def shell_tasks(options: Namespace, name: str, barriers: bool) -> Sample:
    tasks = scaled(options, 200, options.workers)
    with Site(options) as site:
        run(WORKLOAD, "prepare", site.backing / "run")
        place = site.place(name)
        interpreter = [f"{place.program}-bash"] if barriers and place.pid else []
        began = time.monotonic()
        run(WORKLOAD, "run", place.path / "run", tasks, options.workers, *interpreter,
            env={**os.environ, "STAGEFS_REQUIRE": "1"})
        seconds = time.monotonic() - began
        if not barriers:
            place.drain()
        run(WORKLOAD, "check", site.backing / "run", tasks)
        return {"seconds": seconds, **{key: n / tasks for key, n in site.requests().items()}}


def shell(options: Namespace) -> Outcome:
    """The quickstart's tasks."""
    samples = rounds(options, ["tmpfs", *options.modes],
                     lambda name: shell_tasks(options, name, barriers=False))
    return samples, [
        Figure(f"Shell tasks, time against tmpfs: {io}", ratio(samples, "seconds", io, "tmpfs"),
               most=most) for io, most in zip(options.modes, (1.15, 1.08))]


def barriers(options: Namespace) -> Outcome:
    """The quickstart's tasks, each under `stagefs exec`; the origin is checked with no drain."""
    samples = rounds(options, ["origin", *options.modes],
                     lambda name: shell_tasks(options, name, barriers=True))
    figures = [Figure(f"Shell tasks under exec, time against the bare origin: {io}",
                      ratio(samples, "seconds", io, "origin"), most=most)
               for io, most in zip(options.modes, (0.85, 0.8))]
    return samples, figures + [
        Figure(f"Shell tasks under exec, {key} per task at the origin: {name}", median(taken, key))
        for name, taken in samples.items() for key in ("total", "changes")]


def bulk(options: Namespace) -> Outcome:
    """2 GiB in blocks of 1 MiB, written and then read."""
    blocks, block, buffer = scaled(options, 2048), os.urandom(BLOCK), bytearray(BLOCK)

    def measure(name: str) -> Sample:
        with Site(options) as site:
            path = site.place(name).path / "bulk"
            warm_memory(site.top, 2 * blocks * BLOCK)
            began = time.monotonic()
            with open(path, "wb", buffering=0) as sink:
                written = sum(sink.write(block) for _ in range(blocks))
            middle = time.monotonic()
            with open(path, "rb", buffering=0) as source:
                read = sum(iter(lambda: source.readinto(buffer) or 0, 0))
            ended = time.monotonic()
            if not read == written == blocks * BLOCK or buffer != block:
                raise Failure(f"{name} gave back {read} of {written} bytes, or wrong ones")
            return {"write": blocks / (middle - began), "read": blocks / (ended - middle)}

    samples = rounds(options, ["tmpfs", *options.modes], measure)
    figures = [Figure(f"Bulk {key}, MiB/s: tmpfs", median(samples["tmpfs"], key))
               for key in ("write", "read")]
    for io, least in zip(options.modes, (0.35, 0.7)):
        figures += [
            Figure(f"Bulk write against tmpfs: {io}", ratio(samples, "write", io, "tmpfs"), least),
            Figure(f"Bulk read against tmpfs: {io}", ratio(samples, "read", io, "tmpfs"), 0.9)]
    return samples, figures
