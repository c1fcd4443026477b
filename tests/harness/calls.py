"""System calls that Python's os module lacks."""

import contextlib
import ctypes
import os
import pwd

from harness.sandbox import check, libc, mount

AT_FDCWD = -100
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
KEEP_SIZE, PUNCH_HOLE = 1, 3
MS_NOSUID, MS_NODEV, MS_REMOUNT = 2, 4, 32


def renameat2(old, new, flags):
    check(libc.renameat2(AT_FDCWD, os.fsencode(old), AT_FDCWD, os.fsencode(new), flags), old)


def fallocate(fd, mode, offset, size):
    check(libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size)), "fallocate")


def forget_names(point):
    """Makes the kernel drop the names and inodes of one mount that are not in use."""
    mount("none", point, flags=MS_REMOUNT | MS_NOSUID | MS_NODEV)


@contextlib.contextmanager
def file_access_as(user):
    """This thread meets files as `user` does (None: as root)."""
    account = pwd.getpwnam(user or "root")
    libc.setfsgid(account.pw_gid)
    libc.setfsuid(account.pw_uid)
    try:
        yield
    finally:
        libc.setfsuid(0)
        libc.setfsgid(0)
