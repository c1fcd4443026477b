"""A stand-in for another host: its own mounts, /dev/shm and host name."""

import subprocess
from pathlib import Path

from harness.commands import spawn


class Node:
    """Make nodes before any stagefs mount: a node starts with a copy of the mounts so far."""

    def __init__(self, name):
        self.name = name
        self.holder = spawn(
            "unshare", "--mount", "--uts", "sh", "-ec",
            'mount -t tmpfs tmpfs /dev/shm; hostname "$0"; echo ready; exec sleep infinity', name,
            stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == "ready\n"
        self.pid = self.holder.pid

    def enter(self):
        """The words that run a command on this node."""
        return ["nsenter", f"--target={self.pid}", "--mount", "--uts"]

    def view(self, path):
        """`path` as this node sees it. Absolute symlinks lead back out of the node."""
        return Path(f"/proc/{self.pid}/root{path}")
