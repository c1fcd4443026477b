"""flock and fcntl locks: at the origin under `through`, and in the mount for all else."""

import ast
import errno
import fcntl
import os
import random
import signal
import subprocess
import sys

import pytest

from harness import OTHER_USER, USER, contents, fails_with, populate, sh, spawn, wait_until

RULES = "*.lock through\n*.db through\n*.log log\n"

# Evaluates one expression a line, and answers with its value or its errno.
AGENT = """
import fcntl, mmap, os, signal, struct, sys
from fcntl import *
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o666):
    return os.open(path, flags, mode)
def region(fd, command, kind, start=0, length=0):
    layout = struct.Struct("hhqqi4x")
    return layout.unpack(fcntl(fd, command, layout.pack(kind, 0, start, length, 0)))
def interrupt(*_):
    raise OSError(4, "")
signal.signal(signal.SIGUSR1, interrupt)
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except OSError as error:
        print(-error.errno, flush=True)
"""

TAKE = {"flock": "flock(f, LOCK_EX)", "fcntl": "lockf(f, LOCK_EX)",
        "ofd": "region(f, F_OFD_SETLKW, F_WRLCK) and None"}
TRY = {"flock": "flock(f, LOCK_EX | LOCK_NB)", "fcntl": "lockf(f, LOCK_EX | LOCK_NB)",
       "ofd": "region(f, F_OFD_SETLK, F_WRLCK) and None"}
BUSY = -errno.EAGAIN


class Agent:
    """A process that has `f` open, and does as it is told."""

    def __init__(self, directory, name="a.lock", how="", **options):
        self.process = spawn(sys.executable, "-c", AGENT, cwd=directory, stdin=subprocess.PIPE,
                             stdout=subprocess.PIPE, **options)
        assert self(f"(f := opened({name!r}, {how}))") > 0

    def start(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def result(self):
        return ast.literal_eval(self.process.stdout.readline())

    def __call__(self, expression):
        self.start(expression)
        return self.result()

    def start_waiting(self, expression, fs):
        before = fs.status()["absorbed"]["by_kind"]["lock"]
        self.start(expression)
        wait_until(lambda: fs.status()["absorbed"]["by_kind"]["lock"] > before, "the request")


def origin_waiters(path):
    with open("/proc/locks") as table:
        return sum("->" in line and f":{path.stat().st_ino} " in line for line in table)


@pytest.fixture
def two(mount):
    return [mount(rules=RULES, flush_delay="1h", ttl="1h") for _ in range(2)]


@pytest.mark.parametrize("kind", TAKE)
def test_a_lock_holds_between_mounts_and_the_origin(two, origin, kind):
    first, second, plain = Agent(two[0].point), Agent(two[1].point), Agent(origin)
    assert first(TAKE[kind]) is None
    assert [second(TRY[kind]), plain(TRY[kind]), Agent(two[0].point)(TRY[kind])] == [BUSY] * 3
    second.start(TAKE[kind])
    wait_until(lambda: origin_waiters(origin / "a.lock"), "the wait at the origin")
    first("os.close(f)")
    assert second.result() is None
    assert plain(TRY[kind]) == BUSY


@pytest.mark.once
def test_shared_locks_and_ranges(two):
    first, second = Agent(two[0].point), Agent(two[1].point)
    assert [agent("flock(f, LOCK_SH | LOCK_NB)") for agent in (first, second)] == [None] * 2
    assert first(TRY["flock"]) == BUSY
    assert second(TRY["flock"]) is None
    assert first("lockf(f, LOCK_EX | LOCK_NB, 10, 0)") is None
    assert second("lockf(f, LOCK_EX | LOCK_NB, 10, 10)") is None
    assert second("region(f, F_GETLK, F_RDLCK, 5, 10)") == (fcntl.F_WRLCK, 0, 0, 10, 0)
    assert first("os.pwrite(f, b'a' * 10, 0)") == second("os.pwrite(f, b'b' * 10, 10)") == 10
    first("lockf(f, LOCK_SH, 10, 0)")
    assert second("lockf(f, LOCK_SH | LOCK_NB, 10, 0)") is None
    assert second("os.pread(f, 99, 0)") == b"a" * 10 + b"b" * 10


@pytest.mark.once
@pytest.mark.parametrize("name", ["a.lock", "plain"])
def test_locks_behave_as_the_kernels(mount, work, name):
    fs, dice = mount(rules=RULES), random.Random(1)
    (work / "kernel").mkdir()
    sides = [[Agent(place, name) for _ in range(3)] for place in (work / "kernel", fs.point)]
    for _ in range(400):
        who, kind = dice.randrange(3), dice.choice(["F_RDLCK", "F_WRLCK", "F_UNLCK"])
        span = f"{dice.randrange(8)}, {dice.randrange(5)}"
        step, = dice.choices([
            f"region(f, F_SETLK, {kind}, {span})", f"region(f, F_OFD_SETLK, {kind}, {span})",
            f"region(f, F_GETLK, F_WRLCK, {span})[0] == F_UNLCK",
            f"flock(f, LOCK_NB | LOCK_{dice.choice(['SH', 'EX', 'UN'])})",
            "os.close(os.dup(f))", f"os.close(f) or (f := opened({name!r})) > 0",
        ], [8, 3, 3, 3, 1, 1])
        assert sides[0][who](step) == sides[1][who](step), step


@pytest.mark.once
@pytest.mark.parametrize("name", ["a.lock", "plain"])
def test_a_holder_is_named_and_a_deadlock_refused(mount, name):
    fs = mount(rules=RULES)
    first, second = Agent(fs.point, name), Agent(fs.point, name)
    first("lockf(f, LOCK_EX, 1, 0)")
    second("lockf(f, LOCK_EX, 1, 1)")
    assert first("region(f, F_GETLK, F_RDLCK)") == (fcntl.F_WRLCK, 0, 1, 1, second.process.pid)
    for agent, byte in (first, 1), (second, 0):
        agent.start(f"(lockf(f, LOCK_EX, 1, {byte}))\nos.close(f)")
    assert {first.result(), second.result()} == {None, -errno.EDEADLK}


@pytest.mark.once
@pytest.mark.parametrize("kind", ["flock", "fcntl"])
@pytest.mark.parametrize("name, other", [("a.lock", 1), ("plain", 0)])
def test_a_wait_ends_at_a_signal_and_leaves_nothing(two, origin, kind, name, other):
    holder = Agent(two[0].point, name)
    holder(TAKE[kind])
    signalled, killed = Agent(two[other].point, name), Agent(two[other].point, name)
    signalled.start_waiting(TAKE[kind], two[other])
    killed.start_waiting(TAKE[kind], two[other])
    signalled.process.send_signal(signal.SIGUSR1)
    assert signalled.result() == -errno.EINTR
    killed.process.kill()
    killed.process.wait()
    if other:
        wait_until(lambda: not origin_waiters(origin / name), "the end of the origin's wait")
    holder.process.kill()
    assert Agent(two[other].point, name)(TAKE[kind]) is None


@pytest.mark.once
def test_many_waits_hold_up_nothing_else(two, origin):
    count = 80
    held = [open(origin / f"{i}.lock", "w") for i in range(count)]
    for file in held:
        fcntl.flock(file, fcntl.LOCK_EX)
    waiters = two[0].spawn(f"for i in {{0..{count - 1}}}; do "
                           "flock $i.lock touch $i.done & done; wait")
    wait_until(lambda: all(origin_waiters(origin / f"{i}.lock") for i in range(count)), "waits")
    populate(origin, {"input": "data"})
    two[0].sh("flock other.lock cp input output")
    assert (origin / "output").read_text() == "data"
    for file in held:
        fcntl.flock(file, fcntl.LOCK_UN)
    assert waiters.wait() == 0
    assert len(list(origin.glob("*.done"))) == count


@pytest.mark.once
@pytest.mark.parametrize("kind", ["flock", "fcntl"])
def test_a_dead_daemon_holds_nothing(two, kind):
    first, second = Agent(two[0].point), Agent(two[1].point)
    first(TAKE[kind])
    first("os.write(f, b'last words')")
    second.start(TAKE[kind])
    two[0].kill()
    assert second.result() is None
    assert second("os.pread(f, 99, 0)") == b"last words"


def test_a_lock_outlasts_all_that_is_done_to_its_file(two, origin):
    holder = Agent(two[0].point, how="os.O_RDONLY | os.O_CREAT")
    holder(TAKE["flock"])
    inode = (origin / "a.lock").stat().st_ino
    for fs in two:
        fs.sh("echo 1 >a.lock; echo 2 >>a.lock; truncate -s 3 a.lock; touch a.lock; "
              "chmod 640 a.lock; fallocate -l 4 a.lock; ! flock -n a.lock true")
        fs.sync()
    assert (origin / "a.lock").stat().st_ino == inode
    assert contents(origin) == {"a.lock": "1\n2\0"}
    two[0].sh("mv a.lock b.lock")
    two[1].sh("! flock -n b.lock true")


@pytest.mark.once
def test_a_lock_file_that_another_node_has_made_meanwhile_is_shared(two, origin):
    late = Agent(two[0].point)
    (origin / "a.lock").write_text("pid 7")
    plain = Agent(origin)
    plain(TAKE["flock"])
    assert late(TRY["flock"]) == BUSY
    plain("os.close(f)")
    assert late(TAKE["flock"]) is None
    assert late("os.pread(f, 99, 0)") == b"pid 7"
    two[0].sync()
    assert contents(origin) == {"a.lock": "pid 7"}


@pytest.mark.once
def test_a_removed_lock_file_says_so(two, origin):
    (origin / "a.lock").touch()
    agent = Agent(two[0].point, how="os.O_RDONLY")
    (origin / "a.lock").unlink()
    assert agent(TAKE["flock"]) is None
    assert agent("os.fstat(f).st_nlink") == 0
    wait_until(lambda: "a.lock was removed or replaced at the origin" in two[0].log())


def test_a_mapping_is_written_back_and_renewed(two, origin):
    (origin / "a.lock").write_bytes(b"0" * 4096)
    agents = [Agent(fs.point) for fs in two]
    for agent in agents:
        assert agent("(m := mmap.mmap(f, 4096))[0]") == ord("0")
    for turn in range(4):
        agent = agents[turn % 2]
        agent(TAKE["fcntl"])
        assert agent("m[0]") == ord("0") + turn
        agent("m.__setitem__(0, m[0] + 1)")
        agent("lockf(f, LOCK_UN)")


COUNTERS = {
    "flock(1), other files": """
        for i in {1..15}; do flock n.lock sh -c 'n=$(cat n); echo $((n + 1)) >n; echo $n >>n.log'
        done""",
    "a shell's descriptor": """
        for i in {1..15}; do (flock 9; echo $$ >&9; n=$(cat n); echo $((n + 1)) >t; mv t n
            echo $n >>n.log) 9>n.lock; done""",
    "a lock file that is removed": f"""{sys.executable} -c '
import fcntl, os, pathlib, time
done = 0
while done < 15:
    fd = os.open("n.lock", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(0.005)
    else:
        if os.fstat(fd).st_nlink:
            n = int(pathlib.Path("n").read_text())
            pathlib.Path("n").write_text(f"{{n + 1}}\\n")
            with open("n.log", "a") as log:
                print(n, file=log)
            os.unlink("n.lock")
            done += 1
    os.close(fd)'""",
}


@pytest.mark.concurrent
@pytest.mark.parametrize("script", COUNTERS)
def test_what_is_written_under_a_lock_reaches_the_next_holder(two, origin, script):
    populate(origin, {"n": "0\n"})
    jobs = [fs.spawn(COUNTERS[script]) for fs in two * 2]
    assert [job.wait() for job in jobs] == [0] * 4
    for fs in two:
        fs.sync()
    assert (origin / "n").read_text() == "60\n"
    assert (origin / "n.log").read_text().split() == [str(n) for n in range(60)]


SQLITE = """
import sqlite3, sys
db = sqlite3.connect("results.db", timeout=100, isolation_level=None)
db.execute("create table if not exists t (n integer primary key, padding)")
for _ in range(15):
    db.execute("begin immediate")
    db.execute("insert into t select coalesce(max(n), 0) + 1, randomblob(3000) from t")
    db.execute("commit")
"""


@pytest.mark.concurrent
def test_sqlite_from_two_mounts_and_the_origin(two, origin):
    jobs = [spawn(sys.executable, "-c", SQLITE, cwd=place)
            for place in (two[0].point, two[0].point, two[1].point, origin)]
    assert [job.wait() for job in jobs] == [0] * 4
    for fs in two:
        fs.sync()
    assert os.listdir(origin) == ["results.db"]
    assert Agent(origin, "results.db")(
        "[(db := __import__('sqlite3').connect('results.db')).execute(query).fetchone() for query "
        "in ('pragma integrity_check', 'select count(*), max(n) from t')]") == [("ok",), (60, 60)]


@pytest.mark.once
def test_an_ordinary_user_locks_a_file_that_is_read_only_from_the_start(mount, origin):
    fs = mount(rules=RULES, user=USER)
    agent = Agent(fs.point, how="os.O_RDWR | os.O_CREAT, 0o444", user=USER)
    assert [agent(TAKE["fcntl"]), agent("os.write(f, b'mine')")] == [None, 4]
    assert Agent(origin)(TRY["fcntl"]) == BUSY
    assert contents(origin) == {"a.lock": "mine"}
    assert (origin / "a.lock").stat().st_mode & 0o777 == 0o444


@pytest.mark.once
def test_a_file_that_cannot_reach_the_origin_cannot_be_locked(mount, meter):
    fs = mount(origin=meter, rules=RULES)
    with meter.refuse("create", "*", errno.EDQUOT):
        assert Agent(fs.point)(TAKE["flock"]) == -errno.ENOLCK
    wait_until(lambda: "cannot lock a.lock at the origin" in fs.log(), "the message")


@pytest.mark.once
def test_without_the_rule_the_kernel_keeps_the_locks(mount):
    fs = mount(rules="*.log log")
    with open(fs / "a.lock", "w") as first, open(fs / "a.lock") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        with fails_with(errno.EAGAIN):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    sh("for i in {1..9}; do echo >$i; done", cwd=fs.point)
    served = fs.status()["absorbed"]["by_kind"]
    assert served["lock"] == 0 and served["flush"] <= 1


LOCKER = """
import fcntl, os
fd = os.open("a.db", os.O_RDWR)
while not os.path.exists("../done"):
    fcntl.lockf(fd, fcntl.LOCK_SH)
    fcntl.lockf(fd, fcntl.LOCK_UN)
"""


@pytest.mark.concurrent
def test_a_holder_reads_what_the_file_has_grown_by_while_others_lock_it(mount, origin, work):
    populate(origin, {"a.db": "x"})
    fs = mount(rules=RULES)
    others = [spawn(sys.executable, "-c", LOCKER, cwd=fs.point) for _ in range(2)]
    try:
        with open(fs / "a.db", "r+b", 0) as here, open(origin / "a.db", "ab", 0) as there:
            for size in range(1, 300):
                there.write(b"y")
                fcntl.lockf(here, fcntl.LOCK_SH)
                assert os.pread(here.fileno(), 10, size) == b"y"
                fcntl.lockf(here, fcntl.LOCK_UN)
    finally:
        (work / "done").touch()
    assert [other.wait() for other in others] == [0, 0]


@pytest.mark.once
@pytest.mark.parametrize("kind", ["flock", "fcntl"])
def test_users_of_a_shared_mount_lock_as_themselves(mount, origin, kind):
    origin.chmod(0o777)
    fs = mount(rules=RULES, allow_other=True, state=None)
    ann = Agent(fs.point, user=USER)
    ann("os.fchmod(f, 0o666)")
    assert [ann(TAKE[kind]), ann("os.write(f, b'ann')")] == [None, 3]
    bob = Agent(fs.point, user=OTHER_USER)
    assert [bob(TRY[kind]), Agent(origin)(TRY[kind])] == [BUSY] * 2
    fs.sync(user=USER)
    bob.start_waiting(TAKE[kind], fs)
    ann(f"open('result', 'w').write('hers') and {TAKE[kind].replace('_EX', '_UN')}")
    assert [bob.result(), bob("os.pwrite(f, b' bob', 3)")] == [None, 4]
    assert contents(origin) == {"a.lock": "ann bob", "result": "hers"}
    assert {path.owner() for path in origin.iterdir()} == {USER}
    # Her open descriptor at the origin lets nobody else in.
    (origin / "a.lock").chmod(0o600)
    assert [bob(f"opened('a.lock', os.{how})") for how in ("O_RDONLY", "O_WRONLY | os.O_TRUNC")] \
        == [-errno.EACCES] * 2
