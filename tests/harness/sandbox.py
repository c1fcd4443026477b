"""Each test's own mount namespace, and the watchdog that lets nothing outlive it.

The watchdog is a process, not a thread: a test that hangs in a page fault on a dead mount holds
the interpreter's lock, and one that is killed runs no teardown.
"""

import contextlib
import ctypes
import os
import select
import signal
import stat
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness.commands import alive

CLONE_FS, CLONE_NEWNS = 0x200, 0x20000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
PR_SET_CHILD_SUBREAPER = 36
FUSE_CONNECTIONS = "/sys/fs/fuse/connections"
TOOLS = Path("/opt/stagefs-tools")
SANITIZERS = {
    "ASAN": "",
    "LSAN": ":print_suppressions=0:suppressions={top}/leaks",
    "UBSAN": ":print_stacktrace=1",
    "TSAN": ":second_deadlock_stack=1:atexit_sleep_ms=0",
}

# libfuse never frees what belongs to a handle whose release the unmount has cut off.
# 3.10 also loses a path when a rename or link in the meter has to queue for its second lock.
FOREIGN_LEAKS = "leak:fuse_lib_opendir\nleak:locks_insert\nleak:try_get_path\n"

libc = ctypes.CDLL(None, use_errno=True)


class OutOfTime(BaseException):
    """Not an Exception, so that neither a test nor Hypothesis catches it and goes on."""


def check(result, what):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))


def mount(source, target, kind="", flags=0, options=""):
    check(libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(),
                     ctypes.c_ulong(flags), options.encode()), target)


def mount_table(pid="self"):
    """[(mount point, type, device minor)] as a process sees it."""
    rows = []
    for line in Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = os.fsdecode(fields[4].decode("unicode_escape").encode("latin-1"))
        rows.append((point, fields[fields.index(b"-") + 1].decode(), int(fields[2].split(b":")[1])))
    return rows


def fuse_connections(pid):
    try:
        return {minor for _, kind, minor in mount_table(pid) if kind.split(".")[0] == "fuse"}
    except OSError:
        return set()


def children(pid):
    found = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                found.update(map(int, file.read().split()))
    return found


def namespace(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/mnt")


class Sandbox:
    """`work` is the test's directory, on a tmpfs that ends with the namespace."""

    def __init__(self, build, limit):
        self.limit = limit
        self.runner = os.getpid()
        # Daemons that detach stay our descendants, which is how they are told from strangers.
        check(libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")
        self.older_children = children(self.runner)
        self.older_connections = fuse_connections("self")
        self.environment, self.directory = dict(os.environ), os.getcwd()
        self.umask = os.umask(0o022)
        self.outside = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self.top = Path(tempfile.mkdtemp(prefix="sfs", dir="/tmp"))
        self.work, self.logs, self.build = (self.top / name for name in ("w", "logs", "build"))

        check(libc.unshare(CLONE_NEWNS), "unshare")
        mount("none", "/", flags=MS_REC | MS_PRIVATE)
        self.furnish(build)
        self.set_environment()
        os.chdir(self.work)
        self.start_watchdog()

    def furnish(self, build):
        mount("tmpfs", self.top, "tmpfs", options="mode=755")
        for directory in self.work, self.logs, self.build:
            directory.mkdir()
            directory.chmod(0o777)
        # An ordinary user may be unable to reach the build, or /dev/fuse, where they are.
        mount(build, self.build, flags=MS_BIND)
        os.mknod(self.top / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
        os.chmod(self.top / "fuse", 0o666)
        mount(self.top / "fuse", "/dev/fuse", flags=MS_BIND)
        mount("tmpfs", "/dev/shm", "tmpfs")
        if not os.path.ismount(FUSE_CONNECTIONS):
            mount("fusectl", FUSE_CONNECTIONS, "fusectl")

    def set_environment(self):
        for name in list(os.environ):
            if name.startswith(("STAGEFS_", "XDG_", "AWS_")) or name.lower().endswith("_proxy"):
                del os.environ[name]
        os.environ["PATH"] = ":".join(map(str, [self.build, os.environ["PATH"], "/usr/sbin:/sbin",
                                                *sorted(TOOLS.glob("*/bin"))]))
        os.environ["HOME"] = str(self.work)
        os.environ["LC_ALL"] = "C.UTF-8"
        (self.top / "leaks").write_text(FOREIGN_LEAKS)
        for name, options in SANITIZERS.items():
            os.environ[f"{name}_OPTIONS"] = (
                f"log_path={self.logs}/sanitizer{options.format(top=self.top)}:"
                + os.environ.get(f"{name}_OPTIONS", ""))

    def start_watchdog(self):
        self.alarm = signal.signal(signal.SIGALRM, self.out_of_time)
        reader, self.leash = os.pipe()
        self.watchdog = os.fork()
        if self.watchdog:
            os.close(reader)
            return
        try:
            os.setsid()
            os.close(self.leash)
            patience = self.limit
            while not select.select([reader], [], [], patience)[0]:
                self.describe_processes()
                os.kill(self.runner, signal.SIGALRM)
                self.end_processes()
                patience = 10
            self.end_processes()
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(0)

    def out_of_time(self, *_):
        raise OutOfTime(f"the test ran for more than {self.limit} s")

    def processes(self):
        """What the test started: the runner's new descendants or, once the runner is gone, all
        that is left in the namespace, which nothing else has ever been in."""
        if os.getppid() == self.runner:
            todo = children(self.runner) - self.older_children
        else:
            ours = namespace("self")
            todo = {int(name) for name in os.listdir("/proc")
                    if name.isdigit() and namespace(name) == ours}
        found = set()
        while todo:
            found |= todo
            todo = set().union(*map(children, todo)) - found
        return {pid for pid in found - {os.getpid()} if alive(pid)}

    def describe_processes(self):
        with open(self.logs / "processes at the time limit", "a") as log:
            for pid in sorted(self.processes()):
                with contextlib.suppress(OSError):
                    waits = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/wchan")]
                    print(pid, Path(f"/proc/{pid}/comm").read_text().strip(), *waits, file=log)

    def end_processes(self):
        for _ in range(1000):
            pids = self.processes()
            # A call that a daemon has read ignores SIGKILL until its connection is aborted.
            connections = set().union(*map(fuse_connections, pids | {"self"}))
            for connection in connections - self.older_connections:
                with contextlib.suppress(OSError):
                    Path(FUSE_CONNECTIONS, str(connection), "abort").write_text("1")
            if not pids:
                return
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)

    def read_logs(self):
        return {path.name: path.read_text(errors="replace") for path in sorted(self.logs.iterdir())
                if path.stat().st_size}

    def close(self):
        """Ends what the test left running, leaves the namespace, and returns the logs."""
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        # Read first: a process that is killed during its leak check complains of that.
        logs = self.read_logs()
        os.write(self.leash, b".")
        os.close(self.leash)
        os.waitpid(self.watchdog, 0)
        for pid in children(self.runner) - self.older_children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)

        # setns refuses a thread that shares its directories with one that the test left behind.
        check(libc.unshare(CLONE_FS), "unshare")
        check(libc.setns(self.outside, CLONE_NEWNS), "setns")
        os.close(self.outside)
        os.chdir(self.directory)
        os.umask(self.umask)
        os.environ.clear()
        os.environ.update(self.environment)
        signal.signal(signal.SIGALRM, self.alarm)
        self.top.rmdir()
        return logs
