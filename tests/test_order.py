"""The origin is never ahead of the job: removals and markers wait for the files before them."""

import errno
import os

import pytest

from harness import (
    OTHER_USER, USER, assert_same_tree, contents, populate, random_bytes, wait_for_contents,
    wait_until,
)

WAITS = "waits for {}, which was written before it"


def full(meter, pattern="*"):
    return meter.refuse("write", pattern, errno.EDQUOT)


@pytest.mark.parametrize("task", [False, True])
def test_gunzip_on_a_full_origin_keeps_the_archive(mount, meter, origin, task):
    fs = mount(origin=meter, flush_delay="1h")
    fs.sh("seq 1000 >x; gzip x; stagefs sync .")
    with full(meter):
        fs.sh("gunzip x.gz", task=task, status=None)
        assert "x.gz: waits for x: Disk quota exceeded" in fs.sync(status=1).stderr
        fs.sync(status=1)
        assert (origin / "x.gz").exists() and not (origin / "x").exists()
    fs.sync()
    assert list(contents(origin)) == ["x"]


@pytest.mark.parametrize("task", [False, True])
@pytest.mark.parametrize("script", [
    "gzip a b; touch a b", "gzip a b; ln -s elsewhere a; ln -s elsewhere b",
    "mv a a.1; mv b b.1; touch a b; gzip a.1 b.1",
    "touch x y; gzip a b; mv x a; mv y b",
    "rm old.gz; cat a b | gzip >old.gz; rm a b; touch a b"])
def test_a_new_file_under_a_removed_name_waits_like_the_removal(mount, meter, origin, script, task):
    before = {"a": "first", "b": "second", "old.gz": "old"}
    populate(origin, before)
    fs = mount(origin=meter, flush_delay="1h")
    with full(meter):
        fs.sh(script, task=task, status=None)
        fs.sync(status=1)
        assert {"first", "second"} <= set(contents(origin).values())
    fs.sync()
    assert_same_tree(origin, fs)


def test_a_removal_waits_in_the_background_and_pending_says_for_what(mount, meter, origin):
    populate(origin, {"old/state": "1", "new": None})
    fs = mount(origin=meter, flush_delay="0")
    with meter.hold("write", "new/*") as held:
        fs.sh("echo 2 >new/state; rm -r old")
        held.wait()
        assert fs.pending()["old/state"] == WAITS.format("new/state")
        fs.sh("mkdir later")
        wait_until((origin / "later").exists, "a later change")
        assert (origin / "old/state").exists()
    wait_for_contents(origin, {"new": None, "new/state": "2\n", "later": None})


def test_a_rotated_checkpoint_waits_for_the_one_that_survives(mount, meter, origin):
    populate(origin, {"1": "one"})
    fs = mount(origin=meter, flush_delay="1h")
    fs.sh("for i in 2 3 4; do echo $i >$i; rm $((i - 1)); done")
    with full(meter):
        fs.sync(status=1)
        assert (origin / "1").exists()
    fs.sync()
    assert contents(origin) == {"4": "4\n"}


def test_a_directory_that_takes_the_removed_ones_name(mount, meter, origin):
    populate(origin, {"state/a": "old a", "state/b": "old b"})
    fs = mount(origin=meter, flush_delay="1h")
    fs.sh("mkdir next; echo new >next/a; echo new >next/c; rm -r state; mv next state")
    with full(meter):
        fs.sync(status=1)
        assert contents(origin / "state") == {"a": "old a", "b": "old b"}
    fs.sync()
    assert contents(origin) == {"state": None, "state/a": "new\n", "state/c": "new\n"}


def test_the_order_outlasts_a_kill(mount, meter, origin):
    populate(origin, {"old": "1"})
    fs = mount(origin=meter, flush_delay="1h")
    fs.sh("stat old; echo 2 >new; rm old")
    fs.kill()
    with full(meter):
        fs.stagefs("recover", "--state", fs.state, status=1)
        assert (origin / "old").exists()
    fs.stagefs("recover", "--state", fs.state)
    assert contents(origin) == {"new": "2\n"}


def test_a_reported_failure_holds_up_no_later_removal(mount, meter, origin):
    populate(origin, {"before": "", "after": ""})
    fs = mount(origin=meter, flush_delay="1h")
    with full(meter):
        fs.sh("echo data >result; rm before")
        fs.sync(status=1)
        fs.sh("rm after")
        assert "after" not in fs.sync(status=1).stderr
        assert (origin / "before").exists() and not (origin / "after").exists()


def test_a_later_file_and_an_open_one_hold_up_no_removal(mount, meter, origin):
    populate(origin, {"old": "", "d": None})
    fs = mount(origin=meter, flush_delay="1h")
    with open(fs / "d/open", "w") as file:
        file.write("unfinished")
        file.flush()
        fs.sh("rm old; echo later >d/later; stagefs sync old")
        assert contents(origin) == {"d": None}


@pytest.mark.parametrize("gate", ["rm old; stagefs sync old", "touch t.done; stagefs sync t.done"])
def test_a_file_that_is_opened_again_still_comes_first(mount, origin, gate):
    populate(origin, {"old": ""})
    fs = mount(flush_delay="1h", rules="*.done marker")
    fs.sh(f"mkdir out; echo first >out/f; exec 3>>out/f; {gate}")
    assert (origin / "out/f").read_text() == "first\n"


def test_a_task_waits_for_its_own_files_alone(mount, meter, origin):
    populate(origin, {"old": ""})
    fs = mount(origin=meter, flush_delay="1h")
    with full(meter):
        fs.sh("echo data >anothers")
        fs.exec("rm old")
        assert not (origin / "old").exists()


def test_one_users_failure_does_not_hold_up_another(mount, meter, origin):
    populate(origin, {"a": None, "b/old": ""})
    for path in origin / "a", origin / "b":
        path.chmod(0o777)
    fs = mount(origin=meter, flush_delay="1h", allow_other=True, rules="*.done marker")
    with full(meter, "a/*"):
        fs.sh("echo data >a/f", user=USER)
        fs.sh("rm -f b/old; touch b/t.done", user=OTHER_USER)
        fs.sync("b")
        assert contents(origin / "b") == {"t.done": ""}


def test_a_marker_vouches_for_other_directories(mount, meter, origin):
    populate(origin, {"out": None, "done": None})
    fs = mount(origin=meter, flush_delay="1h", rules="done/* marker")
    fs.sh("echo data >out/result; touch done/job")
    with full(meter):
        fs.sync("done", status=1)
        assert not (origin / "done/job").exists()
    fs.sync("done")
    assert contents(origin) == {"out": None, "out/result": "data\n", "done": None, "done/job": ""}


@pytest.mark.concurrent
def test_a_close_that_is_reported_late_still_counts(mount, meter, origin):
    populate(origin, {f"old{i}": "" for i in range(200)})
    fs = mount(origin=meter, flush_delay="1h")
    directory = os.open(fs, os.O_RDONLY)
    for i in range(200):
        (fs / f"d{i}").mkdir()
        (fs / f"d{i}/f").write_text("new")
        (fs / f"old{i}").unlink()
        os.fsync(directory)
        assert (origin / f"d{i}/f").exists() and not (origin / f"old{i}").exists()
    os.close(directory)


def test_many_removals_between_many_files(mount, origin):
    populate(origin, {f"{i}.gz": "" for i in range(500)})
    fs = mount(flush_delay="100ms")
    for i in range(500):
        (fs / str(i)).write_text("x")
        (fs / f"{i}.gz").unlink()
    wait_for_contents(origin, {str(i): "x" for i in range(500)})


@pytest.mark.parametrize("change", ["echo line >>f", "echo line >f", "touch f",
                                    "exec 4>>f; exec 3>&4 4>&-; echo line >&3"])
def test_a_file_that_keeps_changing_leaves_all_the_same(mount, origin, change):
    fs = mount(flush_delay="500ms")
    writer = fs.spawn(f"echo line >f; until [ -e {origin}/f ]; do {change}; sleep 0.02; done")
    wait_until(lambda: writer.poll() is not None, "the flush")
    assert writer.returncode == 0 and (origin / "f").read_text().startswith("line\n")


def test_a_long_open_file_still_gets_its_delay(mount, meter, origin):
    fs = mount(origin=meter, flush_delay="200ms")
    with meter.watch("create") as created, open(fs / "scratch", "wb", buffering=0) as file:
        for i in range(8):
            file.write(random_bytes(100, i))
            fs.sh(f"mkdir {i}")
            wait_until((origin / str(i)).exists, "one more delay")
        os.unlink(fs / "scratch")
    fs.sync()
    assert not created.seen


@pytest.mark.parametrize("top", ["", "run/"])
def test_a_renamed_directory_takes_another_nodes_files_along(mount, origin, top):
    one, other = mount(flush_delay="1h"), mount(flush_delay="1h")
    one.sh(f"mkdir -p {top}tmp; echo 0 >{top}tmp/shard0")
    other.exec(f"mkdir -p {top}tmp; echo 1 >{top}tmp/shard1")
    one.sh(f"mv {top}tmp {top}final")
    assert sorted(os.listdir(one / f"{top}final")) == ["shard0", "shard1"]
    one.sync()
    assert contents(origin / top) == {"final": None, "final/shard0": "0\n", "final/shard1": "1\n"}


def test_files_left_under_the_old_name_in_an_outage_are_reported(mount, meter, origin):
    populate(origin, {"run": None})
    fs = mount(origin=meter, flush_delay="1h", ttl="1h")
    fs.sh("ls run; mkdir run/tmp; echo 0 >run/tmp/shard0")
    populate(origin, {"run/tmp/shard1": "1"})
    with meter.refuse("getattr", "run/tmp", errno.EIO):
        fs.sh("mv run/tmp run/final")
    assert "run/tmp: it was renamed to run/final" in fs.sync(status=1).stderr
    assert contents(origin / "run") == {"tmp": None, "tmp/shard1": "1",
                                        "final": None, "final/shard0": "0\n"}


def test_our_own_directory_under_the_old_name_is_not_reported(mount, meter, origin):
    populate(origin, {"run/older/f": "older"})
    fs = mount(origin=meter, flush_delay="1h", ttl="1h")
    fs.sh("ls run run/older; mkdir run/tmp; echo 0 >run/tmp/shard0")
    with meter.refuse("getattr", "run/tmp", errno.EIO):
        fs.sh("mv run/tmp run/final")
    fs.sh("mv run/older run/tmp; stagefs sync run/tmp")
    fs.sync()
    assert contents(origin / "run") == {"tmp": None, "tmp/f": "older",
                                        "final": None, "final/shard0": "0\n"}
