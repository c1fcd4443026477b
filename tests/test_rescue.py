"""The rescue archive: making one when time is short, and delivering it from any node."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import struct
import subprocess

import pytest

from harness import (
    OTHER_USER, USER, Meter, assert_same_tree, contents, populate, random_bytes, run, snapshot,
    spawn, stagefs, wait_until,
)
from harness.faults import CHANGES, MIB, AtCalls, preceded, preload
from harness.mount import make_directory
from test_sweeps import INPUTS, RULES, STEPS, append, move, write

pytestmark = pytest.mark.once
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
RESULTS = {f"out/{n}": f"{n}\n" for n in range(20)}
WRITE_RESULTS = "for n in {0..19}; do echo $n >out/$n; done"
# All that it starts, and its /dev/shm, end with it.
ON_A_NODE = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c",
             'mount -t tmpfs own /dev/shm && exec "$@"', "node")


@pytest.fixture
def meter(sandbox, origin):
    made = Meter(origin, sandbox.work / "meter", sandbox.logs / "meter", cache="1h")
    yield made
    made.close()


def archives(origin):
    return sorted(origin.glob(".stagefs-rescue-*/*.rescue"))


def states():
    return json.loads(stagefs("list", "--json").stdout)


@contextlib.contextmanager
def only_archives(meter):
    """The origin takes no change but to an archive."""
    with meter.refuse(CHANGES, "*", errno.EDQUOT), meter.watch("*", "*.stagefs-rescue-*"), \
            meter.watch("fsync close", ""):
        yield


def leave_archive(meter, mount, script=WRITE_RESULTS, **options):
    """Returns the archive of a mount that has ended, none of whose changes are delivered."""
    mounted = mount(origin=meter, flush_delay="1h", **options)
    make_directory(meter.point / "out")
    mounted.sh(script)
    mounted.kill()
    with only_archives(meter):
        result = mounted.stagefs("recover", "--rescue", "--state", mounted.state, status=1)
    archive, = archives(meter.directory)
    assert f"safe in {meter.point / archive.relative_to(meter.directory)}" in result.stderr
    assert not mounted.state.exists()
    return archive


def test_the_next_job_on_another_node_finds_what_a_time_limit_cut_off(meter, origin, work):
    point = make_directory(work / "point")
    populate(origin, {"out": None})
    script = (f"cd {point}; trap 'echo step >checkpoint; exit' TERM; {WRITE_RESULTS}; "
              "echo ready; sleep 1000 & wait")
    with meter.refuse("create mkdir", "out/*", errno.ETIMEDOUT):
        job = spawn(*ON_A_NODE, "bash", "-c", '"$@" & read -r; kill $!; wait', "node",
                    "stagefs", "run", "--flush-delay=1h", meter, point, "bash", "-c", script,
                    **PIPES)
        assert job.stdout.readline() == "ready\n"
        print(file=job.stdin, flush=True)
        assert any("are safe in" in line for line in job.stderr)
        job.kill()
        job.communicate()
    shown = json.loads(stagefs("status", "--json", meter).stdout)
    assert shown["entries"] >= 20 and shown["format"] == 1
    wait_until(lambda: f"stagefs recover {meter}" in stagefs("status", meter).stdout, "the lock")
    seen = stagefs("run", meter, point, "sh", "-c", f"cd {point}; cat checkpoint; ls -A out .")
    assert sorted(seen.stdout.split()) == sorted(
        ["step", ".:", "checkpoint", "out", "out:", *map(str, range(20))])
    assert contents(origin) == {"out": None, "checkpoint": "step\n", **RESULTS}
    assert states() == []


@pytest.mark.parametrize("ending", ["signal", "umount"])
def test_a_mount_that_is_ended_in_a_hurry_is_rescued_and_delivers(meter, origin, mount, ending):
    populate(origin, {"out": None})
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh(WRITE_RESULTS)
    with meter.refuse("create mkdir", "out/*", errno.ETIMEDOUT):
        if ending == "signal":
            mounted.process.terminate()
            ender = mounted.process
        else:
            ender = spawn("stagefs", "umount", "--rescue", "--timeout=1h", mounted.point)
        wait_until(lambda: archives(origin), "the archive")
    assert ender.wait() == 0, mounted.log()
    assert contents(origin) == {"out": None, **RESULTS} and not mounted.state.exists()


def slow_job(meter, work, script=WRITE_RESULTS, handler=":", node=ON_A_NODE):
    """A job that has had its SIGTERM and goes on, until it gets another line. Returns once it has a
    standby."""
    point = make_directory(work / "point")
    script = (f"cd {point}; trap '' TERM; {script}; echo ready; read -r; {handler}; echo handled; "
              "read -r")
    job = spawn(*node, "bash", "-c", '"$@" <&0 & read -r <"$0"; kill $!; wait $!', work / "fifo",
                "stagefs", "run", "--flush-delay=1h", "--grace=1h", "--rule=tmp/** local",
                "--rule=*.log log", meter, point, "bash", "-c", script, **PIPES)
    assert job.stdout.readline() == "ready\n"
    (work / "fifo").write_text("\n")
    assert any("has a copy of" in line for line in job.stderr)
    return job


def go_on(job):
    print(file=job.stdin, flush=True)
    return job.stdout.readline()


@pytest.fixture
def stalled(meter, origin, work):
    """The results cannot be flushed."""
    populate(origin, {"out": None})
    os.mkfifo(work / "fifo")
    with meter.refuse("create mkdir", "out/*", errno.ETIMEDOUT) as refusal:
        yield refusal


@pytest.mark.concurrent
def test_a_job_that_ignores_sigterm_is_safe_while_it_runs(meter, origin, work, stalled):
    job = slow_job(
        meter, work, f"{WRITE_RESULTS}; mkdir tmp; echo hush-hush >tmp/a; echo late >tmp/b; "
        "exec 5>out/open; echo part >&5; echo one >>run.log",
        "echo new >out/1; rm out/2; mv tmp/b out/b; echo two >>run.log; sync run.log")
    assert go_on(job) == "handled\n"
    job.kill()
    job.communicate()
    stalled.end()
    archive, = archives(origin)
    assert b"hush-hush" not in archive.read_bytes()
    stagefs("recover", meter)
    expected = {"out": None, "tmp": None, **RESULTS, "out/1": "new\n", "out/b": "late\n",
                "out/open": "part\n", "run.log": "one\ntwo\n"}
    del expected["out/2"]
    assert contents(origin) == expected


@pytest.mark.parametrize("ending", ["flush", "handover", "kill"])
def test_the_state_outranks_its_standby(meter, origin, work, stalled, ending):
    job = slow_job(meter, work, handler="echo step >out/checkpoint", node=())
    standby, = archives(origin)
    assert go_on(job) == "handled\n"
    if ending == "flush":
        stalled.end()
        stagefs("sync", work / "point")
        wait_until(lambda: not archives(origin), "the standby's removal")
    if ending == "kill":
        os.kill(states()[0]["pid"], signal.SIGKILL)
    print(file=job.stdin, flush=True)
    if ending != "flush":
        wait_until(lambda: archives(origin) not in ([], [standby]) and not standby.exists(),
                   "the last archive")
    stalled.end()
    assert "conflict" not in job.communicate()[1]
    assert contents(origin) == {"out": None, "out/checkpoint": "step\n", **RESULTS}
    assert states() == []


REWRITER = ("(while :; do for n in 1 2 3; do seq $((RANDOM % 3000)) >out/t; mv out/t out/r$n; "
            "seq $((RANDOM % 3000)) >out/w$n; done; done) >/dev/null 2>&1 & :")


@pytest.mark.concurrent
def test_a_standby_is_sound_beside_writers(meter, origin, work, stalled):
    job = slow_job(meter, work, f"{WRITE_RESULTS}; {REWRITER}",
                   "for n in {1..20}; do echo $n >f; sync f; done")
    assert go_on(job) == "handled\n"
    job.kill()
    job.communicate()
    stalled.end()
    stagefs("recover", meter)
    found = contents(origin)
    assert found["f"] == "20\n" and RESULTS.items() <= found.items()
    for name in found.keys() & {"out/r1", "out/r2", "out/r3"}:
        assert found[name] == "".join(f"{n + 1}\n" for n in range(found[name].count("\n")))


def test_where_no_archive_can_be_written_the_flush_goes_on(meter, origin, mount):
    populate(origin, {"out": None})
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh(WRITE_RESULTS)
    mounted.kill()
    with meter.refuse("write", ".stagefs-rescue-*", errno.EDQUOT):
        result = stagefs("recover", "--rescue", "--state", mounted.state)
    assert "there is no rescue archive" in result.stderr and "quota" in result.stderr
    assert contents(origin) == {"out": None, **RESULTS}


def test_an_archive_is_private_and_lacks_local_files(origin, mount):
    out = make_directory(origin / "out", USER)
    mounted = mount(user=USER, flush_delay="1h", rules="scratch local")
    mounted.sh(f"{WRITE_RESULTS}; echo hush-hush >scratch; truncate -s 64M out/sparse")
    mounted.kill()
    os.chown(out, 0, 0)
    stagefs("recover", "--rescue", "--state", mounted.state, status=1)
    make_directory(out, USER)
    archive, = archives(origin)
    assert archive.stat().st_mode & 0o077 == archive.parent.stat().st_mode & 0o077 == 0
    assert b"hush-hush" not in archive.read_bytes() and archive.stat().st_size < MIB
    before = snapshot(origin)
    assert "no rescue archive" in stagefs("recover", origin).stderr
    assert mount(origin=origin).sh("ls -A . out").stdout.split() == [".:", "out", "out:"]
    assert_same_tree(origin, before)
    assert json.loads(stagefs("status", "--json", origin).stdout)["archive"] == str(archive)
    stagefs("recover", origin, user=USER)
    assert sorted(os.listdir(origin)) == ["out"] and (origin / "out/3").owner() == USER
    assert (out / "sparse").stat().st_size == 64 * MIB


def test_looking_for_archives_takes_one_request(meter, mount):
    with meter.watch("*", ".stagefs-*") as requests:
        mount(origin=meter).umount()
    assert len(requests.seen) == 1


def flip(offset):
    def damage(archive):
        data = bytearray(archive.read_bytes())
        data[offset] ^= 1
        archive.write_bytes(data)
    return damage


def renumber(archive):
    with open(archive, "r+b") as file:
        file.seek(16)
        file.write(struct.pack("=Q", 2))


def replace_by_link(archive):
    archive.symlink_to(shutil.move(archive, archive.parent / "elsewhere"))


def test_a_damaged_or_planted_archive_is_named_and_changes_nothing(meter, origin, mount, work):
    archive, point = leave_archive(meter, mount), make_directory(work / "point")
    whole = archive.read_bytes()
    for damage, words in [
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(whole[:-1]), "cut short"),
        (lambda path: path.write_bytes(random_bytes(9000)), "does not begin as one"),
        (flip(30), "checksum"), (flip(4096 + 6), "impossible size"), (flip(-1), "checksum"),
        (renumber, "has format 2"),
        (lambda path: shutil.chown(path, OTHER_USER), "belongs to another user"),
        (lambda path: path.chmod(0o666), "others may write"),
        (replace_by_link, "wrong type"),
    ]:
        damage(archive)
        before = snapshot(origin)
        for command in ("recover", origin), ("run", origin, point, "true"):
            errors = stagefs(*command, status=1).stderr
            assert str(archive) in errors and words in errors
            assert "is damaged" not in errors or f"--copy-to DIR {origin}'" in errors
        assert_same_tree(origin, before)
        assert states() == []
        archive.unlink()
        archive.write_bytes(whole)
        archive.chmod(0o600)


@pytest.mark.parametrize("lost", [0, 1])
def test_the_way_out_of_a_damaged_archive(meter, origin, mount, work, lost):
    archive = leave_archive(meter, mount)
    last_body = max(archive.read_bytes().rfind(struct.pack("=IIQQ", 6, 0, 0, size))
                    for size in (2, 3)) + 24
    if lost:
        os.truncate(archive, last_body + 1)
    else:
        flip(30)(archive)
        flip(4096 + 9)(archive)
    saved = stagefs("recover", "--copy-to", work / "copy", origin, status=1)
    assert "is damaged" in saved.stderr
    assert len(RESULTS.items() - contents(work / "copy").items()) == lost
    assert contents(work / "copy").items() <= {"out": None, **RESULTS}.items()
    shutil.move(archive, work / "copy")
    mount(origin=origin)


def test_a_mount_that_waits_for_a_delivery_says_how_much_is_left(meter, mount, work):
    leave_archive(meter, mount)
    with meter.hold("create mkdir", "out*"):
        job = spawn("stagefs", "run", meter, make_directory(work / "point"), "true", **PIPES)
        assert "delivering 2" in job.stderr.readline()
        assert "the mount starts once the rest is delivered: 2" in job.stderr.readline()
    assert job.wait() == 0


def test_another_user_cannot_plant_a_directory_of_archives_or_block_a_mount(meter, origin, mount,
                                                                            work):
    planted = leave_archive(meter, mount).parent
    shutil.chown(planted, OTHER_USER)
    before = snapshot(origin)
    for errors in (stagefs("recover", origin, status=1).stderr,
                   stagefs("status", origin, status=1).stderr,
                   stagefs("run", origin, make_directory(work / "point"), "true").stderr):
        assert f"{planted} is not used" in errors
    assert_same_tree(origin, before)


def test_no_mount_serves_without_the_changes_of_an_archive(meter, origin, mount, work):
    archive, point = leave_archive(meter, mount), make_directory(work / "point")
    with only_archives(meter):
        errors = stagefs("mount", meter, point, status=1).stderr
    assert archive.name in errors and "Disk quota exceeded" in errors and states() == []
    with meter.refuse(CHANGES, "*", errno.EROFS):
        stagefs("recover", "--copy-to", work / "copy", meter)
    assert contents(work / "copy") == {"out": None, **RESULTS} and states() == []
    stagefs("recover", meter)
    assert contents(origin) == {"out": None, **RESULTS}


def test_only_one_of_two_mounts_delivers_and_both_show_it_all(meter, origin, mount, work):
    populate(origin, {"run.log": "earlier\n"})
    leave_archive(meter, mount, f"{WRITE_RESULTS}; echo once >>run.log", rules="*.log log")
    point = make_directory(work / "point")
    words = (*ON_A_NODE, "stagefs", "run", meter, point, "sh", "-c",
             f"cd {point}; cat run.log; ls out | wc -l")
    with meter.hold("write", "run.log") as held:
        first = spawn(*words, **PIPES)
        held.wait()
        second = spawn(*words, **PIPES)
        assert "waiting for the process" in second.stderr.readline()
        assert json.loads(stagefs("status", "--json", meter).stdout)["delivering"]
        assert "another process" in run(*ON_A_NODE, "stagefs", "recover", "--timeout=0s", meter,
                                        status=1).stderr
    for job in first, second:
        assert job.communicate()[0] == "earlier\nonce\n20\n" and job.returncode == 0
    assert contents(origin) == {"out": None, "run.log": "earlier\nonce\n", **RESULTS}


def test_a_marker_and_a_removal_wait_for_the_files_of_an_archive(meter, origin, mount):
    populate(origin, {"old": "last checkpoint"})
    leave_archive(meter, mount, f"{WRITE_RESULTS}; touch all.done; rm old", rules="*.done marker")
    with meter.refuse("rename link", "out/7", errno.EDQUOT):
        stagefs("recover", meter, status=1)
    assert (origin / "old").exists() and not (origin / "all.done").exists()
    stagefs("recover", meter)
    assert contents(origin) == {"out": None, "all.done": "", **RESULTS}


def test_a_delivery_keeps_both_versions_of_a_file_and_reports_that_once(meter, origin, mount):
    leave_archive(meter, mount)
    populate(origin, {"out/1": "1\n", "out/2": "theirs"})
    errors = stagefs("recover", origin, status=1).stderr
    assert errors.count("out/2") == 1 and "out/1" not in errors
    ours, = origin.glob("out/*.conflict-*")
    assert contents(origin) == {"out": None, **RESULTS, "out/2": "theirs",
                                f"out/{ours.name}": "2\n"}


# A file that is changed but never read whole, and whose copy at the origin then goes.
MORE_INPUTS = {**INPUTS, "in/large": random_bytes(3 * MIB, 4), "in/turned": "one", "out2": None}
MORE_STEPS = [*filter(None, STEPS), write("in/large", b"patch", at=2 * MIB),
              move("in/large", "out2/large"), write("in/large", b"another"),
              move("in/turned", "in/turned.1"), write("in/turned", b"two"),
              append("run.log", b"three\n")]


class KillSweep:
    """A rescue is killed at one call with its node, and so is the next node's delivery."""

    def __init__(self, work, meter, mount):
        self.meter = meter
        self.mount = mount(origin=meter, rules=RULES, flush_delay="1h", ttl="1h", start=False)
        populate(work / "plain", MORE_INPUTS)
        for step in MORE_STEPS:
            step(work / "plain")
        self.expected = snapshot(work / "plain", ignore=["mtime"])

    def killed_at(self, number, verdict, *words):
        node = spawn(*ON_A_NODE, "stagefs", "recover", *words, **PIPES)
        fault = AtCalls(CHANGES, [number], verdict, node.kill)
        with self.meter.interfere(fault):
            errors = node.communicate()[1]
        self.meter.interferences.remove(fault)
        assert fault.seen or node.returncode == 0, errors
        return fault.seen

    def run(self, number):
        """Returns whether there was such a call."""
        mount, origin = self.mount, self.meter.directory / str(number)
        populate(origin, MORE_INPUTS)
        mount.origin = self.meter.point / str(number)
        mount.start()
        for step in MORE_STEPS:
            step(mount.path)
        mount.kill()
        # It would lead the other nodes to the state.
        run("umount", "--lazy", mount.point)
        verdict = errno.EIO if number % 3 == 0 else 0
        seen = self.killed_at(number, verdict, "--rescue", "--state", mount.state)
        self.killed_at(number // 3, 0, mount.origin)
        if number % 2:
            run(*ON_A_NODE, "stagefs", "recover", mount.origin)
        # The first node's state has survived, and must not deliver anything again.
        if (mount.state / "stagefs.lock").exists() and number % 4 < 2:
            stagefs("recover", "--state", mount.state)
        mount.start().umount()
        for draft in origin.glob(".stagefs-rescue-*/*.part"):
            draft.unlink()
            draft.parent.rmdir()
        try:
            assert_same_tree(origin, self.expected, ["mtime"])
        except AssertionError as error:
            raise AssertionError(f"after a kill at call {number}, {seen}") from error
        shutil.rmtree(origin)
        return bool(seen)


def test_kills_lose_and_duplicate_nothing(work, meter, mount):
    sweep = KillSweep(work, meter, mount)
    assert all(map(sweep.run, [3, 6, 41, 76, 103]))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_kill_at_every_call(work, meter, mount):
    sweep = KillSweep(work, meter, mount)
    assert len([*itertools.takewhile(sweep.run, itertools.count())]) >= 100


@pytest.mark.slow
def test_without_locks_a_holder_is_waited_for_until_it_falls_silent(meter, origin, mount, work):
    leave_archive(meter, mount, f"{WRITE_RESULTS}; echo once >>run.log", rules="*.log log")
    lockless = preload(preceded(work, "fcntl64", "int fd, int command, long argument",
                                "if (command == F_SETLK) return 0;"))
    with meter.refuse("create mkdir", "[!.]*", errno.ETIMEDOUT) as refused:
        first = spawn("stagefs", "recover", "--persist", meter, **PIPES)
        refused.wait()
        other = *ON_A_NODE, "stagefs", "recover", origin
        assert "another process" in run(*other, "--timeout=12s", env=lockless, status=1).stderr
        holder = states()[0]["pid"]
        os.kill(holder, signal.SIGSTOP)
        run(*other, env=lockless)
        os.kill(holder, signal.SIGCONT)
        assert first.wait() == 1
    assert contents(origin) == {"out": None, "run.log": "once\n", **RESULTS}
