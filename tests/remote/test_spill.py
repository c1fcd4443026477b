"""Files that outgrow the cache, at origins that cannot change a file in place."""

import contextlib
import os
import random
import subprocess

import pytest

from harness import random_bytes, spawn, stagefs, wait_until
from harness.servers import on, s3_environment, slowly

pytestmark = pytest.mark.once

MIB = 1 << 20
CACHE = 4 * MIB
DATA = random_bytes(1_000_003) * 34


@pytest.fixture
def small(mount, site):
    return mount(origin=site.url, cache_size=CACHE, flush_delay="1h", io="daemon", **site.options)


def hidden(site):
    return {name for name in site.files() if ".stagefs" in name}


@on("dav", "s3", *slowly("rclone"))
def test_each_byte_is_sent_twice_and_fetched_once(site, small):
    with open(small / "f", "wb", buffering=0) as file:
        file.write(DATA)
        assert site.files() == hidden(site)
    small.sync()
    assert site.files() == {"f"} and site.read("f") == DATA
    sent = small.sent()
    assert sent["bytes_written"] < 2.01 * len(DATA) and sent["bytes_read"] < 1.01 * len(DATA)


@on("s3")
def test_it_is_the_same_under_pack_and_with_an_input_cache(site, mount, work):
    data = DATA[:4 * CACHE]
    small = mount(origin=site.url, cache_size=CACHE, flush_delay="1h", io="daemon",
                  rule="d/** pack", input_cache=work / "cache", **site.options)
    (small / "d").mkdir()
    (small / "d/f").write_bytes(data)
    small.sync()
    assert small.sent()["bytes_written"] < 2.1 * len(data) and not hidden(site)
    assert (small / "d/f").read_bytes() == data


@on("dav", *slowly("s3", "apache", "xrootd"))
def test_overwrites_and_a_kill_cost_no_more(site, small):
    data, chance = bytearray(DATA), random.Random(1)
    with open(small / "f", "w+b", buffering=0) as file:
        file.write(data)
        for _ in range(100):
            at, patch = chance.randrange(len(data) - MIB), chance.randbytes(100_001)
            os.pwrite(file.fileno(), patch, at)
            data[at:at + len(patch)] = patch
        file.truncate(25 * MIB + 3)
        os.pwrite(file.fileno(), DATA[:6 * MIB], 26 * MIB)
        data[25 * MIB + 3:] = bytes(MIB - 3) + DATA[:6 * MIB]
        assert small.sent()["bytes_written"] < 2 * len(DATA)
        small.kill()
    small.start()
    small.sync()
    assert site.files() == {"f"} and site.read("f") == data
    assert max(small.sent()[key] for key in ("bytes_written", "bytes_read")) < 1.01 * len(data)


@on("dav")
def test_overwriting_for_ever_takes_bounded_space(site, small):
    size = 2 * CACHE
    with open(small / "f", "w+b", buffering=0) as file:
        for turn in range(8):
            os.pwrite(file.fileno(), DATA[turn:turn + size], 0)
        wait_until(lambda: len(hidden(site)) <= 4 * size // (CACHE // 2), "old pieces to go")
        assert small.sent()["bytes_written"] > 8 * size > 2 * small.sent()["bytes_read"]
    small.sync()
    assert site.files() == {"f"} and site.read("f") == DATA[7:7 + size]


@on("dav", "s3")
def test_its_directory_may_be_renamed_and_removed(site, small):
    small.sh("mkdir a")
    small.sync()
    data = DATA[:3 * CACHE]
    with open(small / "a/f", "w+b", buffering=0) as file:
        file.write(data)
        small.sh("mv a b; mv b/f f")
        small.sync("b")
        assert all(name.startswith("b/") for name in hidden(site))
        small.sh("rm f; rmdir b")
        small.sync()
        assert not any("/" in name for name in site.files())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), len(data), 0) == data
    small.umount()
    assert site.files() == set()


@on("dav")
def test_a_lost_piece_is_reported_and_nothing_is_published(site, small):
    (small / "f").write_bytes(DATA[:4 * CACHE])
    (site.root / max(hidden(site), key=lambda name: (len(name), name))).unlink()
    assert "has changed or gone" in small.sync(status=1).stderr
    assert "f" not in site.files()
    (small / "f").unlink()
    small.sync()
    assert site.files() == set()


def test_recover_after_a_kill_in_the_middle_of_a_piece(mount, serve, bucket):
    proxy = serve(lambda request: request.forward(bucket.port))
    env = s3_environment(proxy.port)
    small = mount(origin=bucket.url, cache_size=CACHE, flush_delay="1h", io="daemon", env=env)
    proxy.once(r"PUT .*000002\.tmp", lambda request: (request.ask(bucket.port), small.kill()))
    written = 0
    with pytest.raises(OSError), open(small / "f", "wb", buffering=0) as file:
        while written < len(DATA):
            written += file.write(DATA[written:written + 65536])
    wait_until(lambda: small.process.poll() is not None, "the daemon's end")
    stagefs("recover", "--state", small.state, env=env)
    assert bucket.files() == {"f"} and bucket.read("f") == DATA[:written]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@on("dav", "s3")
def test_random_changes_and_kills(site, mount, seed):
    chance, data = random.Random(seed), bytearray()
    small = mount(origin=site.url, cache_size=CACHE, flush_delay="1h", io="daemon",
                  rule="f hold", **site.options)
    for _ in range(6):
        fd = os.open(small / "f", os.O_RDWR | os.O_CREAT)
        for _ in range(25):
            at = chance.choice([len(data), chance.randrange(len(data) + MIB)])
            size, what = chance.choice([1, 5000, MIB + 1, 2 * MIB]), chance.randrange(12)
            if what == 0:
                os.ftruncate(fd, at)
                data[:] = data[:at].ljust(at, b"\0")
            elif what < 3:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                assert os.pread(fd, size, at) == data[at:at + size]
            else:
                data.extend(bytes(max(0, at - len(data))))
                data[at:at + size] = DATA[what:what + size]
                os.pwrite(fd, DATA[what:what + size], at)
        if chance.randrange(2):
            before = small.sent()["total"]
            spawn("stagefs", "sync", small, stderr=subprocess.DEVNULL)
            wait_until(lambda: small.sent()["total"] > before + 2, "the flush")
        small.kill()
        with contextlib.suppress(OSError):
            os.close(fd)
        small.start()
    small.sync()
    assert site.files() == {"f"} and site.read("f") == data
