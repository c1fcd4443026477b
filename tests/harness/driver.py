"""Calls an origin without a mount, through tests/origin_driver.c."""

import contextlib
import errno
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from stat import S_IFDIR, S_IFREG

import pytest

from harness.commands import spawn

WRITE, SYMLINKS, MODES, MTIMES = 1, 2, 16, 32


def escape(text):
    return "".join(chr(byte) if 32 <= byte < 127 and byte != 92 else f"\\x{byte:02x}"
                   for byte in os.fsencode(text))


def unescape(text):
    return os.fsdecode(re.sub(rb"\\x(..)", lambda match: bytes([int(match[1], 16)]), text.encode()))


@contextlib.contextmanager
def fails(code, detail=""):
    """Expects an OSError with this errno (by name), whose text matches `detail`."""
    __tracebackhide__ = True
    with pytest.raises(OSError) as caught:
        yield caught
    assert caught.value.errno == getattr(errno, code), caught.value
    assert re.search(detail, caught.value.strerror), caught.value


class Driver:
    """A failure raises OSError with the origin's detail. A stat is a dictionary. `last` is all
    of the latest answer."""

    def __init__(self, location, inputs="", ca_file="", token_file="", env=None):
        self.log_file = tempfile.TemporaryFile("w+", errors="replace", dir=".")
        program = Path(shutil.which("stagefs")).parent / "tests" / "origin_driver"
        self.process = spawn(program, location, inputs, ca_file, token_file, env=env,
                             stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log_file)
        opened = self.answer()
        self.can, self.name = opened["can"], unescape(opened["name"])

    def answer(self):
        __tracebackhide__ = True
        line = self.process.stdout.readline()
        assert line, f"the driver died with {self.process.wait()}: {self.log()}"
        self.last = json.loads(line)
        if self.last["rc"]:
            raise OSError(-self.last["rc"], unescape(self.last["detail"]))
        return self.last

    def call(self, op, path, **arguments):
        __tracebackhide__ = True
        message = {name: escape(value) if isinstance(value, str) else value
                   for name, value in {"op": op, "path": path, **arguments}.items()}
        print(json.dumps(message), file=self.process.stdin, flush=True)
        return self.answer()

    def close(self):
        self.process.stdin.close()
        assert self.process.wait() == 0, self.log()

    def log(self):
        self.log_file.seek(0)
        return self.log_file.read()

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    def stat(self, path):
        return self.call("stat", path)["st"]

    def readlink(self, path):
        return unescape(self.call("readlink", path)["target"])

    def list(self, path=""):
        """{name: (type, stat or None)}"""
        names = self.call("list", path)["names"]
        found = {unescape(name): (kind, st) for name, kind, st in names}
        assert len(found) == len(names), "a name was listed twice"
        return found

    def read(self, path, offset=0, size=None, version=None):
        version = version or self.stat(path)
        with tempfile.NamedTemporaryFile(dir=".") as file:
            self.call("read", path, file=file.name, version=version, offset=offset,
                      size=version["size"] - offset if size is None else size)
            return file.read()

    def put(self, path, data=b"", replaces=None, mode=S_IFREG | 0o644, **more):
        """`more` may give mtime, target, veto (an errno for `publishing`) and a false size."""
        with tempfile.NamedTemporaryFile(dir=".") as file:
            file.write(data)
            file.flush()
            return self.call("put", path, file=file.name, version=replaces, mode=mode,
                             temporary=os.path.join(os.path.dirname(path), ".stagefs-test"),
                             **{"size": len(data), **more})["st"]

    def mkdir(self, path, mode=0o755):
        return self.call("mkdir", path, mode=S_IFDIR | mode)["st"]

    def rename(self, path, to, kind=S_IFREG, replaces=None):
        return self.call("rename", path, to=to, mode=kind, version=replaces)["st"]

    def remove(self, path, kind=S_IFREG, seen=None):
        self.call("remove", path, mode=kind, version=seen)

    def setattr(self, path, **attributes):
        return self.call("setattr", path, **attributes)["st"]
