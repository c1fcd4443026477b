"""The operations of the model test, on one directory."""

import contextlib
import errno
import mmap
import os
import stat
import zlib

from harness.calls import fallocate, renameat2
from harness.tree import random_bytes

OPEN_FLAGS = {
    "read": os.O_RDONLY,
    "update": os.O_RDWR,
    "create": os.O_RDWR | os.O_CREAT,
    "replace": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "append": os.O_RDWR | os.O_CREAT | os.O_APPEND,
    "exclusive": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}


def digest(data):
    return len(data), zlib.crc32(data)


def facts(st):
    """What two filesystems must agree on."""
    directory = stat.S_ISDIR(st.st_mode)
    return stat.filemode(st.st_mode), st.st_uid, directory or (st.st_size, st.st_nlink)


class Side:
    """A `file` is a path below the top, or the number of a handle that open() has filled."""

    def __init__(self, top):
        self.top, self.handles = top, {}

    def outcome(self, operation, *arguments):
        try:
            return getattr(self, operation)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]

    def descriptor(self, path, how):
        return os.open(self.top / path, OPEN_FLAGS[how] | os.O_NONBLOCK, 0o644)

    @contextlib.contextmanager
    def opened(self, file, how="update"):
        if isinstance(file, int):
            yield self.handles.get(file, -1)
            return
        fd = self.descriptor(file, how)
        try:
            yield fd
        finally:
            os.close(fd)

    def open(self, handle, path, how):
        self.close(handle)
        self.handles[handle] = self.descriptor(path, how)

    def close(self, handle):
        if handle in self.handles:
            os.close(self.handles.pop(handle))

    def abandon_handles(self):
        for handle in list(self.handles):
            with contextlib.suppress(OSError):
                self.close(handle)

    def write(self, file, how, offset, size, seed):
        with self.opened(file, how) as fd:
            return os.pwrite(fd, random_bytes(size, seed), offset)

    def read(self, file, offset, size):
        with self.opened(file, "read") as fd:
            return digest(os.pread(fd, size, offset))

    def truncate(self, file, size):
        if isinstance(file, int):
            file = self.handles.get(file, -1)
        else:
            file = self.top / file
        os.truncate(file, size)

    def allocate(self, file, mode, offset, size):
        with self.opened(file) as fd:
            fallocate(fd, mode, offset, size)

    def store(self, file, offset, size, seed):
        """Writes through a shared mapping, within the file's size."""
        with self.opened(file) as fd:
            st = os.fstat(fd)
            if stat.S_ISREG(st.st_mode) and st.st_size:
                with mmap.mmap(fd, st.st_size) as mapping:
                    offset %= st.st_size
                    size = min(size, st.st_size - offset)
                    mapping[offset:offset + size] = random_bytes(size, seed)

    def copy(self, source, file, start, offset, size):
        with self.opened(source, "read") as reader, self.opened(file, "create") as writer:
            done = 0
            if not os.path.sameopenfile(reader, writer):
                while done < size and (more := os.copy_file_range(
                        reader, writer, size - done, start + done, offset + done)):
                    done += more
            return done

    def fsync(self, file):
        with self.opened(file, "read") as fd:
            os.fsync(fd)

    def stat(self, file):
        if isinstance(file, int):
            return facts(os.fstat(self.handles.get(file, -1)))
        return facts(os.lstat(self.top / file))

    def list(self, path):
        with os.scandir(self.top / path) as entries:
            return sorted((entry.name, entry.is_dir(follow_symlinks=False), entry.is_symlink())
                          for entry in entries)

    def mkdir(self, path):
        os.mkdir(self.top / path)

    def mkfifo(self, path):
        os.mkfifo(self.top / path)

    def symlink(self, target, path):
        os.symlink(target, self.top / path)

    def readlink(self, path):
        return os.readlink(self.top / path)

    def link(self, old, new):
        os.link(self.top / old, self.top / new, follow_symlinks=False)

    def rename(self, old, new, flags=0):
        renameat2(self.top / old, self.top / new, flags)

    def unlink(self, path):
        os.unlink(self.top / path)

    def rmdir(self, path):
        os.rmdir(self.top / path)

    def remove(self, path):
        """rm -r, in an order that does not depend on the filesystem."""
        if not stat.S_ISDIR(os.lstat(self.top / path).st_mode):
            return self.unlink(path)
        for name in sorted(os.listdir(self.top / path)):
            self.remove(f"{path}/{name}")
        self.rmdir(path)

    def chmod(self, path, mode):
        search = 0o100 if (self.top / path).is_dir() else 0
        os.chmod(self.top / path, mode | search)

    def chown(self, path, owner):
        os.chown(self.top / path, owner, owner, follow_symlinks=False)

    def utime(self, path, mtime):
        os.utime(self.top / path, ns=(mtime, mtime))

    def setxattr(self, path, name, value):
        if value is None:
            os.removexattr(self.top / path, name)
        else:
            os.setxattr(self.top / path, name, value)

    def xattrs(self, path):
        return {name: os.getxattr(self.top / path, name) for name in os.listxattr(self.top / path)}
