"""The rule `marker`."""

import errno

import pytest

from harness import contents, populate, wait_for_contents, wait_until

RULES = "*.done marker"


def withheld(fs):
    return {row["path"]: row["error"] for row in fs.status()["withheld"]}


@pytest.mark.concurrent
@pytest.mark.parametrize("task", [False, True])
def test_a_marker_is_never_seen_before_its_outputs(mount, origin, task):
    populate(origin, {"r/out": None, "r/status": None})
    fs = mount(rules=RULES, flush_delay="0")
    writers = [fs.spawn(f"for i in {{1..10}}; do head -c 2M /dev/zero >r/out/{name}$i\n"
                        f"touch r/status/{name}$i.done; done", task=task) for name in "abc"]
    seen = set()

    def look():
        for marker in set((origin / "r/status").glob("*.done")) - seen:
            assert (origin / "r/out" / marker.stem).stat().st_size == 2 << 20
            seen.add(marker)
        return len(seen) == 30

    wait_until(look, "every marker")
    assert [writer.wait() for writer in writers] == [0] * 3


@pytest.mark.parametrize("task", [False, True])
def test_a_marker_waits_for_a_slow_output_and_other_tasks_do_not(mount, meter, task):
    fs, origin = mount(origin=meter, rules=RULES, flush_delay="0"), meter.directory
    with meter.hold("write", "r/*") as held:
        writer = fs.spawn("mkdir -p r/a r/b; echo x >r/a/out; touch r/b/t.done", task=task)
        held.wait()
        wait_until((fs / "r/b/t.done").exists, "the task")
        fs.sh("mkdir other; touch other/u.done", task=task)
        if task:
            wait_until((origin / "other/u.done").exists, "the other task's marker")
        else:
            wait_until(lambda: fs.pending().get("other/u.done") == "waits for the files before it",
                       "the second marker's wait")
            assert not (origin / "other/u.done").exists()
        assert not (origin / "r/b/t.done").exists()
    wait_until((origin / "r/b/t.done").exists, "the marker")
    wait_until((origin / "other/u.done").exists, "the second marker")
    assert (origin / "r/a/out").read_text() == "x\n"
    assert writer.wait() == 0


def test_a_tasks_marker_does_not_wait_for_its_neighbours(mount, meter):
    populate(meter.directory, {"r/stuck": None})
    fs = mount(origin=meter, rules=RULES, flush_delay="0")
    with meter.hold("write", "r/stuck/*") as held:
        fs.sh("echo x >r/stuck/f")
        held.wait()
        fs.exec("echo x >r/out; touch r/t.done")
        assert (meter.directory / "r/t.done").exists()


def test_a_barrier_on_the_marker_takes_its_outputs_along(mount, origin):
    fs = mount(rules=RULES, flush_delay="1h")
    fs.sh("mkdir -p r/a r/b; echo x >r/a/out; echo ok >r/b/t.done; sync r/b/t.done")
    assert contents(origin / "r") == {"a": None, "a/out": "x\n", "b": None, "b/t.done": "ok\n"}


def test_a_marker_moved_into_place_waits_too(mount, meter):
    populate(meter.directory, {"r/a": None})
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    fs.exec("touch r/t.running")
    with meter.refuse("write", "r/a/*", errno.EDQUOT):
        fs.exec("echo x >r/a/out; mv r/t.running r/t.done", status=75)
        assert not (meter.directory / "r/t.done").exists()


@pytest.mark.parametrize("task", [False, True])
def test_a_failed_output_withholds_the_marker_until_it_arrives(mount, meter, task):
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    with meter.refuse("write", "r/*", errno.EDQUOT):
        fs.sh("mkdir r; echo x >r/out; touch r/t.done", task=task, status=75 if task else 0)
        fs.sync(status=1)
        wait_for_contents(meter.directory, {"r": None})
        assert "r/out" in withheld(fs)["r/t.done"]
    fs.sync()
    assert contents(meter.directory) == {"r": None, "r/out": "x\n", "r/t.done": ""}
    assert withheld(fs) == {}


@pytest.mark.parametrize("task", [False, True])
def test_a_conflicted_output_withholds_the_marker(mount, origin, task):
    populate(origin, {"r": None})
    fs = mount(rules=RULES, flush_delay="1h")
    fs.sh(f"echo ours >r/out; echo theirs >{origin}/r/out; touch r/t.done", task=task,
          status=75 if task else 0)
    fs.sync(status=1)
    assert not (origin / "r/t.done").exists()
    assert "r/out" in withheld(fs)["r/t.done"]

    (fs / "r/t.done").unlink()
    fs.exec("echo again >r/out; touch r/t.done")
    assert (origin / "r/t.done").exists()


def test_the_order_survives_a_killed_daemon(mount, meter):
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    fs.sh("mkdir r; echo x >r/out; touch r/t.done")
    fs.kill()
    with meter.refuse("write", "r/*", errno.EDQUOT):
        fs.start().sync(status=1)
        assert not (meter.directory / "r/t.done").exists()
    fs.sync()
    assert (meter.directory / "r/t.done").exists()


def test_an_empty_marker_is_one_change(mount, meter):
    fs = mount(origin=meter, rules=RULES)
    fs.exec("touch t.done")
    assert meter.counts()["changes"] == 1
