"""The results of `stagefs bench --json`."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Any

from report.stats import Counts, read_counts

TIMES = {"tasks_per_second": "Tasks per second", "seconds": "Seconds to run",
         "seconds_flushed": "Seconds until all is flushed"}


@dataclass
class Result:
    """Each list has the direct run's value, then the value through stagefs."""
    name: str
    setting: str
    times: dict[str, list[float]]
    requests: list[Counts]  # empty without a meter
    rpcs: list[Counts]  # empty but on NFS
    entries: int
    different: int
    differences: list[tuple[str, str]]
    untouched: bool
    directories: list[tuple[str, int]]
    advice: list[tuple[str, str]]


def describe(document: Any) -> str:
    work = (shlex.join(document["command"]) if document["command"] else
            f"The job {document['job']}" if document.get("job") else
            f"The storm, {document['tasks']:,} tasks by {document['workers']} workers,")
    if document.get("second"):
        work += ", run a second time,"
    facts = [f"{work} in {document['directory']}", f"I/O: {document['staged']['io']}"]
    if "date" in document:
        facts.append(f"on {document['host']} ({document['filesystem']}) at {document['date']}")
    if document["latency"]:
        facts.append(f"added latency: {document['latency'] * 1000:g} ms")
    if document["origin_ops"]:
        facts.append(f"origin capped at {document['origin_ops']:,} requests a second")
    if document["mount_options"]:
        facts.append(shlex.join(document["mount_options"]))
    return "; ".join(facts)


def read(name: str, document: Any) -> Result:
    runs, trees = [document["direct"], document["staged"]], document["trees"]

    def counts(key: str) -> list[Counts]:
        return [read_counts(run[key]) for run in runs] if key in runs[0] else []

    return Result(
        name, describe(document),
        {key: [float(run[key]) for run in runs] for key in TIMES if key in runs[0]},
        counts("requests"), counts("rpcs"), int(trees["entries"]), int(trees["different"]),
        [(str(each["path"]), str(each["what"])) for each in trees["differences"]],
        bool(document.get("untouched")),
        [(f"{each['path'] or '.'}/", int(each["total"]))
         for each in runs[1].get("requests", {}).get("directories", [])],
        [(shlex.join(each["options"]), str(each["why"])) for each in document.get("advice", [])])
