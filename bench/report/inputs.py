"""Finds and reads a report's inputs, which are told apart by their content."""

from __future__ import annotations

import json
import os
import re
import sys
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, Any, Iterator

from report import results, stats, tasks, traces

LARGEST_DOCUMENT = 256 << 20  # a trace with one event a line may be larger
WANTED = "a --stats file, a --trace file, the output of 'bench --json' or a Swift info file"


class BadInput(Exception):
    """Its text names the file, the cause and the remedy."""


class Unknown(BadInput):
    """A file of some other kind, which a directory may well hold."""


def shown(text: str) -> str:
    """Valid Unicode without control characters; any other byte becomes \\xNN."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]",
                  lambda found: f"\\x{ord(found[0]) & 0xff:02x}", text)


def warn(message: str) -> None:
    print(f"stagefs: {shown(message)}", file=sys.stderr)


@dataclass
class Inputs:
    merger: traces.Merger | None = None
    results: list[results.Result] = field(default_factory=list)
    stats: list[stats.Stats] = field(default_factory=list)
    traces: list[traces.Trace] = field(default_factory=list)
    tasks: list[tasks.Task] = field(default_factory=list)
    seen: set[tuple[int, int]] = field(default_factory=set)

    def has(self, path: str) -> bool:
        return os.path.exists(path) and ((st := os.stat(path)).st_dev, st.st_ino) in self.seen

    def add(self, path: str) -> None:
        """A file, or the inputs below a directory. One that is named twice counts once."""
        if not os.path.isdir(path):
            return self.add_file(path)
        found = False
        for name in candidates(path):
            try:
                self.add_file(name)
                found = True
            except Unknown:
                continue
        if not found:
            raise BadInput(f"{path} holds no *-info, *.json, *.stats or *.trace file to report on")

    def add_file(self, path: str) -> None:
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                st = os.fstat(file.fileno())
                if (st.st_dev, st.st_ino) not in self.seen:
                    self.read(path, file)
                    self.seen.add((st.st_dev, st.st_ino))
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError,
                RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadInput(f"{path} is damaged ({cause}); leave it out") from None

    def read(self, path: str, file: IO[str]) -> None:
        head = file.read(4096) + file.readline(1 << 16)
        if traces.LINE_FORM.match(head) and not path.endswith("-info"):
            self.add_trace(path, traces.parse_lines(chain(head.split("\n"), file)))
        elif head.lstrip().startswith(("{", "[")) and not path.endswith("-info"):
            self.add_document(path, json.loads(whole(path, head, file)))
        elif "\0" not in head and (task := tasks.read(shown(path), whole(path, head, file))):
            self.tasks.append(task)
        elif head.strip():
            raise Unknown(f"{path} is not {WANTED}")
        else:
            raise Unknown(f"{path} is empty; a mount saves its counters only when it ends")

    def add_document(self, path: str, document: Any) -> None:
        if isinstance(document, list):
            document = {"traceEvents": document}
        events, kind = document.get("traceEvents"), document.get("format")
        if not kind and "sent" in document:  # saved from `status --json`
            kind = "stagefs-stats"
        if events and isinstance(events[0], dict) and "ph" in events[0]:
            self.add_trace(path, iter(events))
        elif kind not in ("stagefs-bench", "stagefs-stats", "stagefs-meter"):
            raise Unknown(f"{path} is JSON, but not {WANTED}")
        elif document.get("version", 1) != 1:
            raise BadInput(f"{path} has format version {document['version']!r}; "
                           "use the stagefs that wrote it")
        elif kind == "stagefs-bench":
            self.results.append(results.read(shown(path), document))
        else:
            self.stats.append(stats.read(shown(path), document))

    def add_trace(self, path: str, events: Iterator[dict[str, Any]]) -> None:
        trace = traces.Trace(shown(path))
        try:
            for event in events:
                trace.add(event)
                if self.merger:
                    self.merger.add(trace.name, event)
        except traces.CutShort:
            warn(f"{path} ends in mid-event, as a killed daemon leaves it; the rest is used")
        self.traces.append(trace)


def whole(path: str, head: str, file: IO[str]) -> str:
    if os.fstat(file.fileno()).st_size > LARGEST_DOCUMENT:
        raise Unknown(f"{path} is over {LARGEST_DOCUMENT >> 20} MiB, which only a trace may be")
    return head + file.read(LARGEST_DOCUMENT)


def candidates(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise BadInput(f"cannot list {error.filename}: {error.strerror}")

    for directory, below, names in os.walk(top, onerror=refuse):
        below.sort()
        for name in sorted(names):
            path = os.path.join(directory, name)
            if name.lower().endswith(("-info", ".json", ".stats", ".trace")):
                if os.path.isfile(path):
                    yield path
