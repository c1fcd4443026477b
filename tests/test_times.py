"""The times of directories, and origins whose times are whole seconds."""

import os
import time

import pytest

from harness import SOURCE, contents, next_tick, populate, run, wait_until

PAST = 1_500_000_000


def shown(path):
    st = os.stat(path)
    return st.st_mtime_ns, st.st_ctime_ns, st.st_size, st.st_ino


@pytest.mark.parametrize("change", [
    "echo x >d/new", "echo x >d/old", "rm d/old", "mv d/old d/new", "mv d/old .", "mkdir d/sub",
    "ln d/old d/new", "chmod 700 d; echo x >d/new"])
@pytest.mark.parametrize("made_here", [False, True])
def test_a_flush_moves_no_time_in_the_mount(mount, origin, change, made_here):
    fs = mount(flush_delay="1h", ttl="0")
    if made_here:
        fs.sh("mkdir d; echo old >d/old; stagefs sync .")
    else:
        populate(origin, {"d/old": "old"})
    fs.sh(change)
    before = shown(fs), shown(fs / "d")
    next_tick()
    fs.sync()
    os.listdir(fs / "d")
    assert (shown(fs), shown(fs / "d")) == before
    if made_here:
        assert (origin / "d").stat().st_mtime_ns == before[1][0]


def test_another_hosts_change_does_move_it(mount, origin):
    fs = mount(flush_delay="1h", ttl="0")
    fs.sh("mkdir d; echo x >d/f; stagefs sync .")
    before = (fs / "d").stat().st_mtime_ns
    wait_until(lambda: (origin / "d/theirs").touch() or (origin / "d/theirs").unlink()
               or (fs / "d").stat().st_mtime_ns > before, "the new time")
    fs.sync()
    assert (fs / "d").stat().st_mtime_ns == (origin / "d").stat().st_mtime_ns > before


@pytest.mark.parametrize("copy", ["cp -a src copy", "mkdir copy; tar -C src -c . | tar -C copy -x"])
@pytest.mark.parametrize("end", ["sync", "exec", "delay", "kill"])
def test_a_copied_tree_keeps_its_times(mount, origin, copy, end):
    populate(origin, {f"src/{d}/{i}": "x" for d in ("a", "a/deep", "b") for i in range(20)})
    run("find", origin / "src", "-exec", "touch", "-d", f"@{PAST}", "{}", "+")
    fs = mount(flush_delay="50ms" if end == "delay" else "1h")
    fs.sh(copy, task=end == "exec")
    if end == "kill":
        fs.kill()
        fs.stagefs("recover", "--state", fs.state)
    elif end == "sync":
        fs.sync()
    elif end == "delay":
        fs.wait_flushed()
    paths = [origin / "copy", *(origin / "copy").rglob("*")]
    assert len(paths) == 64 and {path.stat().st_mtime for path in paths} == {PAST}


def test_make_finds_nothing_to_do_at_the_origin(mount, origin):
    populate(origin, {"Makefile": "stamp: out\n\ttouch stamp\nout:\n\tmkdir out; echo x >out/f\n"})
    fs = mount(flush_delay="1h")
    fs.sh("make; stagefs sync stamp")
    next_tick()
    fs.umount()
    run("make", "-q", "-C", origin)


@pytest.fixture
def coarse(mount, work):
    """A mount of an origin with whole seconds."""
    library = work / "seconds.so"
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library,
        SOURCE / "tests/harness/seconds.c")
    return lambda **options: mount(env={"LD_PRELOAD": library}, flush_delay="1h", **options)


def within_a_second(origin, steps):
    """Repeats the steps, on a new name, until they have left the file's version as it was."""
    for attempt in range(50):
        time.sleep(1.02 - time.time() % 1)
        began = int(time.time())
        steps(f"f{attempt}")
        if int(time.time()) == began:
            return f"f{attempt}"
    pytest.fail("the steps never fitted into one second")


def read_then_rewritten(fs, origin):
    def steps(name):
        (origin / name).write_text("step=1")
        assert (fs / name).read_text() == "step=1"
        (origin / name).write_text("step=2")

    return within_a_second(origin, steps)


def flushed_then_rewritten(fs, origin):
    def steps(name):
        with open(fs / name, "w") as file:
            file.write("step=1")
            file.flush()
            os.fsync(file.fileno())
        (origin / name).write_text("step=2")

    return within_a_second(origin, steps)


@pytest.mark.unsanitized
@pytest.mark.parametrize("history", [read_then_rewritten, flushed_then_rewritten])
class TestARewriteInTheSameSecond:
    def test_is_seen(self, coarse, origin, history):
        fs = coarse(ttl="100ms")
        name = history(fs, origin)
        wait_until(lambda: (fs / name).read_text() == "step=2", "the new bytes")

    def test_is_seen_by_a_task_at_once(self, coarse, origin, history):
        fs = coarse(ttl="1h")
        name = history(fs, origin)
        wait_until(lambda: not fs.status()["open_files"], "the close")
        assert fs.exec(f"cat {name}").stdout == "step=2"

    @pytest.mark.parametrize("change", ["echo ours >{}", "rm {}", "echo ours >new; mv new {}"])
    def test_is_not_destroyed(self, coarse, origin, history, change):
        fs = coarse(ttl="1h")
        name = history(fs, origin)
        fs.sh(change.format(name))
        assert name in fs.sync(status=1).stderr
        assert (origin / name).read_text() == "step=2"


@pytest.mark.unsanitized
@pytest.mark.parametrize("change", ["echo ours >{}", "rm {}", "echo ours >new; mv new {}"])
def test_a_rewrite_in_the_second_of_a_blind_change_is_not_destroyed(coarse, origin, change):
    fs = coarse(ttl="1h")

    def steps(name):
        (origin / name).write_text("step=1")
        fs.sh(change.format(name))
        (origin / name).write_text("step=2")

    name = within_a_second(origin, steps)
    assert name in fs.sync(status=1).stderr
    assert (origin / name).read_text() == "step=2"


@pytest.mark.unsanitized
def test_whole_seconds_cause_no_conflict_and_no_new_inode(coarse, origin):
    fs = coarse(ttl="0")
    fs.sh("echo 0 >f")
    number = (fs / "f").stat().st_ino
    for i in range(10):
        fs.sh(f"echo {i} >f; stagefs sync f; cat f")
    assert (fs / "f").stat().st_ino == number
    fs.sh("echo x >g; stagefs sync g; rm g; stagefs sync .")
    assert contents(origin) == {"f": "9\n"}
