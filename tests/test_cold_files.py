"""A cold small file costs the origin what it costs directly, and promises 5 and 11 still hold."""

import errno
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import populate, wait_until
from harness.meter import Meter

pytestmark = pytest.mark.once


@pytest.fixture
def client(sandbox, origin):
    """A meter whose kernel keeps names and attributes, as the client of a shared filesystem."""
    made = Meter(origin, sandbox.work / "client", sandbox.logs / "client", cache="1h",
                 latency="1ms")
    yield made
    made.close()


def put_to_rest(origin, files):
    populate(origin, files)
    time.sleep(2.05)


def cheapest_read(mounted, client, names):
    """A pause between a lookup and its open costs one more request, so the least counts."""
    costs = []
    for name in names:
        before = client.counts()
        assert (mounted / name).read_text() == name
        costs.append(client.counts(before)["total"])
    return min(costs)


def test_a_file_at_rest_takes_a_lookup_an_open_and_a_read(mount, client, origin):
    names = [f"{number}/f" for number in range(36)]
    private, shared = mount(origin=client, ttl="1h"), mount(origin=client, ttl="1h",
                                                            allow_other=True)
    put_to_rest(origin, {name: name for name in names})
    for mounted in private, shared:
        mounted.sh("ls -ld *")
    assert cheapest_read(private, client, names[:12]) == 3
    # Where others could read a later version's bytes, or another process made the lookup, the
    # version is checked after the read.
    assert cheapest_read(shared, client, names[12:24]) >= 4
    private.sh(f"ls -l {' '.join(names[24:])}")
    assert cheapest_read(private, client, names[24:]) == 3  # the open, the read and the check


def test_a_name_that_the_client_remembers_is_still_asked_about(mount, client, origin):
    populate(origin, {"d/f": "old"})
    assert (client.point / "d/f").read_text() == "old"
    populate(origin, {"d/f": "newer"})
    assert mount(origin=client).exec("stat -c %s d/f; cat d/f").stdout == "5\nnewer"


def test_a_file_that_changes_before_its_one_read_arrives_whole(mount, client, origin):
    changes = {"longer": "n" * 9000, "shorter": "n" * 100, "a page more": "n" * 8193,
               "the same": "n" * 8192}
    put_to_rest(origin, {name: "o" * 8192 for name in changes})
    mounted = mount(origin=client, ttl="1h")
    for name, text in changes.items():
        with ThreadPoolExecutor() as pool, client.hold("read", name) as held:
            reading = pool.submit((mounted / name).read_text)
            held.wait()
            (origin / name).write_text(text)
        assert reading.result() == text
        assert mounted.exec(f"stat -c %.Y '{name}'").stdout.replace(".", "").strip() == str(
            os.stat(origin / name).st_mtime_ns)


def test_with_no_ttl_a_system_call_asks_once_about_each_name(mount, client, origin):
    populate(origin, {"a/b/f": ""})
    mounted = mount(origin=client, rules="** ttl=0", ttl="1h")
    costs = []
    for size in range(20):
        os.truncate(origin / "a/b/f", size)
        before = client.counts()
        assert os.stat(mounted / "a/b/f").st_size == size
        costs.append(client.counts(before)["total"])
    assert min(costs) == 3
    with open(mounted / "a/b/f") as file:
        os.utime(origin / "a/b/f", (5, 5))
        assert os.fstat(file.fileno()).st_mtime == 5


def test_a_fetch_that_is_refused_to_one_user_is_tried_for_the_next(mount, meter, origin):
    populate(origin, {"f": "text"})
    mounted = mount(origin=meter, allow_other=True, ttl="1h")
    with meter.hold("open", "f") as held:
        first = mounted.spawn("cat f", user="nobody", stderr=subprocess.DEVNULL)
        held.wait()
        second = mounted.spawn("cat f", stdout=subprocess.PIPE)
        wait_until(lambda: mounted.status()["absorbed"]["by_kind"]["open"] == 2, "both opens")
        held.end(errno.EACCES)
    assert first.wait() == 1 and second.communicate()[0] == "text"
