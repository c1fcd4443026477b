"""An origin that counts the requests that reach it, and can fail or hold chosen ones."""

import contextlib
import fnmatch
import json
import os
import socket
import threading

from harness.commands import spawn, wait_until
from harness.mount import make_directory, option_words
from harness.sandbox import mount_table
from harness.stalls import stall


class Interference:
    """Applies to matching requests until end(), or the end of a `with` block."""

    def __init__(self, kinds, pattern, verdict):
        self.kinds, self.pattern, self.verdict = kinds.split(), pattern, verdict
        self.seen, self.held = [], []
        self.active, self.lock = True, threading.Lock()

    def take(self, kind, paths, connection):
        with self.lock:
            if not (self.active and (kind in self.kinds or "*" in self.kinds)
                    and any(fnmatch.fnmatchcase(path, self.pattern) for path in paths)):
                return False
            self.seen.append((kind, *paths))
            if self.verdict is None:
                self.held.append(connection)
            else:
                answer(connection, self.verdict)
            return True

    def wait(self, count=1):
        __tracebackhide__ = True
        wait_until(lambda: len(self.seen) >= count, f"{count} of {self.kinds} on {self.pattern}")
        stall()

    def end(self, error=0):
        """Serves the held requests, or fails them with an errno."""
        with self.lock:
            self.active = False
            while self.held:
                answer(self.held.pop(), error)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stall()
        self.end()


def answer(connection, verdict):
    with connection, contextlib.suppress(OSError):
        connection.send(str(verdict).encode())


class Meter:
    """`stagefs meter` over `directory`. Give it to mount(origin=...); look at `directory` itself
    to see the origin without being counted.

    Kinds are those of counts(), "close" and "fsyncdir", separated by spaces; "*" is every kind. A
    pattern is a shell pattern over the path below the origin. Do not touch a mapping of the mount
    while a request is interfered with: the fault would hold the lock that the referee's thread
    needs.
    """

    def __init__(self, directory, point, log, user=None, **options):
        self.directory, self.point = directory, make_directory(point, user)
        self.socket_path = f"{point}.referee"
        self.interferences, self.listener = [], None
        options = {"cache": "0s", "referee": self.socket_path, **options}
        with open(log, "a") as output:
            self.process = spawn("stagefs", "meter", "-f", *([] if user else ["-o", "allow_other"]),
                                 *option_words(options), directory, point,
                                 stdout=output, stderr=output, user=user)
        wait_until(self.serving, "the meter")

    def serving(self):
        assert self.process.poll() is None, f"the meter exited {self.process.returncode}"
        return any(row[0] == str(self.point) for row in mount_table())

    def __fspath__(self):
        return str(self.point)

    __str__ = __fspath__

    def counts(self, since=None):
        """Requests by kind, "total", "changes", "bytes_read" and "bytes_written", less the earlier
        counts `since`."""
        counts = json.loads((self.point / ".meter").read_text())
        counts.update(counts.pop("by_kind"))
        del counts["peak_rate"]
        return {kind: count - (since[kind] if since else 0) for kind, count in counts.items()}

    def refuse(self, kinds, pattern, error):
        """Fails requests with an errno; with its negative, serves them first."""
        return self.interfere(Interference(kinds, pattern, error))

    def hold(self, kinds, pattern="*"):
        """Leaves requests unanswered."""
        return self.interfere(Interference(kinds, pattern, None))

    def watch(self, kinds="*", pattern="*"):
        """Serves requests, and lists them in `.seen` as (kind, path) or (kind, from, to)."""
        return self.interfere(Interference(kinds, pattern, 0))

    def interfere(self, interference):
        self.interferences.insert(0, interference)
        if not self.listener:
            self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self.listener.bind(self.socket_path)
            self.listener.listen(512)
            self.thread = threading.Thread(target=self.referee, daemon=True)
            self.thread.start()
        return interference

    def referee(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self.listener.accept()[0]
                kind, *paths = os.fsdecode(connection.recv(16384))[:-1].split("\0")
                if not any(each.take(kind, paths, connection) for each in self.interferences[:]):
                    answer(connection, 0)

    def close(self):
        for each in self.interferences:
            each.end()
        if self.listener:
            self.listener.shutdown(socket.SHUT_RDWR)
            self.thread.join()
            self.listener.close()
