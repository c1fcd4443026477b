"""`stagefs meter`, and the trace file that it shares with mounts."""

import contextlib
import errno
import fcntl
import json
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import USER, contents, is_mounted, populate, run, stagefs, wait_until
from harness.faults import late
from harness.meter import Meter
from harness.mount import make_directory


@pytest.fixture
def start(sandbox, work, origin):
    meters = []

    def new(**options):
        name = f"meter{len(meters)}"
        meters.append(Meter(origin, work / name, sandbox.logs / name, **options))
        return meters[-1]

    yield new
    for each in meters:
        each.close()


def end(meter):
    run("fusermount3", "-u", meter.point)
    assert meter.process.wait() == 0


def test_each_call_is_counted_once_under_its_kind(start, origin):
    meter = start()
    os.chdir(meter.point)
    os.mkdir("d")
    with open("d/f", "wb", buffering=0) as file:
        file.write(b"abc")
        file.write(b"de")
        os.fsync(file.fileno())
    os.chmod("d/f", 0o600)
    os.link("d/f", "d/g")
    os.rename("d/g", "h")
    os.symlink("h", "s")
    assert os.readlink("s") == "h"
    with open("h", "rb", buffering=0) as file:
        assert file.read(5) == b"abcde"
    os.unlink("d/f")
    os.rmdir("d")
    assert sorted(os.listdir()) == ["h", "s"]
    os.statvfs(".")

    counts = meter.counts()
    assert counts.pop("total") == 16 + counts.pop("getattr")
    assert counts == dict(mkdir=1, create=1, write=2, fsync=1, setattr=1, link=1, rename=1,
                          symlink=1, readlink=1, open=1, read=1, unlink=1, rmdir=1, readdir=1,
                          statfs=1, changes=8, bytes_read=5, bytes_written=5)
    assert contents(origin) == {"h": "abcde", "s": "-> h"}


def test_the_counts_cost_nothing_and_cannot_be_written(start, origin):
    meter = start()
    assert meter.counts() == meter.counts()
    with pytest.raises(PermissionError):
        (meter.point / ".meter").write_text("x")
    assert contents(origin) == {}


def test_a_meter_ends_cleanly_with_a_file_still_open(start, origin):
    meter = start()
    held = os.open(meter.point / "f", os.O_CREAT | os.O_RDWR)
    os.write(held, b"x")
    meter.process.terminate()
    assert meter.process.wait() == 0 and contents(origin) == {"f": "x"}
    with contextlib.suppress(OSError):
        os.close(held)


@pytest.mark.once
@pytest.mark.unsanitized
def test_a_signal_just_before_libfuse_waits_is_not_slept_through(start, work, monkeypatch):
    first = f'open("{work}/waiting", O_CREAT | O_EXCL, 0600) >= 0'
    monkeypatch.setenv("LD_PRELOAD", str(late(work, "sem_wait", "void *semaphore", first, 5)))
    meter = start()
    wait_until((work / "waiting").exists, "libfuse's wait")
    time.sleep(0.5)  # A worker that is still busy with the handshake would end the loop.
    meter.process.terminate()
    assert meter.process.wait(30) == 0


def test_asking_for_the_birth_time_is_answered(start):
    assert run("stat", "-c", "%F %w", start().point).stdout == "directory -\n"


def test_latency_delays_every_request(start):
    meter = start(latency="20ms")
    began = time.monotonic()
    for number in range(5):
        (meter.point / str(number)).mkdir()
    assert time.monotonic() - began >= 0.02 * meter.counts()["total"] >= 0.2


def test_meters_of_one_directory_share_the_cap(start):
    meters = [start(max_ops=100) for _ in range(3)]
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda meter: [os.statvfs(meter.point) for _ in range(15)], meters))
    assert time.monotonic() - began >= (3 * 15 - 1) / 100
    for meter in meters:
        end(meter)
    assert not os.listdir("/dev/shm")


def test_locks_hold_across_meters(start, origin):
    populate(origin, {"f": ""})
    with open(start().point / "f", "w") as one, open(start().point / "f", "w") as other:
        for lock in fcntl.flock, fcntl.lockf:
            lock(one, fcntl.LOCK_EX)
            with pytest.raises(BlockingIOError):
                lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock(one, fcntl.LOCK_UN)
            lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("verdict, left", [(errno.EDQUOT, {}), (-errno.EDQUOT, {"d": None})])
def test_the_referee_fails_a_request_before_or_after_it_is_served(start, origin, verdict, left):
    meter = start()
    with meter.refuse("mkdir", "d", verdict), pytest.raises(OSError) as caught:
        (meter.point / "d").mkdir()
    assert (caught.value.errno, contents(origin)) == (errno.EDQUOT, left)


def test_a_user_meters_in_the_background_and_gets_the_counts_at_the_end(work, origin):
    point = make_directory(work / "point", USER)
    make_directory(origin, USER)
    stagefs("meter", "--stats", "counts.json", "origin", "point", user=USER)
    run("mkdir", point / "d", user=USER)
    run("fusermount3", "-u", point, user=USER)
    wait_until(lambda: (work / "counts.json").read_text().endswith("}\n"))
    assert json.loads(stagefs("report", "--json", "counts.json").stdout)["metered"]["changes"] == 1


@pytest.mark.concurrent
def test_overlapping_spans_get_tracks_of_their_own_and_paths_stay_whole(start, work, origin):
    names = ["plain", 'quo"te', "new\nline", "back\\slash", os.fsdecode(b"\xff"), "é"]
    populate(origin, dict.fromkeys(names, ""))
    meter = start(latency="100ms", trace=work / "trace.json")
    began = time.time()
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: (meter.point / name).read_bytes(), names))
    end(meter)

    spans = [event for event in json.loads((work / "trace.json").read_text()) if event["ph"] == "X"]
    tracks = defaultdict(list)
    for span in spans:
        tracks[span["tid"]].append((span["ts"], span["ts"] + span["dur"]))
        assert span["dur"] >= 100_000 and began - 1 < span["ts"] / 1e6 < time.time()
    assert len(tracks) > 1
    for track in map(sorted, tracks.values()):
        assert all(earlier[1] <= later[0] for earlier, later in zip(track, track[1:]))
    assert {span["args"]["path"] for span in spans if span["name"] == "open"} == {
        "plain", 'quo"te', r"new\x0aline", r"back\x5cslash", r"\xff", "é"}


@pytest.mark.parametrize("arguments, status, message", [
    ("origin", 2, "an argument is missing"),
    ("--latency soon origin point", 2, "a duration such as"),
    ("--max-ops -1 origin point", 2, "a whole number"),
    ("--referee near origin point", 2, "an absolute path"),
    ("absent point", 1, "cannot open the directory absent"),
    ("origin absent", 1, "cannot mount on absent"),
    (". point", 1, "would wait for itself"),
    ("--stats absent/f origin point", 1, "cannot write absent/f"),
    ("--trace absent/f origin point", 1, "cannot write the trace absent/f")])
def test_bad_input_is_named_and_mounts_nothing(work, origin, arguments, status, message):
    point = make_directory(work / "point")
    assert message in stagefs("meter", *arguments.split(), status=status).stderr
    assert not is_mounted(point, kind="fuse.stagefs-meter")


def test_the_peak_rate_is_that_of_the_busiest_second(origin, sandbox):
    meter = Meter(origin, sandbox.work / "slow", sandbox.logs / "slow", max_ops=50)
    for number in range(100):
        assert not (meter.point / f"missing{number}").exists()
    counts = json.loads((meter.point / ".meter").read_text())
    assert counts["total"] >= 100 and 0 < counts["peak_rate"] <= 55
