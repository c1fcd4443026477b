"""The benchmarks of packs. A job's figures include its mount, and its last flush."""

from __future__ import annotations

import os
import shutil
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Callable

from suite.everyday import JOBS, SCRIPT, SETTLING
from suite.rig import Failure, print_table, run
from suite.site import Site
from suite.storms import Sample, Samples, median, ratio

Job = Callable[[Path], object]  # runs in that directory, and checks what it reads
LABELS = {"direct": "Directly", "squashfuse": "squashfuse, uncompressed", "pack": "`pack`",
          "second": "`pack`, a second job with `--input-cache`"}
CONDA_IMPORT = """
import numpy, pandas, scipy.linalg, scipy.optimize, scipy.stats, sys
assert all(module.__file__.startswith(sys.argv[1]) for module in (numpy, pandas, scipy))
assert pandas.Series(scipy.linalg.solve(numpy.eye(2), [1, 5])).mean() == 3
"""


def counted(site: Site, work: Callable[[], object]) -> Sample:
    time.sleep(SETTLING)
    before = site.requests()
    began = time.monotonic()
    work()
    seconds = time.monotonic() - began
    return {"seconds": seconds,
            **{kind: float(count - before[kind]) for kind, count in site.requests().items()}}


def in_mount(site: Site, origin: Path, top: str, job: Job, *words: str) -> None:
    place = site.stagefs("daemon", origin, "--rule", f"/{top}/** pack", *words)
    job(place.path)
    run(place.program, "umount", place.path)


def in_image(site: Site, image: Path, top: str, job: Job) -> None:
    point = site.directory() / top
    point.mkdir()
    site.serve(point, "squashfuse", "-f", image, point)
    job(point.parent)
    run("umount", point)


def compare_readers(site: Site, top: str, job: Job) -> Samples:
    """The origin has the tree as plain/TOP, and gets an image and a packed copy of it."""
    if not (shutil.which("squashfuse") and shutil.which("mksquashfs")):
        raise Failure("it needs squashfuse and mksquashfs (Debian: squashfuse, squashfs-tools)")
    plain, packed = site.backing / "plain", site.backing / "packed"
    run("mksquashfs", plain / top, site.backing / "image", "-noI", "-noD", "-noF", "-quiet")
    run("cp", "-a", plain, packed)
    run(site.options.build / "stagefs", "pack", "--remove", packed / top)
    origin, cache = site.origin(), site.directory()
    ways: dict[str, Callable[[], object]] = {
        "direct": partial(job, origin / "plain"),
        "squashfuse": partial(in_image, site, origin / "image", top, job),
        "pack": partial(in_mount, site, origin / "packed", top, job),
        "second": partial(in_mount, site, origin / "packed", top, job, "--input-cache", str(cache))}
    counted(site, ways["second"])
    samples: Samples = {name: [] for name in ways}
    for name in list(ways) * site.options.rounds:
        samples[name].append(counted(site, ways[name]))
    return samples


def show(title: str, samples: Samples, base: str) -> Samples:
    print_table([title, "Requests", "MiB read", "Seconds", f"Against {LABELS[base]}"],
                [[LABELS[name], f"{median(taken, 'total'):,.0f}",
                  f"{median(taken, 'bytes_read') / 2**20:,.1f}", f"{median(taken, 'seconds'):.2f}",
                  f"{ratio(samples, 'seconds', name, base):.2f}"]
                 for name, taken in samples.items()])
    return samples


def step(name: str, job: str, local: Path, directory: Path) -> None:
    run(SCRIPT, name, job, local, cwd=directory)


def reader(job: str, options: Namespace) -> Samples:
    with Site(options) as site:
        local = site.directory()
        (site.backing / "plain").mkdir()
        step("prepare", job, local, site.backing / "plain")
        return show(job, compare_readers(site, JOBS[job], partial(step, "run", job, local)),
                    "squashfuse")


def conda(options: Namespace) -> Samples:
    def job(directory: Path) -> None:
        run(directory / "env/bin/python", "-B", "-I", "-c", CONDA_IMPORT, directory / "env")

    with Site(options) as site:
        (site.backing / "plain").mkdir()
        run("cp", "-a", options.conda.resolve(), site.backing / "plain/env")
        run(site.backing / "plain/env/bin/python", "-I", "-c", CONDA_IMPORT, site.backing)
        return show("conda", compare_readers(site, "env", job), "squashfuse")


def results(options: Namespace) -> Samples:
    """One job writes 1,000 results, and the next reads them all."""
    def both(site: Site, origin: Path, local: Path, packed: bool) -> None:
        for name in "run", "check":
            job = partial(step, name, "results", local)
            in_mount(site, origin, "out", job) if packed else job(origin)

    samples: Samples = {"direct": [], "pack": []}
    for name in list(samples) * options.rounds:
        with Site(options) as site:
            local = site.directory()
            step("prepare", "results", local, site.backing)
            samples[name].append(
                counted(site, partial(both, site, site.origin(), local, name == "pack")))
    return show("results, then read", samples, "direct")


def peak_memory(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def cold(site: Site, origin: Path, job: Job) -> Sample:
    """From before a mount starts until the job has ended."""
    pids = []

    def work() -> None:
        place = site.stagefs("daemon", origin, "--rule", "/data/** pack")
        pids.append(place.pid)
        job(place.path)

    return {**counted(site, work), "memory": float(peak_memory(pids[0]))}


def pack_memory(options: Namespace, *words: object) -> float:
    """Runs `stagefs pack`, and returns its peak of resident memory."""
    pid = os.posix_spawn(options.build / "stagefs", ["stagefs", "pack", *map(str, words)],
                         os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(pid, 0)
    if status:
        raise Failure(f"stagefs pack exited {os.waitstatus_to_exitcode(status)}")
    return float(usage.ru_maxrss * 1024)


def members(options: Namespace) -> Samples:
    """One file out of very many, in directories of 1,000."""
    def job(directory: Path) -> None:
        number = options.members * 2 // 3
        if (directory / f"data/{number // 1000}/{number}").read_text() != str(number):
            raise Failure(f"the file {number} has the wrong bytes")

    with Site(options) as site:
        for number in range(options.members):
            if number % 1000 == 0:
                (site.backing / f"data/{number // 1000}").mkdir(parents=True)
            with open(f"{site.backing}/data/{number // 1000}/{number}", "w") as file:
                file.write(str(number))
        packing = pack_memory(options, "--remove", site.backing / "data")
        origin = site.origin()
        taken = [cold(site, origin, job) for _ in range(options.rounds)]
        in_mount(site, site.backing, "data", lambda top: (top / "data/new").write_text("new"))
        merging = pack_memory(options, site.backing / "data")
        in_mount(site, site.backing, "data", job)
    print_table(["One file out of", "Requests", "Seconds", "Daemon's peak memory, MiB"],
                [[f"{options.members:,}", f"{median(taken, 'total'):,.0f}",
                  f"{median(taken, 'seconds'):.2f}", f"{median(taken, 'memory') / 2**20:.0f}"]])
    print_table(["`stagefs pack`", "Peak memory, MiB"],
                [["Taking in the files", f"{packing / 2**20:.0f}"],
                 ["Merging the packs", f"{merging / 2**20:.0f}"]])
    return {"pack": taken, "packing": [{"memory": packing}], "merging": [{"memory": merging}]}


def many_packs(options: Namespace) -> Samples:
    """Listing a tree in which each file has a pack of its own."""
    def job(count: int, directory: Path) -> None:
        if len(os.listdir(directory / "data")) != count:
            raise Failure(f"the listing does not have {count} files")

    samples: Samples = {}
    with Site(options) as site:
        (site.backing / "data").mkdir()
        writer = site.stagefs("daemon", site.backing, "--rule", "/data/** pack")
        origin, written = site.origin(), 0
        for count in sorted({max(options.packs // part, 1) for part in (4, 2, 1)}):
            for number in range(written, count):
                with open(writer.path / f"data/{number}", "wb", buffering=0) as file:
                    file.write(b"result")
                    os.fsync(file.fileno())
            written = count
            if len(os.listdir(site.backing / "data")) != count:
                raise Failure(f"{count} barriers have not left as many packs")
            samples[str(count)] = [cold(site, origin, partial(job, count))
                                   for _ in range(options.rounds)]
    print_table(["Packs listed", "Requests", "For each pack", "Seconds"],
                [[f"{int(count):,}", f"{median(taken, 'total'):,.0f}",
                  f"{median(taken, 'total') / int(count):.2f}", f"{median(taken, 'seconds'):.2f}"]
                 for count, taken in samples.items()])
    return samples


BENCHMARKS: dict[str, Callable[[Namespace], Samples]] = {
    "results": results, "scan": partial(reader, "scan"), "import": partial(reader, "import"),
    "conda": conda, "members": members, "packs": many_packs}
