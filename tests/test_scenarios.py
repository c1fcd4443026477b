"""Ways in which filesystems of this kind have lost their users' data."""

import errno
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    USER, assert_same_tree, contents, fails_with, next_tick, populate, random_bytes, sh, spawn,
    wait_for_contents, wait_until,
)

MIB = 1 << 20

either_delay = pytest.mark.parametrize("delay", ["1h", "0s"])


@either_delay
def test_a_directory_that_is_moved_and_removed(mount, origin, delay):
    mounted = mount(flush_delay=delay)
    mounted.sh("mkdir a; touch a/f; mv a b; rm -r b")
    mounted.sync()
    assert contents(origin) == contents(mounted) == {}


@pytest.mark.parametrize("step", ["create", "write", "fsync", "link"])
def test_a_rename_over_a_file_that_is_being_flushed(mount, meter, origin, step):
    # With this TTL the move needs nothing from the origin, whose client may have locked the
    # directory for the held request.
    mounted = mount(origin=meter, flush_delay="0s", ttl="1h")
    mounted.sh("mkdir from; echo data >from/t; stagefs sync .")
    with meter.hold(step) as held:
        mounted.sh(": >f" if step == "create" else "echo loser >f")
        held.wait()
        os.rename(mounted / "from/t", mounted / "f")
    mounted.sync()
    assert contents(origin) == contents(mounted) == {"f": "data\n", "from": None}


@either_delay
def test_an_append_after_its_directory_has_moved(mount, origin, delay):
    mounted = mount(flush_delay=delay)
    mounted.sh("mkdir a; echo x >a/f; mv a b; echo y >>b/f")
    mounted.sync()
    assert contents(origin) == {"b": None, "b/f": "x\ny\n"}


@either_delay
@pytest.mark.concurrent
def test_a_name_that_comes_and_goes(mount, origin, delay):
    mounted = mount(flush_delay=delay)
    for _ in range(200):
        (mounted / "f").touch()
        (mounted / "f").unlink()
    mounted.sync()
    assert contents(origin) == contents(mounted) == {}


@either_delay
def test_a_directory_that_is_made_again_is_empty(mount, origin, delay):
    populate(origin, {"a/b/f": "old"})
    mounted = mount(flush_delay=delay, ttl="0s")
    assert mounted.sh("rm -r a; mkdir -p a/b; ls a/b; test ! -e a/b/f").stdout == ""
    mounted.remount()
    assert contents(origin) == contents(mounted) == {"a": None, "a/b": None}


@pytest.mark.parametrize("step", ["write", "fsync", "link"])
def test_an_unmount_waits_for_the_flush(mount, meter, origin, step):
    mounted = mount(origin=meter, flush_delay="1h")
    populate(mounted, {"f": "data"})
    with meter.hold(step) as held:
        unmount = spawn("stagefs", "umount", mounted.point)
        held.wait()
        assert unmount.poll() is None
    assert unmount.wait() == 0
    assert contents(origin) == {"f": "data"} and not mounted.mounted()


@pytest.mark.parametrize("step", ["write", "fsync", "link"])
def test_an_unmount_waits_for_the_origins_refusal(mount, meter, origin, step):
    """Only an unmount that has waited for the answer can tell what it was."""
    mounted = mount(origin=meter, flush_delay="1h")
    populate(mounted, {"f": "data"})
    with meter.refuse(step, "*", errno.EDQUOT), meter.hold(step) as held:
        unmount = spawn("stagefs", "umount", mounted.point, stderr=subprocess.PIPE)
        held.wait()
        held.end(errno.EDQUOT)
        assert "Disk quota exceeded" in unmount.communicate()[1]
        assert unmount.returncode == 1 and mounted.mounted()
    mounted.umount()
    assert contents(origin) == {"f": "data"}


def test_a_file_that_outlived_its_daemon_can_be_read_and_removed(mount, origin):
    mounted = mount(flush_delay="1h")
    populate(mounted, {"f": "data"})
    mounted.kill()
    assert mounted.start().sh("cat f; rm f").stdout == "data"
    mounted.sync()
    assert contents(origin) == contents(mounted) == {}


def test_inputs_do_not_evict_an_unflushed_file(mount, origin):
    populate(origin, {f"in/{number}": random_bytes(MIB, number) for number in range(20)})
    mounted = mount(flush_delay="1h", cache_size="8M")
    populate(mounted, {"f": random_bytes(2 * MIB, 99)})
    assert_same_tree(mounted / "in", origin / "in")
    mounted.sync()
    assert (origin / "f").read_bytes() == random_bytes(2 * MIB, 99)


def test_a_cache_full_of_refused_data_survives_a_restart(mount, meter, origin):
    def fill(prefix):
        with fails_with(errno.ENOSPC):
            for number in range(40):
                populate(mounted, {f"{prefix}{number}": random_bytes(MIB, number)})
                written.append((f"{prefix}{number}", number))

    written = []
    mounted = mount(origin=meter, flush_delay="1h", cache_size="8M")
    with meter.refuse("create", "*", errno.EDQUOT):
        fill("before")
        mounted.kill()
        mounted.start()
        fill("after")
    mounted.sync()
    assert 4 <= len(written) <= 12
    for name, number in written:
        assert (origin / name).read_bytes() == random_bytes(MIB, number)


@pytest.mark.parametrize("step, error", [("write", errno.EDQUOT), ("create", errno.EACCES)])
def test_a_refused_file_is_named_and_kept_while_others_leave(mount, meter, origin, step, error):
    mounted = mount(origin=meter, flush_delay="1h")
    populate(mounted, {"bad/f": "kept", "good/g": "flushed"})
    with meter.refuse(step, "bad/*", error):
        message = mounted.sync(status=1).stderr
        assert "bad/f" in message and os.strerror(error) in message
        wait_for_contents(origin, {"bad": None, "good": None, "good/g": "flushed"})
        mounted.evict()
        assert (mounted / "bad/f").read_text() == "kept"
    mounted.sync()
    assert contents(origin)["bad/f"] == "kept"


def test_a_directory_that_became_read_only_at_the_origin(mount, origin):
    mounted = mount(user=USER, flush_delay="1h")
    mounted.sh("mkdir d; stagefs sync .; echo kept >d/f")
    os.chown(origin / "d", 0, 0)
    message = mounted.sync(status=1).stderr
    assert "d/f" in message and "Permission denied" in message
    (origin / "d").chmod(0o777)
    mounted.sync()
    assert contents(origin) == {"d": None, "d/f": "kept\n"}


def test_an_input_that_is_replaced_in_mid_read(mount, origin):
    old, new = b"o" * 48 * MIB, b"n" * 48 * MIB
    populate(origin, {"f": old, "new": new})
    mounted = mount(ttl="100ms")
    with open(mounted / "f", "rb", buffering=0) as file:
        assert file.read(MIB) == old[:MIB]
        os.rename(origin / "new", origin / "f")
        try:
            assert file.read().count(b"o") == len(old) - MIB
        except OSError as error:
            assert error.errno == errno.ESTALE
        time.sleep(0.12)
        assert (mounted / "f").read_bytes().count(b"n") == len(new)


@pytest.mark.parametrize("change", ["mv new f", "cat new 1<>f"])
def test_an_input_that_changes_while_a_fetch_is_under_way(mount, meter, origin, change):
    populate(origin, {"f": b"o" * 24 * MIB, "new": b"n" * 24 * MIB})
    mounted = mount(origin=meter, ttl="1h")
    with open(mounted / "f", "rb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        wait_until(lambda: not mounted.status()["fetching"], "the end of read-ahead")
        with meter.hold("read") as held:
            reading = thread.submit(os.pread, file.fileno(), 4096, 20 * MIB)
            held.wait()
            next_tick()
            sh(change, cwd=origin)
        try:
            assert reading.result() == b"o" * 4096
        except OSError as error:
            assert error.errno == errno.ESTALE
    assert mounted.exec("tr -d n <f | wc -c; wc -c <f").stdout.split() == ["0", str(24 * MIB)]


@pytest.mark.parametrize("rewrite", ["echo new 1<>f", "echo new 1<>f; touch -d @1 f"])
def test_an_input_that_is_rewritten_at_the_same_size(mount, origin, rewrite):
    sh("echo old >f; touch -d @1 f", cwd=origin)
    mounted = mount(ttl="100ms")
    assert (mounted / "f").read_text() == "old\n"
    next_tick()
    sh(rewrite, cwd=origin)
    time.sleep(0.12)
    assert (mounted / "f").read_text() == "new\n"


@pytest.mark.parametrize("error", [errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT])
def test_an_unreachable_origin_makes_nothing_absent_or_empty(mount, meter, origin, error):
    populate(origin, {"d/f": "data"})
    mounted = mount(origin=meter, ttl="0s")
    assert mounted.sh("cat d/f; ls d").stdout == "dataf\n"
    with meter.refuse("*", "*", error):
        for look, expected in ((mounted / "d/f").read_text, "data"), (
                lambda: os.listdir(mounted / "d"), ["f"]):
            try:
                assert look() == expected
            except OSError as failure:
                assert failure.errno == errno.EIO
    assert (mounted / "d/f").read_text() == "data"


def test_polling_for_a_file_does_not_extend_the_ttl(mount, origin):
    populate(origin, {"d": None})
    mounted = mount(ttl="300ms")
    assert os.listdir(mounted / "d") == [] and not (mounted / "d/f").exists()
    (origin / "d/f").touch()
    deadline = time.monotonic() + 0.32
    while time.monotonic() < deadline:
        (mounted / "d/f").exists()
        time.sleep(0.01)
    assert (mounted / "d/f").exists()


def test_a_reader_of_a_hung_origin_can_be_killed(mount, meter, origin):
    populate(origin, {"input": random_bytes(MIB)})
    mounted = mount(origin=meter, flush_delay="1h")
    (mounted / "job").mkdir()
    with meter.hold("read") as held:
        reader = spawn("cmp", mounted / "input", origin / "input")
        held.wait()
        assert mounted.sh("echo local >f; cat f", cwd="job").stdout == "local\n"
        reader.kill()
        wait_until(lambda: reader.poll() is not None, "the reader's death", timeout=20)
    assert (mounted / "input").read_bytes() == random_bytes(MIB)


def test_a_file_has_one_mtime(mount, origin):
    mounted = mount(flush_delay="1h", ttl="0s")
    with open(mounted / "f", "wb", buffering=0) as file:
        file.write(b"data")
        mtime = os.fstat(file.fileno()).st_mtime_ns
    for step in lambda: None, mounted.sync, mounted.evict, mounted.remount:
        next_tick()
        step()
        assert (mounted / "f").stat().st_mtime_ns == mtime
    assert (origin / "f").stat().st_mtime_ns == mtime


def test_odd_names_keep_their_bytes(mount, origin):
    names = ["a：b", "100%25", "#1", "two\nlines", "\udcff", "n" * 255, "é" * 127, " ", "-", "a\\b",
             "...", ".hidden", "e\u0301", "é", "É"]
    mounted = mount()
    populate(mounted, {f"{name}/{name}": name for name in names})
    mounted.remount()
    expected = {**dict.fromkeys(names), **{f"{name}/{name}": name for name in names}}
    assert contents(origin) == contents(mounted) == expected


@pytest.mark.concurrent
def test_eight_processes_append_to_one_unfetched_file(mount, origin):
    old = "old line\n" * 300_000
    populate(origin, {"f": old})
    mounted = mount(flush_delay="0s")
    mounted.sh("for p in {0..7}; do for i in {0..49}; do echo $p.$i >>f; done & done; wait")
    mounted.sync()
    text = (origin / "f").read_text()
    assert text.startswith(old)
    assert sorted(text[len(old):].split()) == sorted(
        f"{process}.{line}" for process in range(8) for line in range(50))


def test_two_mounts_append_to_one_log_in_turn(mount, origin):
    mounts = [mount(rules="f log\n", ttl="1h") for _ in range(2)]
    for turn in range(6):
        mounts[turn % 2].sh(f"echo {turn} >>f; stagefs sync .")
    assert contents(origin) == {"f": "0\n1\n2\n3\n4\n5\n"}


def test_two_mounts_append_to_one_file_and_both_are_kept(mount, origin):
    populate(origin, {"f": "old\n"})
    first, second = (mount(flush_delay="1h", ttl="1h") for _ in range(2))
    first.sh("cat f; echo first >>f")
    second.sh("cat f; echo second >>f")
    first.sync()
    message = second.sync(status=1).stderr
    found = contents(origin)
    assert found.pop("f") == "old\nfirst\n"
    (name, text), = found.items()
    assert name.startswith("f.conflict-") and name in message and text == "old\nsecond\n"
