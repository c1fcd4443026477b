"""--max-ops and --max-bandwidth, as the origin sees them.

A busy machine can only make traffic slower, so the default tests check the upper bound alone.
"""

import bisect
import time

import pytest

from harness import Meter, contents, populate, random_bytes, wait_until
from harness.faults import MIB

pytestmark = pytest.mark.once

# An idle mount saves up this many seconds of its limit.
BURST = 0.1


def sample(read, seconds):
    """[(time before, time after, count)], about twenty a second."""
    samples, end = [], time.monotonic() + seconds
    while (before := time.monotonic()) < end:
        count = read()
        samples.append((before, time.monotonic(), count))
        time.sleep(0.05)
    return samples


def rates(samples, span):
    """The rate over every window of at least `span` seconds."""
    ends = [after for _, after, _ in samples]
    for before, _, count in samples:
        if (last := bisect.bisect_left(ends, before + span)) < len(samples):
            yield (samples[last][2] - count) / (ends[last] - before)


@pytest.fixture
def meter(sandbox, origin):
    """Keeps names for a second, as the client of a shared filesystem does."""
    return Meter(origin, sandbox.work / "meter", sandbox.logs / "meter", cache="1s")


def busy_both_ways(mount, meter, origin, size, count, **limit):
    populate(origin, {f"in/{i}": random_bytes(size) for i in range(count)})
    m = mount(origin=meter, flush_delay="0s", rules="out/** private", cache_size="1G", **limit)
    populate(m, {f"out/{i}": random_bytes(size) for i in range(count)})
    m.spawn("exec cat in/* &>/dev/null")
    return m


def moved(meter):
    counts = meter.counts()
    return counts["bytes_read"] + counts["bytes_written"]


def test_bandwidth_is_capped_and_shared(mount, meter, origin):
    busy_both_ways(mount, meter, origin, 4 * MIB, 6, max_bandwidth="2M")
    wait_until(lambda: meter.counts()["bytes_read"] and meter.counts()["bytes_written"])
    start = meter.counts()
    assert max(rates(sample(lambda: moved(meter), 3), 2.5)) <= 1.1 * 2 * MIB
    counts = meter.counts(start)
    assert counts["bytes_read"] and counts["bytes_written"]


@pytest.mark.parametrize("traffic", ["flushes", "fetches", "both"])
def test_the_origin_gets_no_more_requests_than_max_ops(mount, meter, origin, traffic):
    """Each span starts before the first request, so none that was let go earlier can fall in it."""
    rate = 200
    populate(origin, {f"in/{i}": "x" for i in range(400)})
    m = mount(origin=meter, max_ops=rate, flush_delay="1h", rules="out/** private")
    populate(m, {f"out/{i}": "x" for i in range(400)})
    began, before = time.monotonic(), meter.counts()
    if traffic != "fetches":
        m.spawn("exec stagefs sync . 2>/dev/null")
    if traffic != "flushes":
        m.spawn("exec cat in/* &>/dev/null")
    for due in 2 * rate, 3 * rate:
        served = wait_until(lambda: (n := meter.counts(before)["total"]) >= due and n, "requests")
        span = time.monotonic() - began
        print(f"{served / span / rate:.3f} of the limit")
        assert served <= rate * (1.1 * span + BURST)


def test_calls_are_capped_and_a_fetch_gets_past_a_backlog(mount, origin):
    populate(origin, {"input": "data"})
    m = mount(max_ops=50, flush_delay="0s", rules="out/** private")
    began, sent = time.monotonic(), m.sent()["total"]
    populate(m, {f"out/{i}": "x" for i in range(1000)})
    assert (m / "input").read_text() == "data"
    wait_until(lambda: m.sent()["total"] - sent > 100)
    assert m.sent()["total"] - sent <= 1.1 * 50 * (time.monotonic() - began)
    assert m.status()["pending"]["entries"] > 100
    m.stagefs("set", "--max-ops", "0", m.point)
    m.sync()
    assert len(contents(origin / "out")) == 1000


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["max_ops", "max_bandwidth"])
def test_limits_are_met_within_a_tenth_over_any_five_seconds(mount, meter, origin, limit):
    if limit == "max_ops":
        rate = 200
        m = busy_both_ways(mount, meter, origin, 100, 1500, max_ops=rate)
        start, served = time.monotonic(), meter.counts()
        samples = sample(lambda: m.sent()["total"], 15)
        served = meter.counts(served)["total"] / (time.monotonic() - start) / rate
        print(f"requests at the meter: {served:.3f} of the limit")
        assert served <= 1.1
    else:
        rate = 4 * MIB
        busy_both_ways(mount, meter, origin, 8 * MIB, 8, max_bandwidth=rate)
        samples = sample(lambda: moved(meter), 15)
    found = [each / rate for each in rates(samples, 5)]
    print(f"{limit}: {min(found):.3f} to {max(found):.3f} of the limit")
    assert 0.9 <= min(found) and max(found) <= 1.1
