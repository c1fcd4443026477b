"""The counters that mounts and meters save, and their sums."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Iterable


@dataclass
class Counts:
    totals: Counter[str]  # "total", and for an origin "changes", "bytes_read" and "bytes_written"
    by_kind: Counter[str]
    peak_rate: int = 0  # requests in the busiest second; of several, the highest

    def json(self) -> dict[str, Any]:
        peak = {"peak_rate": self.peak_rate} if self.peak_rate else {}
        return {"total": 0, **self.totals, **peak, "by_kind": dict(sorted(self.by_kind.items()))}


@dataclass
class Stats:
    """A mount has `absorbed` and `sent`. A meter has `metered`, which is never added to `sent`:
    a meter below a mount sees the same traffic again."""
    name: str
    host: str
    mountpoint: str
    counts: dict[str, Counts]
    unflushed: int
    date: str = ""
    filesystem: str = ""
    untouched: bool = False


def read_counts(counts: Any) -> Counts:
    keys = ["total"] + [key for key in ("changes", "bytes_read", "bytes_written") if key in counts]
    return Counts(Counter({key: int(counts[key]) for key in keys}),
                  Counter({kind: int(count) for kind, count in counts["by_kind"].items()}),
                  int(counts.get("peak_rate", 0)))


def read(name: str, document: Any) -> Stats:
    if document.get("format") == "stagefs-meter":
        return Stats(name, "", "", {"metered": read_counts(document)}, 0)
    document.setdefault("absorbed", {"total": 0, "by_kind": {}})  # `recover` serves no mount
    return Stats(name, str(document["host"]), str(document["mountpoint"]),
                 {side: read_counts(document[side]) for side in ("absorbed", "sent")},
                 int(document.get("pending", {}).get("entries", 0)),
                 str(document.get("date") or ""), str(document.get("filesystem") or ""),
                 bool(document.get("untouched")))


def add_up(files: Iterable[Stats]) -> dict[str, Counts]:
    sums: dict[str, Counts] = {}
    for file in files:
        for side, counts in file.counts.items():
            so_far = sums.setdefault(side, Counts(Counter(), Counter()))
            so_far.totals.update(counts.totals)
            so_far.by_kind.update(counts.by_kind)
            so_far.peak_rate = max(so_far.peak_rate, counts.peak_rate)
    return sums


def summary(files: list[Stats]) -> dict[str, Any]:
    mounts = [file for file in files if "sent" in file.counts]
    return {"format": "stagefs-sums", "version": 1, "mounts": len(mounts),
            "hosts": len({file.host for file in mounts}), "meters": len(files) - len(mounts),
            "unflushed": sum(file.unflushed for file in mounts),
            **{side: counts.json() for side, counts in add_up(files).items()}}


def rows(sides: list[Counts]) -> list[tuple[str, list[int]]]:
    """The totals and then the kinds that occur, the commonest first, with a number per side."""
    totals = dict.fromkeys(key for side in sides for key in side.totals)
    return [(key.replace("_", " "), [side.totals[key] for side in sides]) for key in totals] + [
        (kind, [side.by_kind[kind] for side in sides]) for kind in kinds(sides)]


def kinds(sides: list[Counts]) -> list[str]:
    return [kind for kind, _ in sum((side.by_kind for side in sides), Counter()).most_common()]
