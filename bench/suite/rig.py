"""The benchmarks' options, and the namespaces that hold their mounts and processes."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

SOURCE = Path(__file__).resolve().parents[2]
TOP = Path("/dev/shm")  # a new one, in the benchmark's own mount namespace
INSIDE = "BENCH_IN_NAMESPACE"


class Failure(Exception):
    """A measurement could not be taken, or the work left a wrong result."""


def program(text: str) -> str:
    found = shutil.which(text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(found)


def build(text: str) -> Path:
    if not Path(text, "stagefs").exists():
        raise argparse.ArgumentTypeError(f"there is no stagefs in {text}; build it first")
    return Path(text).resolve()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give a number from 1 up")
    return int(text)


def parser(about: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=about,
                                   formatter_class=argparse.RawDescriptionHelpFormatter)
    add = made.add_argument
    add("--build", type=build, default=str(SOURCE / "build"), metavar="DIR",
        help="the build directory (build)")
    add("--passthrough-build", type=build, metavar="DIR",
        help="a build against libfuse 3.17 or newer, to measure --io passthrough too")
    add("--origin", type=program, metavar="PROGRAM",
        help="serves the origin in place of 'stagefs meter'; see docs/performance.md")
    add("--storm", type=program, metavar="PROGRAM",
        help="is run as PROGRAM RUN_DIR TASKS WORKERS in place of the built-in storm")
    add("--latency", type=int, default=1000, metavar="US", help="of each origin request (1000)")
    add("--workers", type=positive, default=8, metavar="N", help="tasks at once (8)")
    add("--rounds", type=positive, default=3, metavar="N", help="a figure is their median (3)")
    add("--json", type=Path, metavar="FILE", help="save every sample")
    return made


def run(*command: object, **options: Any) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True,
                          errors="replace", **options)
    if done.returncode:
        raise Failure(f"{' '.join(words)} exited {done.returncode}: {done.stderr.strip()[-2000:]}")
    return str(done.stdout)


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited a minute for {what}")
        time.sleep(0.01)


def warm_memory(tmpfs: Path, size: int) -> None:
    """A virtual machine gives free memory back to its host, and the next use of it is slow."""
    with tempfile.TemporaryFile(dir=tmpfs) as file:
        os.posix_fallocate(file.fileno(), 0, size)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}), "
            f"Linux {platform.release()}")


def enter(options: argparse.Namespace) -> None:
    """Starts the script again as the first process of new namespaces: all ends when it does."""
    if os.geteuid():
        sys.exit("the benchmarks make mounts and namespaces of their own: run as root")
    if not os.environ.pop(INSIDE, None):
        os.execvpe("unshare", ["unshare", "--mount", "--propagation=private", "--pid",
                               "--kill-child", "--mount-proc", sys.executable, "-B", *sys.argv],
                   {**os.environ, INSIDE: "1"})
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    run("mount", "-t", "tmpfs", "tmpfs", TOP)
    (TOP / "empty").touch()
    os.environ["STAGEFS_CONFIG"] = str(TOP / "empty")
    options.storm = options.storm or options.build / "bench" / "storm"
    options.modes = ["daemon", "passthrough"] if options.passthrough_build else ["daemon"]


def save(options: argparse.Namespace, samples: dict[str, Any]) -> None:
    if options.json:
        document = {"format": "stagefs-samples", "version": 1, "machine": machine(),
                    "options": vars(options), "samples": samples}
        options.json.write_text(json.dumps(document, indent=1, default=str) + "\n")


def print_table(head: list[str], rows: list[list[str]]) -> None:
    for row in head, ["---"] * len(head), *rows:
        print("| " + " | ".join(row) + " |")
    print(flush=True)
