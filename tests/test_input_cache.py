"""--input-cache on a directory: what a later mount fetches, and what it must not be given."""

import errno
import os
import pwd
import time

import pytest

from harness import (
    OTHER_USER, SOURCE, USER, fails_with, next_tick, populate, random_bytes, run, sh, stagefs,
    wait_until,
)
from harness.faults import bytes_used, preload, small_tmpfs
from harness.mount import make_directory

MIB = 1 << 20
FILES = {"d/small": b"small", "d/medium": random_bytes(70_000, 1), "big": random_bytes(3 * MIB + 5)}


@pytest.fixture
def shifted(work):
    """The variables under which the origin's files seem to have changed that many seconds later."""
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", work / "shifted.so",
        SOURCE / "tests/harness/shifted_ctimes.c")
    return lambda seconds=-3600: {**preload(work / "shifted.so"), "CTIME_SHIFT": str(seconds)}


@pytest.fixture
def inputs(work):
    """A directory for every user's cache."""
    make_directory(work / "inputs").chmod(0o1777)
    return work / "inputs"


@pytest.fixture
def job(mount, origin, inputs, shifted):
    """Another mount with the same cache, of an origin whose files are old."""
    populate(origin, FILES)
    return lambda **options: mount(**{"input_cache": inputs, "ttl": "1h", "env": shifted(),
                                      **options})


def read_all(fs):
    return {name: (fs / name).read_bytes() for name in FILES}


def test_a_second_job_neither_opens_nor_reads_at_the_origin(job, meter):
    first = job(origin=meter)
    assert read_all(first) == FILES
    first.umount()
    second = job(origin=meter)
    with meter.watch("open read") as watch:
        assert read_all(second) == FILES
    assert [seen for seen in watch.seen if seen[1] in FILES] == []
    cache = second.status()["input_cache"]
    assert cache["bytes_served"] == sum(map(len, FILES.values())) <= cache["used"]
    assert cache["hits"] >= len(FILES) and cache["misses"] == 0
    assert f"hits: {cache['hits']} " in stagefs("status", second).stdout


@pytest.mark.once
def test_a_change_that_keeps_size_and_mtime_is_seen(job, origin):
    read_all(job())
    before = (origin / "d/small").stat()
    next_tick()
    (origin / "d/small").write_bytes(b"other")
    os.utime(origin / "d/small", ns=(before.st_atime_ns, before.st_mtime_ns))
    second = job()
    assert read_all(second) == {**FILES, "d/small": b"other"}
    assert second.sent()["bytes_read"] == 5


@pytest.mark.once
def test_a_file_that_changes_while_it_is_fetched_is_not_kept_as_its_old_version(job, meter, origin):
    with meter.hold("read", "d/small") as held:
        reader = job(origin=meter).spawn("cat d/small >/dev/null")
        held.wait()
        next_tick()
        with open(origin / "d/small", "r+b") as file:
            file.write(b"other")
    assert reader.wait() == 0
    second = job(origin=meter)
    assert (second / "d/small").read_bytes() == b"other" and second.sent()["bytes_read"] == 0


@pytest.mark.once
def test_a_version_that_has_not_settled_is_not_kept(job, shifted, inputs):
    for _ in range(2):
        fs = job(env=shifted(3600))
        assert (fs / "d/small").read_bytes() == b"small"
        assert fs.sent()["bytes_read"] == 5
    assert list(inputs.glob("*/*.copy")) == []


def test_a_write_changes_no_other_mounts_bytes(job, origin):
    first, second = job(flush_delay="1h"), job()
    read_all(first)
    with open(first / "big", "r+b") as file:
        file.write(b"changed")
    assert read_all(second) == FILES
    first.sync()
    assert (job() / "big").read_bytes() == b"changed" + FILES["big"][7:]


@pytest.mark.parametrize("cached", [4096, None], ids=["part", "all"])
def test_a_handle_keeps_a_file_that_is_replaced(job, origin, cached):
    with open(job() / "big", "rb", buffering=0) as file:
        file.read(cached)
    with open(job() / "big", "rb") as file:
        (origin / "big").unlink()
        (origin / "big").write_bytes(b"new")
        assert file.read() == FILES["big"]


@pytest.mark.once
def test_a_part_is_fetched_once(job):
    first, second = job(), job()
    with open(first / "big", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 10, 2 * MIB) == FILES["big"][2 * MIB:][:10]
    wait_until(lambda: not first.status()["fetching"], "the read-ahead")
    assert (second / "big").read_bytes() == FILES["big"]
    assert 0 < second.status()["input_cache"]["bytes_served"]
    assert second.sent()["bytes_read"] < len(FILES["big"])


@pytest.mark.once
@pytest.mark.concurrent
@pytest.mark.parametrize("killed", [False, True], ids=["alive", "killed"])
def test_a_mount_waits_for_the_one_that_is_fetching(job, meter, killed):
    first, second = job(origin=meter), job(origin=meter)
    (second / "d/medium").stat()
    with meter.hold("read", "d/medium") as held:
        readers = [first.spawn("cat d/medium >/dev/null")]
        held.wait()
        readers.append(second.spawn(f"cmp d/medium {meter.directory}/d/medium"))
        wait_until(lambda: second.status()["fetching"], "the second fetch")
        if killed:
            os.kill(first.pid, 9)
    assert [reader.wait() == 0 for reader in readers] == [not killed, True]
    assert second.sent()["bytes_read"] == (len(FILES["d/medium"]) if killed else 0)


@pytest.mark.once
@pytest.mark.slow
def test_a_stopped_mount_holds_nobody_up_for_long(job, meter):
    first, second = job(origin=meter), job(origin=meter)
    with meter.hold("read", "d/medium") as held:
        first.spawn("cat d/medium >/dev/null")
        held.wait()
        os.kill(first.pid, 19)
    assert read_all(second) == FILES
    first.kill()


@pytest.mark.once
def test_the_oldest_files_go_at_the_limit(job, origin, inputs):
    files = {str(number): random_bytes(200_000, number) for number in range(12)}
    populate(origin, files)
    fs = job(input_cache_size="1M")
    for name, data in files.items():
        next_tick()
        assert (fs / name).read_bytes() == data
        assert bytes_used(inputs) <= MIB + 4096
    second = job(input_cache_size="1M")
    assert (second / "11").read_bytes() == files["11"] and second.sent()["bytes_read"] == 0
    assert (second / "0").read_bytes() == files["0"] and second.sent()["bytes_read"] == 200_000
    assert read_all(second) == FILES and bytes_used(inputs) <= MIB + 4096
    second.umount(), fs.umount()
    assert job(input_cache_size="100K").status()["input_cache"]["used"] <= 100 << 10


@pytest.mark.once
def test_a_full_or_vanished_disk_fails_no_read(job, work):
    disk = small_tmpfs(work / "disk", "1M")
    fs = job(input_cache=disk, input_cache_size="1G")
    assert read_all(fs) == FILES
    assert os.statvfs(disk).f_bavail > 0
    sh(f"cat /dev/zero >{disk}/rest || :")
    assert read_all(job(input_cache=disk)) == FILES
    fs.evict()
    sh(f"rm -r {disk}/*")
    assert read_all(fs) == FILES
    wait_until(lambda: "cannot write to the input cache" in fs.log(), "the warning")


@pytest.mark.once
def test_each_user_has_a_private_directory(job, inputs):
    for user in USER, OTHER_USER:
        fs = job(user=user)
        assert fs.sh("cat d/small").stdout == "small" and fs.sent()["bytes_read"] == 5
    assert len(list(inputs.glob("*/*.copy"))) == 2
    assert [path for path in inputs.rglob("*") if path.stat().st_mode & 0o77] == []


@pytest.mark.once
@pytest.mark.parametrize("making", ["mkdir -m 777 $d; chown daemon $d", "ln -s ../open $d",
                                    "mkdir -m 770 $d; chown nobody $d"])
def test_a_directory_that_is_not_private_is_not_used(job, inputs, work, making):
    make_directory(work / "open", USER).chmod(0o700)
    taken = inputs / f"stagefs-inputs-{pwd.getpwnam(USER).pw_uid}"
    sh(f"d={taken}; {making}")
    fs = job(user=USER)
    assert fs.sh("cat d/small").stdout == "small"
    assert os.listdir(taken) == []
    wait_until(lambda: "not a private directory" in fs.log(), "the warning")


@pytest.mark.once
def test_a_shared_mount_serves_nobody_what_another_fetched(job, meter):
    assert job(origin=meter, allow_other=True).sh("cat d/small", user=USER).stdout == "small"
    with meter.refuse("open", "d/small", errno.EACCES):
        fs = job(origin=meter, allow_other=True)
        assert "Permission denied" in fs.sh("cat d/small", user=OTHER_USER, status=1).stderr
    fs = job(origin=meter, allow_other=True)
    assert fs.sh("cat d/small", user=USER).stdout == "small" and fs.sent()["bytes_read"] == 0


@pytest.mark.once
def test_a_file_that_the_origin_now_refuses_is_not_served(job, meter, origin):
    read_all(job(origin=meter))
    next_tick()
    (origin / "d/small").chmod(0o644)  # As an ACL would, it moves only the ctime.
    with meter.refuse("open", "d/small", errno.EACCES), fails_with(errno.EACCES):
        (job(origin=meter) / "d/small").read_bytes()


@pytest.mark.once
def test_a_manifests_file_is_kept_until_its_ctime_moves(job, work):
    source = work / "source"
    source.write_text("first")
    (work / "manifest").write_text(f"in\t{source}\n")
    time.sleep(2.1)

    def read():
        fs = job(origin="null:", inputs=work / "manifest")
        return (fs / "in").read_text(), fs.sent()["bytes_read"]

    assert [read(), read()] == [("first", 5), ("first", 0)]
    sh(f"touch -r {source} time; printf other >{source}; touch -r time {source}")
    assert read() == ("other", 5)


@pytest.mark.once
def test_run_and_a_mount_on_demand_share_it(job, origin, work, inputs, shifted):
    (work / "conf").write_text(f"input-cache = {inputs}\ninput_cache_size = 10M\n")
    stagefs("run", origin, origin, "--", "cat", origin / "d/small",
            env={**shifted(), "STAGEFS_CONFIG": work / "conf"})
    said = stagefs("exec", "--", "sh", "-c", "cat d/small; stagefs status", cwd=origin,
                   env={**shifted(), "STAGEFS_ORIGIN": origin, "STAGEFS_INPUT_CACHE": inputs})
    assert said.stdout.startswith("small") and "hits: 1 (5 B), misses: 0" in said.stdout


@pytest.mark.once
@pytest.mark.parametrize("place, said", [("no/such", "No such file"), ("file", "Not a directory"),
                                         ("point/in", "lies in the mount point")])
def test_a_wrong_place_is_refused(origin, work, place, said):
    populate(work, {"file": "", "point": None})
    error = stagefs("mount", "--input-cache", place, origin, "point", status=1).stderr
    assert said in error and "--input-cache" in error
