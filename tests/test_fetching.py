"""Inputs are fetched when first read, once, and are seen to change (promise 5)."""

import errno
import os
import subprocess
import time

import pytest

from harness import contents, populate, random_bytes, sh, spawn, wait_until

MIB = 1 << 20


def received(mounted, kind):
    """How many requests of a kind the daemon has taken from the kernel, answered or not."""
    return mounted.status()["absorbed"]["by_kind"][kind]


def test_mounting_scans_nothing_and_listing_fetches_no_data(mount, meter, origin):
    populate(origin, {f"d{number % 20}/f{number}": "data" for number in range(200)})
    mounted = mount(origin=meter)
    assert meter.counts()["readdir"] == 0 and meter.counts()["total"] < 30
    assert mounted.sh("ls -lR | grep -c ' 4 .* f[0-9]*$'").stdout == "200\n"
    assert meter.counts()["bytes_read"] == meter.counts()["changes"] == 0


def test_a_large_input_is_fetched_in_ranges_and_once(mount, meter, origin):
    size = 256 * MIB
    with open(origin / "big", "wb") as file:
        for block in range(256):
            file.write(block.to_bytes(4, "big") * (MIB // 4))
    mounted = mount(origin=meter, cache_size="1G")
    with open(mounted / "big", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 4096, 100 * MIB) == (100).to_bytes(4, "big") * 1024
    wait_until(lambda: not mounted.status()["fetching"], "the end of read-ahead")
    assert 4096 <= meter.counts()["bytes_read"] <= 16 * MIB
    mounted.sh(f"cmp big {origin}/big; dd if=big iflag=nocache count=0; cmp big {origin}/big")
    assert mounted.sent()["bytes_read"] == size
    assert size <= meter.counts()["bytes_read"] <= size * 1.05


@pytest.mark.parametrize("script", ["cat big >/dev/null", "stagefs prefetch big",
                                    "echo -n x | dd of=big conv=notrunc"])
def test_a_large_input_is_opened_once_for_all_its_pieces(mount, meter, origin, script):
    """Each open of a meter's file drops the pages that a parallel fetch has not yet copied."""
    populate(origin, {"big": random_bytes(MIB) * 48})
    mounted = mount(origin=meter, cache_size="1G", flush_delay="1h")
    mounted.sh(script)
    counts = meter.counts()
    assert counts["open"] == 1 and 48 * MIB <= counts["bytes_read"] <= 48 * MIB * 1.05


@pytest.mark.concurrent
def test_concurrent_readers_share_one_fetch(mount, meter, origin):
    populate(origin, {"input": random_bytes(3 * MIB)})
    mounted = mount(origin=meter)
    with meter.hold("read") as held:
        # O_DIRECT, so that the kernel does not do the sharing.
        readers = [mounted.spawn(f"dd if=input iflag=direct bs=64k | cmp {origin}/input")
                   for _ in range(8)]
        held.wait()
        wait_until(lambda: received(mounted, "open") == 8, "every reader's open")
    assert [reader.wait() for reader in readers] == [0] * 8
    assert mounted.sent()["bytes_read"] == 3 * MIB


@pytest.mark.concurrent
def test_concurrent_readers_of_one_range_share_its_fetch(mount, meter, origin):
    populate(origin, {"input": random_bytes(MIB) * 24})
    mounted = mount(origin=meter)
    handles = [os.open(mounted / "input", os.O_RDONLY | os.O_DIRECT) for _ in range(8)]
    wait_until(lambda: not mounted.status()["fetching"], "the end of read-ahead")
    with meter.hold("read") as held:
        readers = [spawn("dd", "bs=4k", "skip=5120", "count=1", "status=none", stdin=handle,
                         stdout=subprocess.PIPE, text=False) for handle in handles]
        held.wait()
        wait_until(lambda: received(mounted, "read") == 8, "every reader's read")
    assert [reader.communicate()[0] for reader in readers] == [random_bytes(MIB)[:4096]] * 8
    for handle in handles:
        os.close(handle)
    assert (mounted / "input").read_bytes() == random_bytes(MIB) * 24
    assert mounted.sent()["bytes_read"] == 24 * MIB


def test_a_sequential_reader_is_read_ahead_of(mount, origin):
    populate(origin, {"input": random_bytes(MIB) * 32})
    mounted = mount()
    with open(mounted / "input", "rb", buffering=0) as file:
        for _ in range(64):
            file.read(64 << 10)
        wait_until(lambda: mounted.sent()["bytes_read"] > 5 * MIB, "read-ahead", timeout=20)


def test_clean_data_is_evicted_by_age_of_use(mount, origin):
    populate(origin, {f"f{number}": random_bytes(MIB, number) for number in range(24)})
    mounted = mount(cache_size="8M", ttl="1h")
    for number in range(24):
        for name in f"f{number}", "f0":
            assert (mounted / name).read_bytes() == (origin / name).read_bytes()
        assert mounted.status()["cache"]["used"] <= 8 * MIB
    assert mounted.sent()["bytes_read"] == 24 * MIB
    assert int(sh(f"du -sk {mounted.state}/bodies").stdout.split()[0]) <= 9 << 10
    assert (mounted / "f1").read_bytes() == (origin / "f1").read_bytes()


def test_cached_inputs_cost_nothing_within_the_ttl(mount, meter, origin):
    populate(origin, {"d/f": "data"})
    mounted = mount(origin=meter, ttl="1h")
    mounted.sh("cat d/f; ls -l d")
    before = meter.counts()
    mounted.sh("for i in 1 2 3; do cat d/f; ls -l d; done")
    assert meter.counts(before)["total"] == 0


def test_an_unchanged_input_is_not_fetched_again_after_the_ttl(mount, origin):
    populate(origin, {"f": "data"})
    mounted = mount(ttl="0s")
    assert mounted.sh("cat f f f").stdout == "data" * 3
    assert mounted.sent()["bytes_read"] == 4


@pytest.mark.parametrize("change", [
    "echo longer >>d/f", "echo -n DATA >new; touch -r d/f new; mv new d/f", "rm d/f", "touch d/new",
    "rm d/f; mkdir d/f", "rm -r d/sub; echo x >d/sub", "mv d e", "ln -sfn other d/link",
    "rm -r d; mkdir d", "mv d/f d/sub/g", "chmod 600 d/f", ": >d/f",
])
def test_a_change_at_the_origin_is_seen_after_the_ttl(mount, origin, change):
    def modes(top):
        return sorted(sh("find -mindepth 1 -printf '%p %M\\n'", cwd=top).stdout.splitlines())

    sh("mkdir -p d/sub; echo -n data >d/f; echo -n leaf >d/sub/g; ln -s f d/link", cwd=origin)
    mounted = mount(ttl="100ms")
    assert contents(mounted) == contents(origin)
    sh(change, cwd=origin)
    time.sleep(0.12)
    assert contents(mounted) == contents(origin)
    assert modes(mounted.point) == modes(origin)
    mounted.sync()
    assert mounted.sent()["changes"] == 0


def test_a_new_directory_below_the_root_is_seen_at_once(mount, origin):
    mounted = mount(ttl="1h")
    assert os.listdir(mounted) == [] and not (mounted / "run001").exists()
    (origin / "run001").mkdir()
    assert (mounted / "run001").is_dir()


def test_a_task_sees_what_the_origin_held_when_it_began(mount, origin):
    populate(origin, {"d/changed": "old", "d/removed": ""})
    mounted = mount(ttl="1h")
    mounted.sh("cat d/*; ls -l d; test ! -e d/added")
    sh("echo -n newer >d/changed; rm d/removed; echo -n + >d/added", cwd=origin)
    assert mounted.exec("cat d/changed d/added; test ! -e d/removed; ls d"
                        ).stdout == "newer+added\nchanged\n"


@pytest.mark.parametrize("change", ["mv new f", "cat new 1<>f", "rm f"])
def test_a_handle_never_mixes_versions(mount, origin, change):
    populate(origin, {"f": b"o" * 24 * MIB, "new": b"n" * 24 * MIB})
    mounted = mount(ttl="0s")
    with open(mounted / "f", "rb", buffering=0) as file:
        assert file.read(100) == b"o" * 100
        wait_until(lambda: not mounted.status()["fetching"], "the end of read-ahead")
        sh(change, cwd=origin)
        # The new version passes through the same kernel while the old handle is open.
        assert contents(mounted) == contents(origin)
        for offset in 0, 12 * MIB, 23 * MIB:
            try:
                assert os.pread(file.fileno(), 4096, offset) == b"o" * 4096
            except OSError as error:
                assert error.errno == errno.ESTALE


def test_a_slow_lookup_does_not_stall_local_work(mount, meter, origin):
    populate(origin, {"inputs/f": "data"})
    mounted = mount(origin=meter, flush_delay="1h", ttl="1h")
    mounted.sh("mkdir job; cd inputs")
    with meter.hold("*") as held:
        reader = spawn("cat", mounted / "inputs/f", stdout=subprocess.PIPE)
        held.wait()
        assert mounted.sh("mkdir a; echo x >a/f; mv a b; cat b/f; ls", cwd="job").stdout == "x\nb\n"
    assert reader.communicate()[0] == "data"


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_a_file_that_the_origin_denies_is_refused_at_every_open(mount, meter, origin, size):
    data = random_bytes(size)
    populate(origin, {"f": data})
    mounted = mount(origin=meter, ttl="1h")
    with meter.refuse("open", "f", errno.EACCES):
        for _ in range(2):
            with pytest.raises(PermissionError):
                os.open(mounted / "f", os.O_RDONLY)
    assert (mounted / "f").read_bytes() == data
