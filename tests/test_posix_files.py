"""Promise 1, for the bytes of files."""

import errno
import fcntl
import itertools
import mmap
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import USER, fails_with, populate, random_bytes, run, sh, wait_until
from harness.calls import KEEP_SIZE, PUNCH_HOLE, fallocate

MIB = 1 << 20
DATA = random_bytes(3 * MIB + 123)
FILE = Path("file")


@pytest.fixture(params=["unflushed", "flushed", "unfetched"])
def mounted(request, inside, origin):
    """A mount, the current directory, in which FILE holds DATA."""
    if request.param == "unfetched":
        (origin / FILE).write_bytes(DATA)
        return inside()
    made = inside()
    FILE.write_bytes(DATA)
    if request.param == "flushed":
        made.sync()
    return made


def opened(mode="r+b", path=FILE):
    return open(path, mode, buffering=0)


def patched(data, offset, patch):
    return data[:offset].ljust(offset, b"\0") + patch + data[offset + len(patch):]


def assert_holds(expected, path=FILE):
    __tracebackhide__ = True
    data = path.read_bytes()
    assert len(data) == len(expected) == path.stat().st_size
    if data != expected:
        first = next(at for at, (ours, theirs) in enumerate(zip(data, expected)) if ours != theirs)
        raise AssertionError(f"{path} is wrong from byte {first}")


def test_writes_land_where_they_are_aimed(mounted):
    expected = DATA
    with opened() as file:
        for offset, size in (5, 3), (MIB - 1, 2), (len(DATA) - 2, 9), (5 * MIB, 1), (4090, 99_999):
            patch = random_bytes(size, offset)
            assert os.pwrite(file.fileno(), patch, offset) == size
            expected = patched(expected, offset, patch)
            assert os.fstat(file.fileno()).st_size == len(expected)
        assert os.pread(file.fileno(), 10, len(expected)) == b""
    assert_holds(expected)


def test_bytes_that_were_cut_off_do_not_return(mounted):
    os.truncate(FILE, MIB + 5)
    with opened() as file:
        file.truncate(4 * MIB)
    assert_holds(DATA[:MIB + 5].ljust(4 * MIB, b"\0"))


def test_o_trunc_shows_through_an_older_handle(mounted):
    with opened("rb") as reader:
        assert reader.read(4) == DATA[:4]
        FILE.write_bytes(b"shorter")
        assert reader.read() == b"ter"


def test_o_append_follows_other_handles(mounted):
    with opened("ab") as first, opened("ab") as second, opened() as third:
        first.write(b"1")
        second.write(b"2")
        os.pwrite(third.fileno(), b"3", len(DATA) + 2)
        first.seek(0)
        first.write(b"4")
    assert_holds(DATA + b"1234")


def test_o_append_can_be_switched_off(mounted):
    if mounted.status()["io"] == "passthrough":
        pytest.skip("the kernel does not hand F_SETFL on to a passthrough handle's body")
    with opened("ab") as file:
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
        os.pwrite(file.fileno(), b"start", 0)
    assert_holds(patched(DATA, 0, b"start"))


@pytest.mark.parametrize("removal", ["rm file", "echo new >new; mv new file"])
def test_an_unlinked_file_lives_while_it_is_open(mounted, removal):
    with opened() as file:
        sh(removal)
        mounted.sync()
        assert os.listdir() == ([] if removal == "rm file" else ["file"])
        assert os.fstat(file.fileno()).st_nlink == 0
        os.pwrite(file.fileno(), b"still", 7)
        os.fchmod(file.fileno(), 0o600)
        os.fsync(file.fileno())
        mounted.evict()
        assert_holds(patched(DATA, 7, b"still"), Path(f"/proc/self/fd/{file.fileno()}"))


def test_an_unlinked_file_can_still_be_read(mounted):
    with opened("rb") as file:
        FILE.unlink()
        mounted.sync()
        assert file.read() == DATA


def test_a_handle_follows_its_file_through_renames(mounted):
    with opened("ab") as file:
        sh("mkdir d; mv file d/moved")
        mounted.sync()
        sh("mv d e")
        file.write(b"end")
    assert_holds(DATA + b"end", Path("e/moved"))


def test_mappings_and_calls_see_each_other(mounted):
    with opened() as file, mmap.mmap(file.fileno(), 0) as shared:
        with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as private:
            private[:4] = b"mine"
        assert shared[-100:] == DATA[-100:]
        shared[MIB:MIB + 6] = b"stored"
        os.pwrite(file.fileno(), b"written", 10)
        assert shared[10:17] == b"written"
        with opened("rb") as reader:
            assert os.pread(reader.fileno(), 6, MIB) == b"stored"
    assert_holds(patched(patched(DATA, MIB, b"stored"), 10, b"written"))


def test_msync_reaches_the_origin(mounted, origin):
    with opened() as file, mmap.mmap(file.fileno(), 0) as shared:
        for word in b"first", b"again":
            shared[100:105] = word
            shared.flush()
            assert_holds(patched(DATA, 100, word), origin / FILE)


def test_msync_reaches_the_origin_when_an_earlier_close_comes_late(inside, origin):
    def arrives():
        path = Path(f"file{next(attempts)}")
        with opened("wb", path) as earlier:
            earlier.write(b"old")
            closer = threading.Timer(0.01, earlier.close)
            closer.start()
            with opened(path=path) as file, mmap.mmap(file.fileno(), 0) as shared:
                closer.join()
                shared[:] = b"new"
                shared.flush()
                return (origin / path).exists() and (origin / path).read_bytes() == b"new"

    inside()
    attempts = itertools.count()
    # On a busy machine one close may come before the open, or after the grace.
    wait_until(lambda: all(arrives() for _ in range(4)), "four arrivals in a row")


def test_stores_after_the_last_close_are_kept(mounted, origin):
    run("/usr/bin/python3", "-c", """if True:
        import ctypes, os, subprocess
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        fd = os.open("file", os.O_RDWR)
        address = libc.mmap(None, ctypes.c_size_t(4096), 3, 1, fd, ctypes.c_long(0))
        os.close(fd)
        ctypes.memmove(address, b"early", 5)
        subprocess.run(["stagefs", "sync", "."], check=True)
        ctypes.memmove(address + 5, b"late", 4)""")
    mounted.sync()
    assert_holds(patched(DATA, 0, b"earlylate"), origin / FILE)


def test_locks_hold_within_the_node(inside):
    def can(call):
        script = f"import fcntl; f = open('twin', 'r+'); fcntl.{call}"
        return run("/usr/bin/python3", "-Sc", script, status=None).returncode == 0

    inside()
    sh("touch file; ln file twin")
    with opened() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        fcntl.lockf(file, fcntl.LOCK_EX, 10, 0)
        assert can("flock(f, fcntl.LOCK_SH | fcntl.LOCK_NB)")
        assert not can("flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)")
        assert can("lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 10)")
        assert not can("lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 5)")
    assert can("flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)")
    assert can("lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB)")


@pytest.mark.concurrent
def test_a_lock_guards_a_counter(inside):
    inside(flush_delay="0s")
    sh("""echo 0 >count
          for worker in 1 2 3 4; do
              for turn in {1..25}; do (flock 9; echo $(($(<count) + 1)) >count) 9>lock; done &
          done
          wait""")
    assert Path("count").read_text() == "100\n"


def test_programs_run(inside, origin):
    shutil.copy(shutil.which("cat"), origin / "fetched")
    inside()
    assert sh("""printf '#!/bin/sh\\necho script\\n' >script; chmod +x script; ./script >out
                 ./fetched out; cp fetched copied; ./copied out""").stdout == "script\n" * 2


def test_fallocate(mounted):
    with opened() as file:
        fallocate(file.fileno(), 0, 0, MIB)
        fallocate(file.fileno(), KEEP_SIZE, 0, 8 * MIB)
        assert os.fstat(file.fileno()).st_size == len(DATA)
        fallocate(file.fileno(), 0, 3 * MIB, MIB)
        fallocate(file.fileno(), PUNCH_HOLE, 1000, MIB)
    assert_holds(patched(DATA, 1000, bytes(MIB)).ljust(4 * MIB, b"\0"))


def test_copy_file_range(mounted):
    copy = Path("copy")
    with opened() as source, opened("wb", copy) as target:
        done = 0
        while more := os.copy_file_range(source.fileno(), target.fileno(), 8 * MIB, 7 + done,
                                         100 + done):
            done += more
        assert os.copy_file_range(source.fileno(), source.fileno(), 50, 2 * MIB, 0) == 50
    assert_holds(bytes(100) + DATA[7:], copy)
    assert_holds(patched(DATA, 0, DATA[2 * MIB:2 * MIB + 50]))


def test_sendfile_and_cp(mounted, work):
    shutil.copyfile(FILE, work / "out")
    shutil.copyfile(work / "out", "back")
    sh("cp --sparse=always back again")
    assert_holds(DATA, Path("again"))


def test_bytes_that_are_not_fetched_are_no_hole(mounted):
    with opened("rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_HOLE) == len(DATA)
        assert os.lseek(file.fileno(), 2 * MIB, os.SEEK_DATA) == 2 * MIB
        assert os.fstat(file.fileno()).st_blocks * 512 >= len(DATA)


def test_a_sparse_file_stays_sparse(mount, origin):
    mounted, far = mount(cache_size="16M"), 5 << 30
    with opened("w+b", mounted / "sparse") as file:
        os.pwrite(file.fileno(), b"start", 0)
        os.pwrite(file.fileno(), b"far", far)
        file.truncate(2 * far)
        hole = os.lseek(file.fileno(), 0, os.SEEK_HOLE)
        assert 5 <= hole <= 2 * MIB
        assert os.lseek(file.fileno(), hole, os.SEEK_DATA) == far
        with fails_with(errno.ENXIO):
            os.lseek(file.fileno(), far + 2 * MIB, os.SEEK_DATA)
        assert os.fstat(file.fileno()).st_blocks * 512 <= 4 * MIB
    mounted.sync()
    mounted.evict()
    assert (origin / "sparse").stat().st_blocks * 512 <= 4 * MIB
    for path in origin / "sparse", mounted / "sparse":
        assert path.stat().st_size == 2 * far
        with opened("rb", path) as file:
            assert os.pread(file.fileno(), 5, far - 1) == b"\0far\0"


def test_o_direct(mounted):
    sh("dd if=file of=copy bs=1M iflag=direct; dd if=file of=copy bs=4k count=1 seek=1 "
       "oflag=direct conv=notrunc")
    assert_holds(patched(DATA, 4096, DATA[:4096]), Path("copy"))


def test_a_new_file_without_permissions_can_be_written(mount, origin):
    mounted = mount(user=USER)
    mounted.sh("umask 777; exec 3>file; echo kept >&3; exec 3>&-; stagefs sync .")
    assert (origin / FILE).read_text() == "kept\n"
    assert (origin / FILE).stat().st_mode & 0o777 == 0


@pytest.mark.concurrent
def test_threads_write_one_file_while_it_is_fetched_and_flushed(inside, origin):
    populate(origin, {FILE: DATA})
    mounted = inside(flush_delay="0s")
    patches = {offset: random_bytes(5000, offset) for offset in range(11, len(DATA) - 5000, 40_000)}

    def write(offset):
        with opened() as file:
            os.pwrite(file.fileno(), patches[offset], offset)
            assert os.pread(file.fileno(), 6000, offset) == (
                patches[offset] + DATA[offset + 5000:offset + 6000])
        if offset % 7 == 0:
            mounted.sync()
            mounted.evict()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, patches))
    expected = DATA
    for offset, patch in patches.items():
        expected = patched(expected, offset, patch)
    assert_holds(expected)
