"""Tasks, from the stage lines that Swift's wrapper writes to its info files."""

from __future__ import annotations

import os
import re
import statistics
from dataclasses import dataclass
from datetime import datetime, timezone

STAGE_LINE = re.compile(
    r"^[ \t]*Progress\s+(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:[.,](\d+))? ?(Z|[-+]\d\d:?\d\d)?"
    r"[ \t]+(\w+)(.*)$", re.MULTILINE)


@dataclass
class Task:
    name: str
    path: str
    start: float
    seconds: float
    stages: dict[str, float]  # the time from each stage's line to the next
    outcome: str  # "done", "exit status N" or "stopped in STAGE"

    def longest_stage(self) -> str:
        return max(self.stages, key=self.stages.__getitem__, default="")


def moment(line: re.Match[str]) -> float:
    day, time, fraction, zone = line.group(1, 2, 3, 4)
    whole = datetime.fromisoformat(f"{day}T{time}").replace(tzinfo=timezone.utc).timestamp()
    if zone and zone != "Z":
        whole -= (int(zone[1:3]) * 3600 + int(zone[-2:]) * 60) * (-1 if zone[0] == "-" else 1)
    return whole + float(f"0.{fraction or 0}")


def read(path: str, text: str) -> Task | None:
    lines = list(STAGE_LINE.finditer(text))
    if not lines:
        return None
    # A task that ran again under its id appended to its old file.
    lines = lines[max((i for i, line in enumerate(lines) if line[5] == "LOG_START"), default=0):]
    times = [moment(line) for line in lines]
    stages: dict[str, float] = {}
    for line, began, ended in zip(lines, times, times[1:]):
        stages[line[5]] = stages.get(line[5], 0) + max(ended - began, 0)
    code = re.search(r"EXITCODE=([1-9]\d*)", " ".join(line[6] for line in lines))
    last = lines[-1][5]
    ending = "done" if last == "END" else f"stopped in {last}"
    outcome = f"exit status {code[1]}" if code else ending
    name = os.path.basename(path).removesuffix("-info")
    return Task(name, path, times[0], sum(stages.values()), stages, outcome)


def straggler_limit(tasks: list[Task]) -> float:
    """A straggler takes over twice the median, and lies three interquartile ranges above the
    third quartile."""
    seconds = [task.seconds for task in tasks if task.outcome == "done"]
    if len(seconds) < 4:
        return float("inf")
    first, median, third = statistics.quantiles(seconds, method="inclusive")
    return max(2 * median, third + 3 * (third - first))


def stage_times(tasks: list[Task]) -> dict[str, list[float]]:
    """Each stage's times, sorted; the stages are in the wrapper's order."""
    times: dict[str, list[float]] = {}
    for task in sorted(tasks, key=lambda task: -len(task.stages)):
        for stage, seconds in task.stages.items():
            times.setdefault(stage, []).append(seconds)
    return {stage: sorted(each) for stage, each in times.items()}
