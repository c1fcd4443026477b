"""A log or a trace that cannot be written stops nothing."""

import contextlib
import errno
import json
import os
import re
import signal

import pytest

from harness import Mount, contents, run, spawn, wait_until
from harness.mount import make_directory

pytestmark = pytest.mark.concurrent


class Pipe:
    """A named pipe that is read only on request."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self.fd, self.text = path, os.open(path, os.O_RDWR | os.O_NONBLOCK), ""

    def fill(self):
        for size in 4096, 1:
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(self.fd, b"\n" * size)

    def read(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.text += os.read(self.fd, 1 << 16).decode()
        return self.text


@pytest.fixture
def pipe(work):
    made = Pipe(work / "pipe")
    yield made
    os.close(made.fd)


def flush(m, *names):
    for name in names:
        (m / name).mkdir()
        m.sync()


def test_a_full_stderr_stops_neither_work_nor_the_end(work, origin, meter, pipe, io):
    pipe.fill()
    m = Mount(meter, make_directory(work / "point"), pipe.path, io=io, state=work / "state",
              flush_delay="0s", log_level="debug").start()
    with meter.refuse("mkdir", "d", errno.EDQUOT):
        (m / "d").mkdir()
        wait_until(lambda: m.status()["failed"], "the failure, which is logged")
        (m / "d/f").write_text("data")
    m.process.send_signal(signal.SIGTERM)
    assert m.process.wait() == 0
    assert contents(origin) == {"d": None, "d/f": "data"}


def test_lines_wait_in_order_for_a_reader(mount, pipe):
    pipe.fill()
    m = mount(log_level="debug", start=False).start(log=pipe.path)
    names = [f"name{number}" for number in range(10)]
    flush(m, *names)
    wait_until(lambda: re.search(f"mkdir.*{names[-1]}", pipe.read()), "the last line")
    assert list(dict.fromkeys(re.findall(r"mkdir.*(name\d)", pipe.text))) == names


def test_a_log_on_a_hung_filesystem_can_be_replaced(mount, meter, work):
    m = mount(origin=make_directory(work / "other"), log_level="debug", start=False)
    m.start(log=meter.point / "log")
    with meter.hold("write close") as held:
        flush(m, "first", "second")
        held.wait()
        m.stagefs("set", "--log", work / "new.log", m.point)
        flush(m, "third")
        wait_until(lambda: re.search("mkdir.*second.*mkdir.*third", (work / "new.log").read_text(),
                                     re.S), "the waiting lines, then the new ones")


def test_a_log_that_hangs_when_closed_can_be_replaced(mount, meter, work):
    m = mount(origin=make_directory(work / "other"), log_level="debug", start=False)
    m.start(log=meter.point / "log")
    with meter.hold("close") as held:
        m.stagefs("set", "--log", work / "new.log", m.point)
        held.wait()


def test_a_run_ends_with_its_status_though_its_log_is_full(work, origin, pipe):
    pipe.fill()
    point = make_directory(work / "point")
    with open(pipe.path, "w") as stderr:
        child = spawn("stagefs", "run", "--log-level", "debug", origin, point, "--",
                      "sh", "-c", f"echo data >{point}/f; exit 7", stderr=stderr)
    assert child.wait() == 7
    assert contents(origin) == {"f": "data\n"}


def test_the_last_lines_are_written_before_the_exit(mount, meter):
    m = mount(origin=meter, flush_delay="1h")
    (m / "f").write_text("data")
    with meter.refuse("create", "*", errno.EDQUOT):
        m.process.send_signal(signal.SIGTERM)
        assert m.process.wait() == 1
    assert "stagefs recover" in m.log()


def many_requests(m):
    """Their spans fill the trace's buffer several times."""
    run("dd", "if=/dev/zero", f"of={m / 'f'}", "bs=1", "count=10000")


def test_a_trace_on_a_hung_filesystem_stops_nothing(mount, meter, work):
    other = make_directory(work / "other")
    m = mount(origin=other, trace=meter.point / "trace", io="daemon")
    with meter.hold("write") as held:
        many_requests(m)
        held.wait()
        m.sync()
        assert (other / "f").stat().st_size == 10000
    m.umount()
    events = json.loads((meter.directory / "trace").read_text())
    assert sum(event["name"] == "write" and event.get("cat") == "request"
               for event in events) == 10000


def test_a_trace_that_nobody_reads_does_not_stop_the_end(mount, origin, pipe):
    m = mount(trace=pipe.path, io="daemon")
    many_requests(m)
    m.umount()
    assert m.process.returncode == 0 and (origin / "f").stat().st_size == 10000
    assert "cannot write the end of the trace" in m.log()
