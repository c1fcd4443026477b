"""Running a storm somewhere, and checking what it left."""

from __future__ import annotations

import statistics
import sys
import time
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Callable, Iterable

from suite.rig import Failure, run
from suite.site import Site, put_inputs

Sample = dict[str, float]
Samples = dict[str, list[Sample]]  # by place, one for each round


def check(run_directory: Path, tasks: int) -> None:
    """Each task has left an output, a status file and a log, and none is shorter than the rest."""
    for pattern, measure in ("shared/out/*", len), ("status/*/*", len), ("info/*/*", count_lines):
        sizes = Counter(measure(path.read_bytes()) for path in run_directory.glob(pattern))
        if list(sizes.values()) != [tasks] or (0 in sizes and "status" not in pattern):
            raise Failure(f"{tasks} tasks left these counts of {pattern}, by size: {dict(sizes)}")
    if left := next(run_directory.glob("jobs/*/*"), None):
        raise Failure(f"the job directory {left} was left")


def count_lines(text: bytes) -> int:
    return text.count(b"\n")


def storm(options: Namespace, name: str, tasks: int, drain: bool) -> Sample:
    """With `drain` the result is checked, and the sample has the origin's requests per task."""
    with Site(options) as site:
        put_inputs(site.backing / "run")
        place = site.place(name)
        began = time.monotonic()
        run(options.storm, place.path / "run", tasks, options.workers)
        seconds = time.monotonic() - began
        sample = {"tasks": tasks, "seconds": seconds, "rate": tasks / seconds}
        if place.pid:
            sample["cpu"] = place.cpu_seconds() / tasks
        if drain:
            place.drain()
            sample["flushed"] = time.monotonic() - began
            sample.update({kind: count / tasks for kind, count in site.requests().items()})
            check(site.backing / "run", tasks)
        return sample


def rounds(options: Namespace, names: Iterable[str], measure: Callable[[str], Sample]) -> Samples:
    """Every round visits every place, so a drift of the machine's speed touches all alike."""
    samples: Samples = {name: [] for name in names}
    for _ in range(options.rounds):
        for name, taken in samples.items():
            taken.append(measure(name))
            print(f"{name}:", *(f"{key}={value:.4g}" for key, value in taken[-1].items() if value),
                  file=sys.stderr)
    return samples


def median(samples: list[Sample], key: str) -> float:
    return statistics.median(sample[key] for sample in samples)


def ratio(samples: Samples, key: str, above: str, below: str) -> float:
    """The median of the rounds' ratios."""
    return statistics.median(a[key] / b[key] for a, b in zip(samples[above], samples[below]))
