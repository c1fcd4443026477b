"""A site: a fresh tmpfs with an origin, and the filesystems that can be put in front of it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from suite.rig import TOP, Failure, run, wait_for

INPUTS, INPUT_SIZE = 10, 65536


def put_inputs(run_directory: Path) -> None:
    (run_directory / "shared/in").mkdir(parents=True)
    for number in range(INPUTS):
        (run_directory / f"shared/in/{number}").write_bytes(os.urandom(INPUT_SIZE))


@dataclass
class Place:
    """Where work runs. `drain` returns once the origin has all that was written."""
    path: Path
    drain: Callable[[], object] = lambda: None
    pid: int = 0
    program: Path = Path()

    def status(self) -> Any:
        return json.loads(run(self.program, "status", "--json", self.path))

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def heap_bytes(self) -> int:
        """All anonymous memory in use: the heap and the threads' stacks."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) * 1024


class Site:
    """Leaving it kills its servers, and discards whatever they had not flushed."""

    def __init__(self, options: Namespace) -> None:
        self.undo = contextlib.ExitStack()
        self.options = options
        self.top = Path(tempfile.mkdtemp(dir=TOP))
        run("mount", "-t", "tmpfs", "-o", "size=90%,nr_inodes=0", "tmpfs", self.top)
        self.undo.callback(run, "umount", "--lazy", self.top)
        self.backing = self.directory()
        self.counters: list[Callable[[], dict[str, int]]] = []

    def __enter__(self) -> Site:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo.close()

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.top))

    def serve(self, point: Path, *command: object) -> int:
        """Starts a server that stays in front, and returns its pid once it has mounted."""
        log = point.with_suffix(".log")
        with open(log, "w") as file:
            server = subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL,
                                      stdout=file, stderr=file)
        self.undo.callback(server.wait)
        self.undo.callback(server.kill)
        wait_for(lambda: server.poll() is not None or
                 f" {point} " in Path("/proc/self/mountinfo").read_text(), f"{command[0]} to mount")
        if server.returncode is not None:
            raise Failure(f"{command[0]} did not mount: {log.read_text().strip()}")
        return server.pid

    def meter(self, max_ops: int = 0) -> Path:
        point = self.directory()
        self.serve(point, self.options.build / "stagefs", "meter", "-f", f"--max-ops={max_ops}",
                   f"--latency={self.options.latency}us", self.backing, point)

        def counts() -> dict[str, int]:
            found = json.loads((point / ".meter").read_text())
            return {**found.pop("by_kind"), **found}

        self.counters.append(counts)
        return point

    def origin(self) -> Path:
        if not self.options.origin:
            return self.meter()
        point = self.directory()
        file = point.with_suffix(".counts")
        pid = self.serve(point, self.options.origin, self.backing, point, self.options.latency,
                         file)

        sums: Counter[str] = Counter()

        def counts() -> dict[str, int]:
            file.unlink(missing_ok=True)
            os.kill(pid, signal.SIGUSR1)
            wait_for(file.exists, "the origin's counts")
            lines = file.read_text().splitlines()
            sums.update({name: int(count) for name, count in map(str.split, lines)})
            return dict(sums)

        self.counters.append(counts)
        return point

    def requests(self) -> dict[str, int]:
        """What has reached the origin so far, by kind and as "total" and "changes"."""
        each = [counts() for counts in self.counters]
        return {name: sum(counts[name] for counts in each) for name in (each[0] if each else ())}

    def stagefs(self, io: str, origin: object, *words: str) -> Place:
        build = self.options.passthrough_build if io == "passthrough" else self.options.build
        program, point = build / "stagefs", self.directory()
        pid = self.serve(point, program, "mount", "-f", "--io", io, "--state", self.directory(),
                         *words, origin, point)
        place = Place(point, lambda: run(program, "sync", point), pid, program)
        place.status()
        return place

    def bindfs(self) -> Place:
        point = self.directory()
        return Place(point, pid=self.serve(point, "bindfs", "-f", self.backing, point))

    def rclone(self) -> Place:
        point, cache = self.directory(), self.directory()
        pid = self.serve(point, "rclone", "mount", "--config=", "--vfs-cache-mode=full", "--links",
                         "--cache-dir", cache, self.origin(), point)
        return Place(point, lambda: wait_clean(cache / "vfsMeta"), pid)

    def overlay(self, in_kernel: bool) -> Place:
        origin, point, upper = self.origin(), self.directory(), self.directory()
        layers = f"lowerdir={origin},upperdir={upper},workdir={self.directory()}"
        pid = 0
        if in_kernel:
            run("mount", "-t", "overlay", "-o", layers, "overlay", point)
        else:
            pid = self.serve(point, "fuse-overlayfs", "-f", "-o", layers, point)

        def copy_back() -> None:
            run("umount", point)
            # fuse-overlayfs marks each new directory with files, which are not results.
            run("find", upper, "-name", ".wh.*", "-delete")
            run("cp", "-a", f"{upper}/.", origin)

        return Place(point, copy_back, pid)

    def place(self, name: str) -> Place:
        """One of PLACES; "daemon" and "passthrough" are stagefs with the swift profile."""
        if name in ("daemon", "passthrough"):
            return self.stagefs(name, self.origin(), "--profile=swift")
        makers: dict[str, Callable[[], Place]] = {
            "origin": lambda: Place(self.origin()),
            "rclone": self.rclone,
            "fuse-overlayfs": lambda: self.overlay(False),
            "overlayfs": lambda: self.overlay(True),
            "no-rules": lambda: self.stagefs("daemon", self.origin()),
            "bindfs": self.bindfs,
            "tmpfs": lambda: Place(self.backing)}
        return makers[name]()


PLACES = {
    "origin": "The bare origin",
    "rclone": "rclone mount, full cache",
    "fuse-overlayfs": "fuse-overlayfs, then `cp -a`",
    "overlayfs": "Kernel overlayfs, then `cp -a`",
    "no-rules": "stagefs, `--io daemon`, no rules",
    "daemon": "stagefs, `--io daemon`",
    "passthrough": "stagefs, passthrough",
    "bindfs": "bindfs on tmpfs (no origin)",
    "tmpfs": "tmpfs (no origin)"}


def wait_clean(records: Path) -> None:
    """rclone has no barrier, but keeps a record for each file that says whether it is uploaded."""
    def clean(record: Path) -> bool:
        try:
            return not json.loads(record.read_text())["Dirty"]
        except FileNotFoundError:
            return True
        except json.JSONDecodeError:
            return False

    for directory, _, names in os.walk(records):
        for name in names:
            wait_for(lambda: clean(Path(directory, name)), f"rclone to upload {name}")
