"""One stagefs mount, driven through the command line as a user would."""

import json
import os
import pwd
import signal
from pathlib import Path

from harness.commands import alive, run, spawn, wait_until
from harness.sandbox import mount_table


def is_mounted(path, node=None, kind="fuse.stagefs"):
    """Asks the mount table, so it never waits for a daemon."""
    return any(row[:2] == (str(path), kind) for row in mount_table(node.pid if node else "self"))


def make_directory(path, user=None):
    if not os.path.lexists(path):
        path.mkdir(parents=True)
    if user:
        account = pwd.getpwnam(user)
        os.chown(path, account.pw_uid, account.pw_gid)
    return path


def option_words(options):
    """{"flush_delay": "1s", "xattrs": True, "ttl": None} is --flush-delay 1s --xattrs."""
    words = []
    for name, value in options.items():
        if value is not None and value is not False:
            words += ["--" + name.replace("_", "-")] + ([] if value is True else [value])
    return words


class Mount:
    """`mount / "name"` is a path in it. Methods that run a command take run()'s options."""

    def __init__(self, origin, point, log, user=None, node=None, **options):
        self.origin, self.point, self.log_file = origin, point, log
        self.user, self.node, self.options = user, node, options
        self.path = node.view(point) if node else point
        self.state = options.get("state")
        self.env = options.pop("env", None)
        self.process = self.pid = None

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    def __str__(self):
        return str(self.point)

    def where(self, **options):
        return {"user": self.user, "node": self.node, **options}

    def start(self, **changes):
        """Mounts, again after kill() or umount(), with the same state and any changed options."""
        self.options.update(changes)
        with open(self.log_file, "a") as log:
            self.process = spawn("stagefs", "mount", "-f", *option_words(self.options), self.origin,
                                 self.point, stdout=log, stderr=log, **self.where(env=self.env))
        self.pid = self.process.pid
        wait_until(self.serving, "the mount")
        return self

    def serving(self):
        assert self.process.poll() is None, f"mount exited {self.process.returncode}: {self.log()}"
        if self.mounted():
            answer = self.stagefs("status", "--json", self.point, status=None)
            return answer.returncode == 0 and json.loads(answer.stdout)["pid"] == self.process.pid

    def mounted(self):
        return is_mounted(self.point, self.node)

    def log(self):
        return Path(self.log_file).read_text(errors="replace")

    def stagefs(self, *arguments, **options):
        __tracebackhide__ = True
        return run("stagefs", *arguments, **self.where(**options))

    def status(self):
        return json.loads(self.stagefs("status", "--json", self.point).stdout)

    def pending(self):
        """Why each unflushed path waits."""
        rows = json.loads(self.stagefs("pending", "--json", self.point).stdout)
        return {row["path"]: row["reason"] for row in rows}

    def sent(self):
        """Requests to the origin so far, in one flat dictionary: by kind, "total", "changes",
        "bytes_read" and "bytes_written"."""
        sent = self.status()["sent"]
        return {**sent.pop("by_kind"), **sent}

    def sync(self, path="", timeout=None, **options):
        __tracebackhide__ = True
        return self.stagefs("sync", *option_words({"timeout": timeout}), self.point / path,
                            **options)

    def prefetch(self, path="", **options):
        return self.stagefs("prefetch", self.point / path, **options)

    def evict(self, path="", **options):
        return self.stagefs("evict", self.point / path, **options)

    def wait_flushed(self):
        """Waits, with no barrier, until nothing is pending."""
        wait_until(lambda: not self.status()["pending"]["entries"], "the background flush")

    def command(self, script, task, cwd, options):
        words = ["stagefs", "exec", "--"] if task else []
        return ([*words, "bash", "-euo", "pipefail", "-c", script],
                self.where(cwd=self.point / cwd, **options))

    def sh(self, script, cwd="", task=False, **options):
        """Runs a bash script in the mount."""
        __tracebackhide__ = True
        words, options = self.command(script, task, cwd, options)
        return run(*words, **options)

    def exec(self, script, **options):
        """Runs a bash script in the mount under `stagefs exec`."""
        __tracebackhide__ = True
        return self.sh(script, task=True, **options)

    def spawn(self, script, cwd="", task=False, **options):
        """Starts a bash script in the mount, under `stagefs exec` if `task`."""
        words, options = self.command(script, task, cwd, options)
        return spawn(*words, **options)

    def kill(self):
        """kill -9. What is left of the mount point is the next mount's to clear."""
        assert alive(self.pid), f"the daemon had died already: {self.log()}"
        os.kill(self.pid, signal.SIGKILL)
        wait_until(lambda: not alive(self.pid), "the daemon's death")
        self.process.wait()

    def freeze(self):
        """SIGSTOP, and a wait until every thread has obeyed."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def umount(self, *arguments, **options):
        __tracebackhide__ = True
        result = self.stagefs("umount", *arguments, self.point, **options)
        if result.returncode == 0:
            self.process.wait()
        return result

    def remount(self, **changes):
        self.umount()
        return self.start(**changes)

    def crashed(self):
        faults = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL
        return self.process and self.process.poll() in [-fault for fault in faults]
