"""What reads and writes of an open file take: the mount's lock, and requests from the kernel."""

import mmap
import os
import threading
from pathlib import Path

import pytest

from harness import USER, contents, populate, random_bytes, run, sh
from harness.faults import KIB, MIB

CALLS = 2000


def locks_taken(m, work):
    before = m.status()["lock"]["taken"]
    work()
    return m.status()["lock"]["taken"] - before


@pytest.mark.once
@pytest.mark.parametrize("options", [{}, {"allow_other": True}, {"rules": "f log"}],
                         ids=["own", "shared", "log"])
@pytest.mark.parametrize("script, size", [
    (f"dd if=/dev/zero of=f bs=100 count={CALLS} oflag=append conv=notrunc", 100 * CALLS),
    ("dd if=/dev/zero of=f bs=64k count=400", 400 * 64 * KIB)], ids=["small", "large"])
def test_writes_do_without_the_lock(mount, origin, options, script, size):
    m = mount(io="daemon", flush_delay="1h", cache_size="1G", **options)
    assert locks_taken(m, lambda: m.sh(script)) < 100
    assert m.status()["cache"]["unflushed"] == pytest.approx(size, abs=128 * KIB)
    m.sync()
    assert (origin / "f").read_bytes() == bytes(size)


@pytest.mark.once
def test_reads_do_without_the_lock(mount, origin):
    populate(origin, {"f": (data := random_bytes(512 * KIB))})
    m = mount(io="daemon")
    script = f"dd if=f iflag=direct bs=512 | cmp - {origin}/f"
    assert locks_taken(m, lambda: m.sh(script)) < 100
    assert m.status()["absorbed"]["by_kind"]["read"] >= len(data) // 512


@pytest.mark.once
def test_writes_without_the_lock_survive_a_kill_and_follow_a_flush(mount, origin):
    m = mount(io="daemon", flush_delay="1h")
    fd = os.open(m / "f", os.O_CREAT | os.O_WRONLY)
    for part in b"a", b"b", b"c":
        os.write(fd, part)
    m.sync()
    for offset, part in (3, b"d"), (4, b"e"), (0, b"A"), (5, b"f"):
        os.pwrite(fd, part, offset)
    m.kill()
    m.start().sync()
    assert contents(origin) == {"f": "Abcdef"}


@pytest.mark.concurrent
def test_reads_and_writes_race_with_flushes_evictions_and_stats(mount, origin):
    block, blocks = 16 * KIB, 192
    m = mount(io="daemon", flush_delay="0s", cache_size="8M")
    wrong, done = [], threading.Event()

    def work(name):
        with open(os.open(m / name, os.O_CREAT | os.O_RDWR | os.O_DIRECT), "r+b", 0) as file:
            page = mmap.mmap(-1, block)
            for turn in range(2 * blocks):
                page[:] = bytes([turn % 251]) * block
                os.pwritev(file.fileno(), [page], turn % blocks * block)
                back = max(turn - 100, 0)
                os.preadv(file.fileno(), [page], back % blocks * block)
                if page[:] != bytes([back % 251]) * block:
                    wrong.append((name, turn))

    def disturb():
        while not done.is_set():
            m.sh("ls -l; stagefs sync .")

    workers = [threading.Thread(target=work, args=[name]) for name in "abcd"]
    disturber = threading.Thread(target=disturb)
    for thread in *workers, disturber:
        thread.start()
    for thread in workers:
        thread.join()
    done.set()
    disturber.join()
    m.sync()
    last = b"".join(bytes([turn % 251]) * block for turn in range(blocks, 2 * blocks))
    assert not wrong and all((origin / name).read_bytes() == last for name in "abcd")


def test_extended_attributes_add_no_request_to_a_write(mount):
    m = mount(xattrs=True, flush_delay="1h")
    m.sh("dd if=/dev/zero of=f bs=1 count=500")
    assert m.status()["absorbed"]["by_kind"]["getxattr"] < 10


CHANGES = {
    "write": "echo x >>$f",
    "beside-a-reader": "exec 3<$f; read -rn1 <&3 || true; echo x >>$f",
    "after-another": "exec 3>>$f; echo x >&3; chmod 6755 $f; echo y >&3",
    "direct": "dd if=/dev/zero of=$f bs=4k count=1 oflag=direct conv=notrunc",
    "truncate": "truncate -s 1 $f",
    "rewrite": "echo x >$f",
    "allocate": "fallocate -l 3M $f",
    "punch": "fallocate -p -o 0 -l 4k $f"}


@pytest.mark.parametrize("xattrs", [False, True])
def test_a_users_change_clears_set_id_bits(mount, origin, io, xattrs):
    populate(origin, dict.fromkeys(CHANGES, "x" * MIB))
    sh(f"chown {USER}: . *; chmod 6755 *", cwd=origin)
    m = mount(xattrs=xattrs, allow_other=True, io="auto" if io == "passthrough" else io)
    m.prefetch()
    for name, change in CHANGES.items():
        m.sh(f"f={name}; {change}", user=USER)
    m.sync()
    for top in m, origin:
        assert [name for name in CHANGES if (top / name).stat().st_mode & 0o7777 != 0o755] == []


@pytest.mark.slow
@pytest.mark.unsanitized
def test_the_locks_share_is_measured(build):
    table = run(Path(__file__).parents[1] / "bench/lock", "--build", build, "--rounds=1").stdout
    taken = dict(row.strip("| ").split(" | ")[:2] for row in table.splitlines() if "%" in row)
    assert float(taken["Reading 4 KiB"]) < 0.01 < 1 <= float(taken["Making and removing files"])
