"""Faults of the origin and of the node, for the reliability tests."""

import os
import stat
from pathlib import Path

from harness.commands import run
from harness.meter import Interference, answer
from harness.mount import make_directory

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CHANGES = "mkdir rmdir create symlink link rename unlink setattr write fsync close"


class AtCalls(Interference):
    """Numbers the requests of some kinds from 0, and answers those in `numbers` with `verdict`
    (as Meter.refuse does; 0 serves them), after calling `before`. Give it to Meter.interfere."""

    def __init__(self, kinds, numbers, verdict, before=lambda: None):
        super().__init__(kinds, "*", verdict)
        self.numbers, self.before, self.count = numbers, before, 0

    def take(self, kind, paths, connection):
        with self.lock:
            if not (self.active and (kind in self.kinds or "*" in self.kinds)):
                return False
            self.count += 1
            if self.count - 1 not in self.numbers:
                return False
            self.seen.append((kind, *paths))
            self.before()
            answer(connection, self.verdict)
            return True


def kill_in_flush(mounted, meter, kind, number=0, error=0):
    """Kills the daemon at that request of a sync. The request is then served, or fails."""
    with meter.interfere(AtCalls(kind, [number], error, before=mounted.process.kill)) as killer:
        mounted.sync(status=None)
        assert killer.seen, f"the sync has no {kind} number {number}"
        mounted.process.wait()


def small_tmpfs(path, size):
    run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", make_directory(path))
    return path


def preload(library):
    """The variables that add a library to a program, also to one built with a sanitizer."""
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0"}


def late(directory, function, parameters, condition, seconds):
    """Builds a library for LD_PRELOAD that sleeps before the calls of a C function for which
    `condition` holds, so that a narrow race is lost every time."""
    return preceded(directory, function, parameters, f"if ({condition}) sleep({seconds});")


def paused(directory, function, parameters, flag):
    """Builds a library for LD_PRELOAD with which the first call of a C function, in any process,
    makes the file `flag`, and waits until it has been removed."""
    return preceded(directory, function, parameters, f"""
        if (!symlink(".", "{flag}.once"))
            for (close(creat("{flag}", 0600)); !access("{flag}", F_OK);)
                poll(NULL, 0, 1);""")


def preceded(directory, function, parameters, code):
    names = ", ".join(each.split()[-1].lstrip("*") for each in parameters.split(","))
    library = directory / f"late-{function}.so"
    run("cc", "-w", "-shared", "-fPIC", "-o", library, "-x", "c", "-", input=f"""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <fcntl.h>
        #include <poll.h>
        #include <string.h>
        #include <unistd.h>
        long replacement({parameters}) __asm__("{function}");
        long replacement({parameters}) {{
            {code}
            return ((long (*)({parameters}))dlsym(RTLD_NEXT, "{function}"))({names});
        }}""")
    return library


def lagging(directory, seconds):
    """Builds lag.c, with pauses of up to `seconds`, and returns the library."""
    library = directory / "lag.so"
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-DLONGEST={round(seconds * 1e6)}",
        "-o", library, Path(__file__).with_name("lag.c"))
    return library


def bytes_used(top):
    """What the files below a directory occupy, while they come and go."""
    total = 0
    for parent, _, names in os.walk(top):
        for name in names:
            try:
                total += os.lstat(Path(parent, name)).st_blocks * 512
            except FileNotFoundError:
                pass
    return total


def published(top):
    """{path: bytes} of the regular files below a directory, without hidden ones."""
    found = {}
    for parent, directories, names in os.walk(top):
        directories[:] = [name for name in directories if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if stat.S_ISREG(path.lstat().st_mode):
                found[str(path.relative_to(top))] = path.read_bytes()
    return found
