"""What an open handle sees when its file changes at the origin."""

import errno
import fcntl
import mmap
import os
import subprocess

import pytest

from harness import fails_with, next_tick, populate, random_bytes, wait_until

SIZE = 6 << 20
DATA = random_bytes(SIZE, 1)


def touch(path):
    next_tick()
    os.utime(path)


def replace(path):
    path.with_name("next").write_bytes(bytes(SIZE))
    path.with_name("next").rename(path)


def append(path, data=b"more"):
    with open(path, "ab") as file:
        file.write(data)


def overwrite(path, offset):
    next_tick()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"changed")


HARMLESS = {
    "touched": touch,
    "grown": append,
    "replaced": replace,
    "removed": os.unlink,
    "renamed": lambda path: path.rename(path.with_name("other")),
    "directory-renamed": lambda path: path.parent.rename(path.parent.with_name("other")),
}


@pytest.mark.parametrize("noticed", [False, True])
@pytest.mark.parametrize("change", HARMLESS)
def test_a_reader_keeps_its_file(mount, origin, change, noticed):
    populate(origin, {"d/f": DATA})
    fs = mount(ttl="0" if noticed else "1h")
    with open(fs / "d/f", "rb", buffering=0) as file:
        start = file.read(100)
        HARMLESS[change](origin / "d/f")
        os.path.exists(fs / "d/f")
        assert (start + file.readall())[:SIZE] == DATA


@pytest.mark.parametrize("change", ["touched", "replaced", "directory-renamed"])
def test_a_mapping_gets_no_sigbus(mount, origin, change):
    populate(origin, {"d/f": DATA})
    fs = mount(ttl="0")
    with open(fs / "d/f", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert mapping[:10] == DATA[:10]
    HARMLESS[change](origin / "d/f")
    child = os.fork()
    if not child:
        os._exit(mapping[-10:] != DATA[-10:])
    assert os.waitpid(child, 0)[1] == 0
    mapping.close()


def test_a_second_open_of_a_partly_cached_file_keeps_it_too(mount, origin):
    populate(origin, {"f": DATA})
    fs = mount(ttl="1h")
    fs.sh("head -c 1 f >/dev/null")
    wait_until(lambda: not fs.status()["open_files"], "the close")
    with open(fs / "f", "rb") as file:
        replace(origin / "f")
        assert file.read() == DATA


def test_a_replaced_file_is_kept_where_fstat_goes_by_name(mount, meter, origin):
    populate(origin, {"f": DATA})
    fs = mount(origin=meter, ttl="0")
    with open(fs / "f", "rb") as file:
        replace(origin / "f")
        assert (fs / "f").read_bytes() == bytes(SIZE)
        assert file.read() == DATA


@pytest.mark.parametrize("also", [lambda path: None, append], ids=["alone", "and-grown"])
def test_a_change_in_what_was_read_is_never_mixed_in(mount, origin, also):
    populate(origin, {"f": DATA})
    fs = mount(ttl="1h")
    with open(fs / "f", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 10, SIZE // 2) == DATA[SIZE // 2:][:10]
        overwrite(origin / "f", SIZE // 2)
        also(origin / "f")
        with fails_with(errno.ESTALE):
            os.pread(file.fileno(), 10, SIZE - 10)
    assert (fs / "f").read_bytes() == (origin / "f").read_bytes()


def test_a_change_in_what_was_not_read_gives_the_new_version_whole(mount, origin):
    populate(origin, {"f": DATA})
    fs = mount(ttl="1h")
    with open(fs / "f", "rb", buffering=0) as file:
        start = file.read(100)
        overwrite(origin / "f", SIZE - 100)
        assert start + file.readall() == (origin / "f").read_bytes()


@pytest.mark.parametrize("size", [0, 4, 2 << 20])
def test_tail_follows_what_another_host_appends(mount, origin, size):
    populate(origin, {"job.out": b"\n" * size})
    fs = mount(ttl="50ms")
    fs.sh("cat job.out >/dev/null")
    tail = fs.spawn(f"exec tail -s 0.02 ---disable-inotify -c +{size + 1} -f job.out",
                    stdout=subprocess.PIPE)
    wait_until(lambda: os.path.exists(f"/proc/{tail.pid}/fd/3"), "tail's open")
    for line in "one\n", "two\n":
        append(origin / "job.out", line.encode())
        assert tail.stdout.readline() == line
    tail.kill()
    tail.communicate()


@pytest.mark.concurrent
def test_a_file_that_never_stops_growing_can_be_read(mount, origin):
    populate(origin, {"f": DATA})
    fs = mount(ttl="0")
    writer = fs.spawn(f"while :; do echo line; done >>{origin}/f")
    wait_until(lambda: (origin / "f").stat().st_size > SIZE, "the writer")
    with open(fs / "f", "rb") as file:
        assert file.read(SIZE) == DATA
    writer.kill()


@pytest.mark.parametrize("change", [touch, append, lambda path: overwrite(path, 0),
                                    lambda path: path.write_text("")],
                         ids=["touched", "grown", "rewritten", "emptied"])
def test_a_lock_outlasts_a_change_by_another_host(mount, origin, change):
    populate(origin, {"job.lock": "1234567\n"})
    fs = mount(ttl="0")
    with open(fs / "job.lock") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        change(origin / "job.lock")
        with open(fs / "job.lock") as second:
            with fails_with(errno.EWOULDBLOCK):
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            assert second.read() == (origin / "job.lock").read_text()


def test_the_origins_file_is_let_go_with_the_last_handle(mount, origin):
    populate(origin, {"f": DATA})
    fs = mount()

    def held():
        return str(origin / "f") in fs.sh(f"ls -l /proc/{fs.pid}/fd/", status=None).stdout

    with open(fs / "f", "rb"):
        assert held()
    wait_until(lambda: not held(), "the end of the hold")


def test_a_rewrite_that_keeps_size_and_mtime_is_not_mixed_in(mount, origin):
    populate(origin, {"f": DATA})
    fs, before = mount(ttl="1h"), (origin / "f").stat()
    with open(fs / "f", "rb", buffering=0) as file:
        file.read(10)
        overwrite(origin / "f", 0)
        os.utime(origin / "f", ns=(before.st_atime_ns, before.st_mtime_ns))
        with fails_with(errno.ESTALE):
            os.pread(file.fileno(), 10, SIZE - 10)


@pytest.mark.parametrize("change", ["replaced", "removed", "renamed", "directory-renamed"])
def test_a_file_larger_than_the_cache_is_kept_too(mount, origin, change):
    populate(origin, {"d/f": DATA * 4})
    with open(mount(cache_size="4M") / "d/f", "rb") as file:
        start = file.read(2 * SIZE)
        HARMLESS[change](origin / "d/f")
        assert start + file.read() == DATA * 4


@pytest.mark.parametrize("command", ["rm f", "echo ours >new && mv new f"])
def test_reading_a_change_after_a_removal_does_not_make_it_seen(mount, origin, command):
    populate(origin, {"f": DATA})
    fs = mount(flush_delay="1h")
    with open(fs / "f", "rb", buffering=0) as file:
        start = file.read(100)
        fs.sh(command)
        append(origin / "f")
        assert (start + file.readall())[:SIZE] == DATA
    assert "f" in fs.sync(status=1).stderr
    assert (origin / "f").read_bytes() == DATA + b"more"


@pytest.mark.parametrize("before", ["touched", "grown"])
def test_a_file_that_changed_just_before_its_open_is_kept_too(mount, origin, before):
    populate(origin, {"f": DATA})
    fs = mount(ttl="1h")
    os.stat(fs / "f")
    HARMLESS[before](origin / "f")
    with open(fs / "f", "rb") as file:
        replace(origin / "f")
        assert file.read()[:SIZE] == DATA
