"""Traces: what a report keeps of one, and the merging of several. Events are read one at a time."""

from __future__ import annotations

import heapq
import json
import re
from array import array
from collections import Counter, defaultdict
from typing import IO, Any, Iterable, Iterator

Event = dict[str, Any]

LINE_FORM = re.compile(r'\[\n\{"ph":.*\},?(\n|$)')  # as stagefs writes it: one event a line
SLOWEST = 15
MILLION = 1e6


class CutShort(Exception):
    """The last line is incomplete."""


def parse_lines(lines: Iterable[str]) -> Iterator[Event]:
    broken = False
    for line in lines:
        text = line.strip().rstrip(",")
        if text and broken:
            raise ValueError("a line in the middle is not an event")
        if text not in ("", "[", "]"):
            try:
                yield json.loads(text)
            except json.JSONDecodeError:
                broken = True
    if broken:
        raise CutShort


def times() -> array[float]:
    return array("d")


def finite(value: Any) -> float:
    if not abs(value) < 1e18:
        raise ValueError(f"{value} is out of range")
    return float(value)


class Trace:
    """Times are seconds of the wall clock."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.hosts: dict[Any, str] = {}  # by process; a merged trace has several
        self.starts: dict[tuple[str, str], array[float]] = defaultdict(times)  # by category, name
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        self.longest: dict[tuple[str, str], float] = defaultdict(float)
        # A heap of seconds, category, name, path and host.
        self.slowest: list[tuple[float, str, str, str, str]] = []
        # By name: when the length changed, and by how much. Such changes add up across nodes.
        self.queues: dict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (times(), times()))
        self.lengths: dict[tuple[Any, str], float] = defaultdict(float)

    def add(self, event: Event) -> None:
        if event["ph"] == "X":
            self.add_span(event)
        elif event["ph"] == "C":
            key, length = (event["pid"], event["name"]), finite(event["args"]["length"])
            moments, changes = self.queues[str(event["name"])]
            moments.append(finite(event["ts"]) / MILLION)
            changes.append(length - self.lengths[key])
            self.lengths[key] = length
        elif event["name"] == "process_name":
            self.hosts[event["pid"]] = str(event["args"]["name"])

    def add_span(self, event: Event) -> None:
        key, seconds = (str(event["cat"]), str(event["name"])), finite(event["dur"]) / MILLION
        self.starts[key].append(finite(event["ts"]) / MILLION)
        self.seconds[key] += seconds
        self.longest[key] = max(self.longest[key], seconds)
        if len(self.slowest) < SLOWEST or seconds > self.slowest[0][0]:
            path = str(event.get("args", {}).get("path", ""))
            heapq.heappush(self.slowest, (seconds, *key, path, self.hosts.get(event["pid"], "")))
            if len(self.slowest) > SLOWEST:
                heapq.heappop(self.slowest)


def span_table(traces: list[Trace]) -> list[tuple[str, str, int, float, float]]:
    """Category, name, count, seconds in all and of the longest; by category, costliest first."""
    counts = Counter[tuple[str, str]]()
    for trace in traces:
        counts.update({key: len(starts) for key, starts in trace.starts.items()})
    rows = [(*key, count, sum(trace.seconds.get(key, 0) for trace in traces),
             max(trace.longest.get(key, 0) for trace in traces)) for key, count in counts.items()]
    return sorted(rows, key=lambda row: (row[0], -row[3]))


class Merger:
    """Writes the events of many traces as one. Process ids recur across nodes, so each process gets
    a new one; a request's id means something only within its process."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file
        self.pids: dict[tuple[str, Any], int] = {}
        self.separator = "\n"
        file.write("[")

    def add(self, source: str, event: Event) -> None:
        pid = self.pids.setdefault((source, event["pid"]), len(self.pids) + 1)
        self.file.write(self.separator + json.dumps({**event, "pid": pid}, separators=(",", ":")))
        self.separator = ",\n"

    def finish(self) -> None:
        self.file.write("\n]\n")
