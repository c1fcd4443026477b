"""Directory offsets, files without a name, synchronous writes, pipes and sockets."""

import ctypes
import errno
import mmap
import os
import socket
import stat

import pytest

from harness import contents, fails_with, random_bytes

libc = ctypes.CDLL(None)
libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p
libc.telldir.restype = ctypes.c_long
NAME_IN_DIRENT = 19


class Directory:
    def __init__(self, path):
        self.stream = ctypes.c_void_p(libc.opendir(os.fsencode(path)))

    def read(self):
        entry = libc.readdir(self.stream)
        return entry and ctypes.string_at(entry + NAME_IN_DIRENT).decode()

    def rest(self):
        return list(iter(self.read, None))

    def tell(self):
        return libc.telldir(self.stream)

    def seek(self, position):
        libc.seekdir(self.stream, ctypes.c_long(position))


def test_an_offset_keeps_its_place_through_changes(inside):
    inside()
    names = [f"a-rather-long-name-{i:04}" for i in range(0, 4000, 2)]
    for name in names:
        os.mknod(name)
    directory, places = Directory("."), {}
    while name := directory.read():
        places[name] = directory.tell()
    for name in names[10:30] + names[700:705]:
        os.unlink(name)
    added = [f"a-rather-long-name-{i:04}" for i in (3, 1501, 3001)]
    for name in added:
        os.mknod(name)
    now = sorted(os.listdir())
    for name in names[1500], names[100], names[702], names[0], names[1999], names[100]:
        directory.seek(places[name])
        assert directory.rest() == [each for each in now if each > name]
    libc.closedir(directory.stream)


def link_unnamed(fd, name):
    os.link(f"/proc/self/fd/{fd}", name, src_dir_fd=fd, follow_symlinks=True)


def test_a_file_without_a_name_can_be_given_one(inside, origin):
    fs = inside()
    fd = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o640)
    os.write(fd, b"whole")
    assert os.fstat(fd).st_nlink == 0 and os.listdir() == []
    fs.sync()
    assert contents(origin) == {}
    link_unnamed(fd, "out")
    assert os.fstat(fd).st_nlink == 1
    os.write(fd, b" file")
    os.close(fd)
    fs.sync()
    assert contents(origin) == {"out": "whole file"}
    assert stat.S_IMODE((origin / "out").stat().st_mode) == 0o640


def test_one_that_gets_no_name_costs_nothing(mount):
    fs = mount(flush_delay="0")
    fd = os.open(fs, os.O_TMPFILE | os.O_EXCL | os.O_RDWR)
    os.write(fd, b"scratch")
    with fails_with(errno.ENOENT):
        link_unnamed(fd, fs / "out")
    os.close(fd)
    fs.sync()
    assert fs.sent()["changes"] == 0


def test_one_larger_than_the_cache_spills_and_then_gets_its_name(mount, origin):
    fs, data = mount(cache_size="4M", io="daemon"), random_bytes(12 << 20, 1)
    with open(os.open(fs, os.O_TMPFILE | os.O_WRONLY), "wb") as file:
        file.write(data)
        file.flush()
        link_unnamed(file.fileno(), fs / "out")
    fs.sync()
    assert os.listdir(origin) == ["out"] and (origin / "out").read_bytes() == data


@pytest.mark.parametrize("flag", [os.O_SYNC, os.O_DSYNC])
@pytest.mark.parametrize("already_open", [False, True])
def test_a_synchronous_write_is_at_the_origin(mount, origin, flag, already_open):
    fs = mount(flush_delay="1h")
    others = [os.open(fs / "f", os.O_WRONLY | os.O_CREAT) for _ in range(already_open)]
    fd = os.open(fs / "f", os.O_WRONLY | os.O_CREAT | flag)
    for written in "a", "aa":
        os.write(fd, b"a")
        assert (origin / "f").read_text() == written
    for each in fd, *others:
        os.close(each)


@pytest.mark.concurrent
def test_msync_right_after_a_close_is_always_a_barrier(mount, origin):
    fs = mount(flush_delay="1h")
    for i in range(50):
        (fs / str(i)).write_bytes(b"old")
        with open(fs / str(i), "r+b") as file, mmap.mmap(file.fileno(), 0) as shared:
            shared[:] = b"new"
            shared.flush()
            assert (origin / str(i)).read_bytes() == b"new"


@pytest.mark.parametrize("error", [errno.EPERM, errno.EOPNOTSUPP])
def test_pipes_and_sockets_that_the_origin_refuses_stay_local(mount, meter, origin, error):
    fs = mount(origin=meter, flush_delay="1h", ttl="0")
    with meter.refuse("create", "tmp/*", error), socket.socket(socket.AF_UNIX) as server:
        fs.sh("mkdir tmp; mkfifo tmp/pipe; echo x >f")
        server.bind(str(fs / "tmp/socket"))
        server.listen()
        fs.sync()
        assert sorted(os.listdir(fs / "tmp")) == ["pipe", "socket"]
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(fs / "tmp/socket"))
        server.close()
        fs.umount()
    assert contents(origin) == {"tmp": None, "f": "x\n"}
