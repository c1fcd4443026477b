"""A full cache, a full node, and files with holes."""

import contextlib
import errno
import hashlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import contents, fails_with, populate, random_bytes, run, sh, wait_until
from harness.faults import GIB, KIB, MIB, bytes_used, published, small_tmpfs

CACHE = 8 * MIB
# Parts of the state that the limit does not count, and a write that is under way.
SLACK = 3 * MIB


@pytest.fixture
def small(mount, io, work):
    """Mounts with a small cache. Nothing can stop a passthrough write, so its promise is auto's."""
    def new(**options):
        return mount(**{"cache_size": CACHE, "flush_delay": "1h",
                        "io": "auto" if io == "passthrough" else io, **options})
    return new


def write_watching(m, name, data, mode="wb"):
    """Writes a file in pieces, and checks after each that the state keeps to its limit."""
    with open(m / name, mode, buffering=0) as file:
        for at in range(0, len(data), 512 * KIB):
            file.write(data[at:at + 512 * KIB])
            assert bytes_used(m.state) <= CACHE + SLACK


def same(path, data):
    return path.read_bytes() == data


@pytest.mark.parametrize("rule", ["flush", "hold", "log"])
@pytest.mark.parametrize("count", [1, 80], ids=["one-file", "many-files"])
def test_a_job_writes_five_times_the_cache(small, origin, rule, count):
    m = small(rules=f"job/** {rule}")
    files = {f"job/{i}": random_bytes(5 * CACHE // count, i) for i in range(count)}
    (m / "job").mkdir()
    for name, data in files.items():
        write_watching(m, name, data)
    if rule == "hold":
        assert not published(origin)
    assert all(same(m / name, data) for name, data in files.items())
    m.umount()
    assert sorted(os.listdir(origin / "job")) == sorted(map(str, range(count)))
    assert os.listdir(origin) == ["job"]
    assert all(same(origin / name, data) for name, data in files.items())


def test_a_spilled_file_can_be_changed_moved_and_recovered(small, origin):
    m = small()
    data = bytearray(random_bytes(3 * CACHE))
    with open(m / "f", "w+b", buffering=0) as file:
        file.write(data)
        assert not published(origin), "an open file appeared under its name"
        for at in 5, CACHE + 4090, len(data) - 2:
            os.pwrite(file.fileno(), b"changed", at)
            data[at:at + 7] = b"changed"
        file.truncate(2 * CACHE + 3)
        file.truncate(2 * CACHE + 5000)
        data[2 * CACHE + 3:] = bytes(4997)
        (m / "d").mkdir()
        (m / "f").rename(m / "d/g")
    m.kill()
    m.start()
    assert same(m / "d/g", data)
    m.umount()
    assert (os.listdir(origin), os.listdir(origin / "d")) == (["d"], ["g"])
    assert same(origin / "d/g", data)


def test_what_spilled_and_was_removed_leaves_nothing(small, origin):
    m = small(rules="job/** hold\njob hold")
    populate(m, {f"job/sub/{i}": random_bytes(CACHE, i) for i in range(3)})
    assert bytes_used(origin) >= CACHE
    m.sh("rm -r job")
    m.sync()
    assert os.listdir(origin) == []


def test_an_unlinked_open_file_may_outgrow_the_cache(small, origin):
    m = small()
    data = random_bytes(3 * CACHE)
    with open(m / "scratch", "w+b") as file:
        (m / "scratch").unlink()
        file.write(data)
        file.seek(0)
        assert hashlib.sha1(file.read()).digest() == hashlib.sha1(data).digest()
    m.umount()
    assert os.listdir(origin) == []


def test_an_input_larger_than_the_cache_is_read_copied_and_appended_to(small, origin):
    data = random_bytes(5 * CACHE)
    populate(origin, {"big": data})
    m = small()
    with open(m / "big", "rb") as file:
        for at in range(0, len(data), MIB):
            assert file.read(MIB) == data[at:at + MIB]
            assert bytes_used(m.state) <= CACHE + SLACK
    m.sh("cp big copy; printf more >>big")
    m.umount()
    assert same(origin / "copy", data) and same(origin / "big", data + b"more")


@pytest.mark.once
@pytest.mark.parametrize("handles, files", [(8, 1), (1, 1), (8, 8)],
                         ids=["processes", "threads", "files"])
def test_eight_readers_fetch_what_they_read_once(mount, origin, handles, files):
    part, block = 8 * MIB, 128 * KIB
    data = random_bytes(MIB) * (8 * part // MIB // files)
    populate(origin, {str(number): data for number in range(files)})
    m = mount(cache_size=16 * MIB, ttl="1h")
    fds = [os.open(m / str(number % files), os.O_RDONLY) for number in range(handles)]
    for at in range(0, part, block):
        for reader in range(8):
            offset = reader * part % len(data) + at
            assert os.pread(fds[reader % handles], block, offset) == data[offset:offset + block]
        assert bytes_used(m.state / "bodies") <= 16 * MIB + SLACK
    assert m.sent()["bytes_read"] <= 8 * part * 1.1
    for fd in fds:
        os.close(fd)


@pytest.mark.once
def test_a_file_that_was_open_while_the_cache_was_full_is_evicted_later(small, origin):
    populate(origin, {str(number): random_bytes(MIB // 2, number) for number in range(41)})
    m = small(ttl="1h")
    with open(m / "0", "rb"):
        m.sh("cat {1..20} >/dev/null")
    wait_until(lambda: not m.status()["open_files"], "the close")
    m.sh("cat {21..40} >/dev/null")
    before = m.sent()["bytes_read"]
    m.prefetch("0")
    assert m.sent()["bytes_read"] - before == MIB // 2


@pytest.mark.concurrent
def test_many_writers_share_a_full_cache(small, origin, work):
    data = random_bytes(CACHE)
    (work / "data").write_bytes(data)
    m = small()
    writers = [m.spawn(f"dd if={work}/data of={i} bs=64k status=none; cmp {i} {work}/data")
               for i in range(8)]
    assert [writer.wait() for writer in writers] == [0] * 8
    m.umount()
    assert len(os.listdir(origin)) == 8 and all(same(origin / str(i), data) for i in range(8))


def test_local_files_never_spill(small, origin):
    m = small(rules="scratch local")
    (m / "result").write_text("kept")
    with fails_with(errno.ENOSPC):
        write_watching(m, "scratch", bytes(2 * CACHE))
    assert (m / "scratch").stat().st_size >= CACHE // 2
    (m / "scratch").unlink()
    write_watching(m, "later", bytes(CACHE))
    m.umount()
    assert sorted(os.listdir(origin)) == ["later", "result"]


def test_a_writer_that_waits_for_room_can_be_killed(small, meter):
    m = small(origin=meter)
    with meter.hold("write") as hang:
        writer = m.spawn("exec dd if=/dev/urandom of=f bs=1M count=100")
        hang.wait()
        wait_until(lambda: m.status()["cache"]["used"] >= CACHE // 2)
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(0.3)
        assert bytes_used(m.state) <= CACHE + SLACK
        writer.kill()
        assert writer.wait(30) == -signal.SIGKILL


def test_auto_keeps_to_a_small_node(mount, work, origin):
    node = small_tmpfs(work / "node", 32 * MIB)
    m = mount(io="auto", state=node / "state", flush_delay="1h")
    files = {str(i): random_bytes(2 * MIB, i) for i in range(40)}
    populate(m, files)
    m.umount()
    assert all(same(origin / name, data) for name, data in files.items())


def fill(directory):
    with fails_with(errno.ENOSPC), open(directory / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(64 * KIB))


def test_a_full_tmpfs_gives_enospc_and_loses_nothing(mount, meter, work, origin):
    node = small_tmpfs(work / "node", 32 * MIB)
    m = mount(origin=meter, state=node / "state", flush_delay="1h", rules="d/** private")
    populate(m, {"d/before": "acknowledged"})
    made = []
    with meter.refuse("create mkdir", "*", errno.EDQUOT):
        fill(node)
        with fails_with(errno.ENOSPC):
            (m / "d/data").write_bytes(bytes(16 * MIB))
        with fails_with(errno.ENOSPC):
            for i in range(200_000):
                os.symlink("x" * 3000, m / "d" / str(i))
                made.append(str(i))
        assert m.status()["pending"]["entries"] > len(made)
        assert (m / "d/before").read_text() == "acknowledged"
        m.kill()
    (node / "filler").unlink()
    m.stagefs("check", "--state", m.state)
    m.start().umount()
    assert set(os.listdir(origin / "d")) - {"data"} == {"before", *made}
    assert (origin / "d/before").read_text() == "acknowledged"


def test_a_flush_makes_room_on_a_full_tmpfs(mount, work, origin):
    node = small_tmpfs(work / "node", 64 * MIB)
    m = mount(state=node / "state", flush_delay="1h")
    files = {f"d/{i}": random_bytes(100 * KIB, i) for i in range(50)}
    populate(m, files)
    fill(node)
    m.sync()
    assert published(origin) == files
    m.sh("rm d/0")
    (m / "after").write_bytes(files["d/1"] * 10)
    m.umount()
    assert same(origin / "after", files["d/1"] * 10) and not (origin / "d/0").exists()


def many_names(directory, count):
    """Long ones, so that few fill a namespace."""
    directory.mkdir()
    names = [f"{number:0250}" for number in range(count)]
    for name in names:
        os.mknod(directory / name)
    return names


@pytest.mark.once
def test_a_listing_that_outgrows_the_namespace_leaves_the_mount_working(mount, work, origin):
    names = many_names(origin / "big", 12000)
    populate(origin, {"small/a": "", "small/b": ""})
    m = mount(state=small_tmpfs(work / "node", 6 * MIB) / "state")
    with contextlib.closing(os.scandir(m / "big")) as listing:
        with fails_with(errno.ENOSPC):
            next(listing)
        m.sh(f"head -c 100k /dev/zero >f; rm big/{names[-1]}; rm -r small; stagefs sync .")
    assert sorted(os.listdir(origin)) == ["big", "f"] and not (origin / "big" / names[-1]).exists()
    wait_until(lambda: m.status()["cache"]["entries"] < 4096, "the eviction of what was listed")


@pytest.mark.once
def test_a_namespace_full_of_local_names_lets_files_be_removed(mount, work, origin):
    populate(origin, {"old": "", "dir/old": ""})
    m = mount(state=small_tmpfs(work / "node", 4 * MIB) / "state", rules="link* local")
    with fails_with(errno.ENOSPC):
        for number in range(10000):
            os.symlink("x" * 4000, m / f"link{number}")
    m.sh("rm -r old dir link*; echo x >f; stagefs sync .")
    assert contents(origin) == {"f": "x\n"}


@pytest.mark.once
def test_the_records_of_a_running_flush_make_a_creation_wait_and_not_fail(mount, work, origin):
    for turn in range(4):
        m = mount(state=small_tmpfs(work / f"node{turn}", 4 * MIB) / "state",
                  data=work / f"data{turn}", flush_delay="1h")
        names = many_names(m / f"d{turn}", 720)
        m.umount()
        assert sorted(os.listdir(origin / f"d{turn}")) == names


@pytest.mark.slow
def test_a_job_makes_more_names_than_the_namespace_holds(mount, work, origin):
    m = mount(state=small_tmpfs(work / "node", 4 * MIB) / "state", data=work / "data",
              flush_delay="1h")
    names = many_names(m / "d", 3000)
    m.sync()
    assert sorted(os.listdir(origin / "d")) == names


def test_df_tells_what_can_be_written(small, work):
    origin = small_tmpfs(work / "disk", 64 * MIB)
    m = small(origin=origin, ttl="0s")

    def free():
        found = os.statvfs(m.path)
        return found.f_bavail * found.f_frsize

    size = os.statvfs(m.path)
    assert size.f_blocks * size.f_frsize == 64 * MIB and size.f_namemax == 255
    assert free() == pytest.approx(64 * MIB, abs=MIB)
    (m / "f").write_bytes(bytes(4 * MIB))
    assert free() == pytest.approx(60 * MIB, abs=MIB)
    m.sync()
    wait_until(lambda: free() == pytest.approx(60 * MIB, abs=MIB), "a flushed file to count once")


def assert_sparse(path, pieces, size):
    assert path.stat().st_size == size and path.stat().st_blocks * 512 <= 4 * MIB
    with open(path, "rb") as file:
        for at, data in pieces.items():
            assert os.pread(file.fileno(), len(data) + 2, at - 1) == b"\0" + data + b"\0"


@pytest.mark.parametrize("cache", [None, CACHE], ids=["roomy", "small"])
def test_sparse_files_stay_sparse(mount, origin, cache):
    m = mount(cache_size=cache)
    pieces = {1: b"start", 5 * GIB + 7: random_bytes(100_000)}
    with open(m / "f", "wb") as file:
        for at, data in pieces.items():
            os.pwrite(file.fileno(), data, at)
        file.truncate(8 * GIB)
    m.sh("truncate -s 1G hole")
    m.sync()
    assert_sparse(origin / "f", pieces, 8 * GIB)
    assert_sparse(origin / "hole", {}, GIB)


def test_a_sparse_input_stays_sparse_when_it_is_changed(mount, origin):
    pieces = {1: b"start", 40 * MIB: b"theirs"}
    with open(origin / "f", "wb") as file:
        for at, data in pieces.items():
            os.pwrite(file.fileno(), data, at)
        file.truncate(64 * MIB)
    m = mount()
    with open(m / "f", "r+b") as file:
        os.pwrite(file.fileno(), b"ours", 20 * MIB)
    m.sync()
    assert_sparse(origin / "f", {**pieces, 20 * MIB: b"ours"}, 64 * MIB)


def test_a_punched_hole_reaches_the_origin(mount, origin):
    m = mount()
    (m / "f").write_bytes(b"x" * 16 * MIB)
    m.sync()
    run("fallocate", "--punch-hole", "--offset=0", "--length=15M", m / "f")
    m.sync()
    assert contents(origin) == {"f": "\0" * 15 * MIB + "x" * MIB}
    assert_sparse(origin / "f", {}, 16 * MIB)


@pytest.fixture
def small_cgroup():
    """A cgroup of 1 GB and no swap, below the one that the test runs in."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in own:
        parent, limit, swap = "memory" + own["memory"], "limit_in_bytes", "memsw.limit_in_bytes"
    else:
        parent, limit, swap = own[""].lstrip("/"), "max", "swap.max"
    group = Path("/sys/fs/cgroup", parent, f"stagefs-test-{os.getpid()}")
    group.mkdir()
    try:
        if not (group / f"memory.{limit}").exists():
            pytest.skip("needs a cgroup that delegates the memory controller")
        (group / f"memory.{limit}").write_text(str(10**9))
        if (group / f"memory.{swap}").exists():
            (group / f"memory.{swap}").write_text(str(10**9 if "memory" in own else 0))
        yield group
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "the job's end")
        group.rmdir()


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [1, 50], ids=["one-file", "many-files"])
def test_five_gigabytes_in_a_one_gigabyte_cgroup(small_cgroup, work, count):
    """With default options. The origin is on a disk: a tmpfs would count as the job's memory."""
    (work / "piece").write_bytes(piece := random_bytes(10**7))
    (work / "job").write_text(f"""
        for ((i = 0; i < {count}; i++)); do
            for ((j = 0; j < 500 / {count}; j++)); do cat {work}/piece; done >$i
        done""")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as origin:
        sh(f"echo $$ >{small_cgroup}/cgroup.procs; cd {origin}; "
           f"stagefs run {origin} {origin} -- bash -e {work}/job")
        assert len(os.listdir(origin)) == count
        pieces = 0
        for path in Path(origin).iterdir():
            with open(path, "rb") as file:
                while data := file.read(len(piece)):
                    assert hashlib.sha1(data).digest() == hashlib.sha1(piece).digest()
                    pieces += 1
        assert pieces == 500


@pytest.mark.parametrize("when", ["unflushed", "in flight"])
def test_a_removed_file_gives_its_memory_back(mount, meter, work, when):
    node = small_tmpfs(work / "node", 64 * MIB)
    m = mount(origin=meter, state=node / "state", flush_delay="1h")

    def free():
        found = os.statvfs(node)
        return found.f_bavail * found.f_frsize

    before = free()
    m.sh("head -c 4M /dev/zero >f; cat f >/dev/null")
    assert free() <= before - 4 * MIB
    with meter.hold("link") as held:
        if when == "in flight":
            m.spawn("stagefs sync f")
            held.wait()
        m.sh("rm f")
    wait_until(lambda: free() > before - MIB, "the body's memory")


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_space_taken_ahead_of_a_large_writer_does_not_show(mount, origin, work, ending):
    node = small_tmpfs(work / "node", 256 * MIB)
    m = mount(io="daemon", state=node / "state", cache_size=128 * MIB, flush_delay="1h")
    data, mtime = random_bytes(12 * MIB, 1), 10**18

    def held():
        return bytes_used(m.state / "bodies")

    with open(m / "f", "wb", buffering=0) as file:
        for at in range(0, len(data), MIB):
            file.write(data[at:at + MIB])
        wait_until(lambda: held() >= len(data) + 64 * KIB, "space past the end")
        os.utime(file.fileno(), ns=(mtime, mtime))
        if ending == "kill":
            m.kill()
            with contextlib.suppress(OSError):
                file.close()
            m.start()
    if ending == "close":
        wait_until(lambda: held() < len(data) + 64 * KIB, "the space to be given back")
    m.sync()
    assert same(m / "f", data) and same(origin / "f", data)
    assert (origin / "f").stat().st_mtime_ns == mtime
