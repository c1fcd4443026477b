"""The rule `log`."""

import errno
import os
import signal
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import contents, populate, sh, wait_until
from harness.logs import assert_log

RULES = "*.log log"


def read(path):
    return path.read_text() if path.exists() else None


def test_lines_leave_while_the_file_is_open(mount, origin):
    populate(origin, {"a.log": "old\n"})
    inode = (origin / "a.log").stat().st_ino
    fs, text = mount(rules=RULES, flush_delay="20ms"), "old\n"
    with open(fs / "a.log", "a", buffering=1) as log:
        for line in "one\n", "two\n":
            log.write(line)
            text += line
            wait_until(lambda: read(origin / "a.log") == text, "the batch")
    assert (origin / "a.log").stat().st_ino == inode
    assert (fs / "a.log").read_text() == text


def test_many_lines_are_one_write_and_the_old_ones_are_not_fetched(mount, meter):
    populate(meter.directory, {"a.log": "old\n" * 100_000})
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    fs.exec("for i in {1..500}; do echo $i >>a.log; done")
    counts = meter.counts()
    assert counts["write"] <= 2, "one, which the kernel may split at a page's end"
    assert counts["changes"] == 0
    assert counts["bytes_read"] < 10_000
    assert read(meter.directory / "a.log").split()[100_000:] == [str(i) for i in range(1, 501)]


@pytest.mark.concurrent
@pytest.mark.parametrize("reopen", [False, True])
def test_two_mounts_lose_and_double_no_line(mount, origin, reopen):
    mounts = [mount(rules=RULES, flush_delay="2ms", ttl="5ms") for _ in range(2)]
    loop = 'for i in {{1..300}}; do echo "{} $i" {}; ((i % 20)) || sleep 0.01; done {}'
    writers = [fs.spawn(loop.format(f"{n}{name}", *(">>a.log", "")[::1 if reopen else -1]))
               for n, fs in enumerate(mounts) for name in "xy"]
    assert [writer.wait() for writer in writers] == [0] * 4
    for fs in mounts:
        fs.sync()

    assert os.listdir(origin) == ["a.log"]
    lines = read(origin / "a.log").splitlines()
    assert len(lines) == 1200
    for name in "0x", "0y", "1x", "1y":
        assert [line for line in lines if line[:2] == name] == [
            f"{name} {i}" for i in range(1, 301)]
    for fs in mounts:
        assert fs.exec("cat a.log").stdout.splitlines() == lines


@pytest.mark.concurrent
def test_a_log_opens_while_another_host_appends(mount, origin):
    populate(origin, {"a.log": ""})
    fs = mount(rules=RULES, flush_delay="0", ttl="0")
    loop = "for i in {1..200}; do echo ours >>a.log; done"
    writers = [fs.spawn(loop, task=task) for task in (False, True)]
    with open(origin / "a.log", "ab", buffering=0) as log:
        while any(writer.poll() is None for writer in writers):
            log.write(b"theirs\n")
            time.sleep(0.0005)
    assert [writer.returncode for writer in writers] == [0, 0]
    fs.sync()
    assert read(origin / "a.log").count("ours\n") == 400


def test_a_reader_follows_a_log_that_another_node_appends_to(mount):
    one, other = (mount(rules=RULES, ttl="0") for _ in range(2))
    other.exec("echo one >>a.log")
    with open(one / "a.log", "rb", buffering=0) as log:
        assert log.read() == b"one\n"
        other.exec("echo two >>a.log")
        assert log.read() == b"two\n"


@pytest.mark.parametrize("rotate", ["mv a.log a.1", "cp a.log a.1; : >a.log"])
def test_a_log_that_is_rotated_at_the_origin_goes_on(mount, origin, rotate):
    fs = mount(rules=RULES, flush_delay="1h")
    with open(fs / "a.log", "a", buffering=1) as log:
        log.write("before\n")
        fs.sync()
        sh(rotate, cwd=origin)
        log.write("after\n")
        fs.sync()
        log.write("last\n")
    fs.sync()
    assert contents(origin) == {"a.1": "before\n", "a.log": "after\nlast\n"}
    assert fs.exec("cat a.log").stdout == "after\nlast\n"


def test_removing_a_log_spares_lines_that_this_node_has_not_seen(mount, origin):
    one, other = (mount(rules=RULES, flush_delay="1h") for _ in range(2))
    one.exec("echo one >>a.log")
    one.sh("rm a.log")
    other.exec("echo other >>a.log")
    one.sync(status=None)
    assert contents(origin) == {"a.log": "one\nother\n"}


def test_half_a_line_waits_for_its_end(mount, origin):
    one, other = (mount(rules=RULES, flush_delay="0") for _ in range(2))
    with open(one / "a.log", "ab", buffering=0) as log:
        log.write(b"whole\nhalf")
        wait_until(lambda: read(origin / "a.log"), "the batch")
        other.exec("echo other >>a.log")
        log.write(b" and half\nno end")
    one.sync()
    assert read(origin / "a.log") == "whole\nother\nhalf and half\nno end"


@pytest.mark.parametrize("step", ["write", "fsync"])
def test_a_batch_arrives_once_though_the_daemon_dies(mount, meter, step):
    populate(meter.directory, {"a.log": "old\n"})
    fs = mount(origin=meter, rules=RULES, flush_delay="0")
    with meter.hold(step, "a.log") as held:
        fs.sh("echo ours >>a.log")
        held.wait()
        os.kill(fs.pid, signal.SIGKILL)
    fs.process.wait()
    with open(meter.directory / "a.log", "a") as log:
        log.write("theirs\n")
    fs.start().sync()
    assert sorted(read(meter.directory / "a.log").split()) == ["old", "ours", "theirs"]


@pytest.mark.parametrize("arrived", [0, 4, 8, 12])
@pytest.mark.parametrize("theirs", [[], [b"theirs\n"]], ids=["alone", "another node appends"])
def test_a_batch_that_a_kill_cuts_leaves_at_most_one_fragment(mount, meter, arrived, theirs):
    ours = [b"ours: 1\n", b"ours: 2\n", b"ours: 3\n"]
    populate(meter.directory, {"a.log": "old\n"})
    fs = mount(origin=meter, rules=RULES, flush_delay="0")
    with meter.hold("write", "a.log") as held:
        with open(fs / "a.log", "ab") as log:
            log.write(b"".join(ours))
        held.wait()
        os.kill(fs.pid, signal.SIGKILL)
        held.end(errno.EIO)
    fs.process.wait()
    with open(meter.directory / "a.log", "ab") as log:
        log.write(b"".join(ours)[:arrived] + b"".join(theirs))
    fs.start().sync()
    assert_log((meter.directory / "a.log").read_bytes(), [ours, [b"old\n", *theirs]],
               cuts=len(theirs))


@pytest.mark.parametrize("error, status", [(errno.ENOSPC, 1), (-errno.EIO, 0)],
                         ids=["refused", "answer lost"])
def test_a_failed_batch_is_sent_once(mount, meter, error, status):
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    fs.sh("echo one >>a.log")
    with meter.refuse("write", "a.log", error):
        fs.sync(status=status)
    fs.sh("echo two >>a.log")
    fs.sync()
    assert contents(meter.directory) == {"a.log": "one\ntwo\n"}


@pytest.mark.parametrize("script, expected", [
    ("echo new >draft; mv draft b.log; echo more >>b.log",
     {"a.log": "old\n", "b.log": "new\nmore\n"}),
    ("echo new >a.log", {"a.log": "new\n"}),
    ("printf O | dd of=a.log conv=notrunc status=none", {"a.log": "Old\n"}),
    ("echo new >>a.log; mv a.log done", {"done": "old\nnew\n"}),
    ("echo new >>a.log; mv a.log b.log; echo more >>b.log", {"b.log": "old\nnew\nmore\n"}),
    ("echo new >>a.log; rm a.log", {}),
    (": >>b.log", {"a.log": "old\n", "b.log": ""}),
])
def test_moves_and_overwrites(mount, origin, script, expected):
    populate(origin, {"a.log": "old\n"})
    fs = mount(rules=RULES, flush_delay="1h")
    fs.exec(script)
    assert contents(origin) == contents(fs) == expected


def test_overwriting_spares_lines_that_this_node_has_not_seen(mount, origin):
    one, other = (mount(rules=RULES, flush_delay="1h") for _ in range(2))
    one.exec("echo one >>a.log")
    one.sh("echo fresh >a.log")
    other.exec("echo other >>a.log")
    one.sync(status=1)
    assert list(contents(origin).values()) == ["one\nother\n", "fresh\n"]


def test_an_origin_that_cannot_append_refuses_the_rule(mount, work):
    fs = mount(start=False)
    (work / "rules").write_text(RULES)
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        result = fs.stagefs("mount", "--rules", "rules", url, fs.point, status=1)
        server.shutdown()
    assert "cannot append" in result.stderr
