"""hold, local, through, private, ttl and pin on a real mount. log, marker and pack have files of
their own."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from harness import contents, populate, random_bytes, wait_until


def let_the_flusher_pass(fs):
    """Whatever was due before this call has left when it returns."""
    (fs / "passed").write_text("")
    wait_until((fs.origin / "passed").exists, "the background flush")
    (fs / "passed").unlink()
    wait_until(lambda: not (fs.origin / "passed").exists(), "the background flush")


def test_a_live_mount_explains_its_rules(mount):
    fs = mount(profile="swift", rules="cache/ pin\n")
    (fs / "cache").mkdir()
    shown = fs.sh("stagefs rules cache r/info/a").stdout.splitlines()
    assert [line.split()[0] for line in shown] == [
        "cache", "flush", "pin", "r/info/a", "log", "private"]
    assert shown[2].endswith("mount1.rules:1: cache/ pin")
    assert "profile swift:" in shown[4]


def test_a_bad_rules_file_mounts_nothing(mount, work):
    fs = mount(start=False)
    (work / "bad").write_text("a log\nb hold local\n")
    result = fs.stagefs("mount", "--rules", "bad", fs.origin, fs.point, status=None)
    assert result.returncode and "bad:2: 'local' contradicts 'hold'" in result.stderr
    assert not fs.mounted()


@pytest.mark.parametrize("barrier", ["sync", "umount"])
def test_hold_waits_for_a_barrier_but_not_for_fsync(mount, origin, barrier):
    fs = mount(rules="job/** hold", flush_delay="0")
    fs.sh("mkdir -p job/d; echo x >job/d/f; ln -s f job/d/l; sync job/d/f")
    let_the_flusher_pass(fs)
    assert contents(origin) == {"job": None}
    getattr(fs, barrier)()
    assert contents(origin) == {"job": None, "job/d": None, "job/d/f": "x\n", "job/d/l": "-> f"}


def test_hold_leaves_with_the_task_that_made_it(mount, origin):
    fs = mount(rules="job/** hold", flush_delay="1h")
    fs.sh("mkdir -p job/other; echo x >job/other/f")
    fs.exec("mkdir job/gone job/failed; echo x >job/gone/f; rm -r job/gone\n"
            "echo why >job/failed/stderr; exit 3", status=3)
    assert contents(origin) == {"job": None, "job/failed": None, "job/failed/stderr": "why\n"}


@pytest.mark.parametrize("word", ["hold", "local"])
@pytest.mark.parametrize("release", ["mv job/d/f f", "mv job/d d", "ln job/d/f f"])
def test_a_file_follows_the_rule_of_its_current_path(mount, origin, word, release):
    fs = mount(rules=f"job/** {word}", flush_delay="0")
    fs.sh("mkdir -p job/d; echo x >job/d/f")
    let_the_flusher_pass(fs)
    fs.sh(release)
    name = "d/f" if release.endswith("d") else "f"
    wait_until((origin / name).exists, "the released file")
    assert (origin / name).read_text() == "x\n"
    assert os.listdir(origin / "job") == []


def test_local_never_leaves(mount, origin):
    fs = mount(rules="*.tmp local\nscratch/ local\nscratch/** local", flush_delay="1h")
    fs.exec("mkdir scratch; echo x >scratch/f; echo y >a.tmp; sync a.tmp\n"
            "echo z >b; mv b b.tmp; echo kept >c")
    fs.sync()
    assert fs.sh("cat scratch/f a.tmp b.tmp").stdout == "x\ny\nz\n"
    fs.umount()
    assert contents(origin) == {"c": "kept\n"}


def test_moving_a_fetched_file_to_a_local_name_keeps_its_bytes(mount, origin):
    populate(origin, {"f": "never read before"})
    fs = mount(rules="*.tmp local")
    fs.sh("mv f f.tmp")
    fs.sync()
    fs.evict()
    assert (fs / "f.tmp").read_text() == "never read before"
    fs.sh("mv f.tmp g")
    fs.sync()
    assert contents(origin) == {"g": "never read before"}


def test_through_is_at_the_origin_when_the_call_returns(mount, origin):
    fs = mount(rules="t/** through", flush_delay="1h")
    for step in ("mkdir -p t/d", "echo x >t/d/f", "echo y >>t/d/f", "truncate -s 3 t/d/f",
                 "ln -s f t/d/l", "mv t/d/f t/g", "ln t/g t/h", "mv t/d t/e", "rm t/h t/e/l",
                 "rmdir t/e", "echo z >outside; mv outside t/g"):
        fs.sh(step)
        assert contents(origin) == contents(fs), step
    os.chmod(fs / "t/g", 0o640)
    assert (origin / "t/g").stat().st_mode & 0o777 == 0o640


def test_through_reports_the_origins_refusal_to_close(mount, meter):
    fs = mount(origin=meter, rules="** through")
    with meter.refuse("write", "*", errno.EDQUOT), pytest.raises(OSError) as refusal:
        (fs / "f").write_text("kept")
    assert refusal.value.errno == errno.EDQUOT
    fs.sync()
    assert contents(meter.directory) == {"f": "kept"}


def create_exclusively(path):
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY))


@pytest.mark.concurrent
@pytest.mark.parametrize("take", [os.mkdir, create_exclusively])
def test_of_two_mounts_racing_under_through_exactly_one_wins(mount, origin, take):
    mounts, start = [mount(rules="lock* through", ttl="1h") for _ in range(2)], Barrier(2)

    def race(path):
        path.exists()
        start.wait()
        try:
            take(path)
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(2) as pool:
        for number in range(50):
            won = list(pool.map(race, [fs / f"lock{number}" for fs in mounts]))
            assert sorted(won) == [False, True]
    assert len(os.listdir(origin)) == 50


@pytest.mark.parametrize("take, release", [(os.mkdir, os.rmdir), (create_exclusively, os.unlink)])
def test_a_lock_under_through_passes_between_mounts(mount, take, release):
    one, other = (mount(rules="lock through", ttl="1h") / "lock" for _ in range(2))
    for _ in range(3):
        take(one)
        with pytest.raises(FileExistsError):
            take(other)
        release(one)
        one, other = other, one


def test_private_misses_do_not_ask_the_origin(mount, meter):
    populate(meter.directory, {"d/private-theirs": "x", "d/open-theirs": "x"})
    fs = mount(origin=meter, rules="d/private-* private", ttl="0")
    asked = meter.watch("*", "d/*-missing")
    fs.exec("! test -e d/private-missing && ! test -e d/open-missing")
    assert {request[1] for request in asked.seen} == {"d/open-missing"}
    assert sorted(os.listdir(fs / "d")) == ["open-theirs", "private-theirs"]
    assert (fs / "d/private-theirs").read_text() == "x"


def test_private_still_merges_and_finds_conflicts(mount, origin):
    populate(origin, {"p/d/f": "theirs", "p/d/g": "theirs"})
    fs = mount(rules="p/** private", flush_delay="1h")
    fs.sh("mkdir -p p/d; printf ours >p/d/f; printf ours >p/d/h")
    assert "p/d/f" in fs.sync(status=1).stderr
    found = contents(origin / "p/d")
    assert [found.pop(name) for name in "fgh"] == ["theirs", "theirs", "ours"]
    assert [(name.split("-")[0], text) for name, text in found.items()] == [("f.conflict", "ours")]


def test_ttl_overrides_the_mounts(mount, origin):
    names = "now", "mounts", "forever"
    populate(origin, {f"d/{name}": "old " for name in names})
    fs = mount(rules="now ttl=0\nforever ttl=forever", ttl="1h")
    assert fs.sh("cat d/now d/mounts d/forever").stdout == "old old old "
    populate(origin, {f"d/{name}": "newer " for name in names})
    assert fs.sh("cat d/now d/mounts d/forever").stdout == "newer old old "
    assert fs.exec("cat d/now d/mounts d/forever").stdout == "newer newer old "


def test_pin_survives_eviction_and_pressure(mount, meter):
    size = 1 << 20
    for name in "pinned", "plain", *range(12):
        (meter.directory / str(name)).write_bytes(random_bytes(size, str(name)))
    fs = mount(origin=meter, rules="pinned pin", cache_size="6M", ttl="1h")
    fs.sh("cat pinned plain {0..11} >/dev/null")
    fs.evict()
    for name, fetched in ("pinned", 0), ("plain", size):
        before = meter.counts()
        with open(fs / name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert file.read() == random_bytes(size, name)
        assert meter.counts(before)["bytes_read"] == fetched
