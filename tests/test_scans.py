"""A program that goes through a directory is asked ahead of, and others are not."""

import os
import random

import pytest

from harness import populate, random_bytes, sh, wait_until

pytestmark = pytest.mark.once

WORDS = sorted(a + b for a in "abcdefgh" for b in "abcdefgh")


def settle(mounted):
    wait_until(lambda: not mounted.status()["fetching"], "the end of the scan")
    return mounted.sent()


def read(mounted, names, top="d"):
    for name in names:
        assert (mounted / top / name).read_text() == name


def opened(watch):
    return sorted(os.path.basename(path) for _, path in watch.seen)


@pytest.mark.concurrent
@pytest.mark.parametrize("names, others, listed", [
    (WORDS, [], True),
    (WORDS, [], False),
    ([word + ".jpg" for word in WORDS], [word + ".txt" for word in WORDS], True),
    ([f"part-{number}.h5" for number in range(80, 144)], [], True),
    ([f"out.{number}" for number in range(64)], [], False),
], ids=["listing", "unlisted", "suffix", "counting", "counting unlisted"])
def test_a_reader_is_fetched_ahead_of_and_nothing_comes_twice(mount, meter, origin, names, others,
                                                              listed):
    populate(origin, {f"d/{name}": name for name in names + others})
    mounted = mount(origin=meter, ttl="1h")
    if listed:
        os.listdir(mounted / "d")
    with meter.watch("open") as watch:
        read(mounted, names[:16])
        if names is WORDS and not listed:
            wait_until(lambda: mounted.status()["cache"]["entries"] > 64, "the listing")
        read(mounted, names[16:24])
        settle(mounted)
        assert set(names[:26]) <= set(opened(watch)) <= set(names[:32])
        read(mounted, names[24:])
        settle(mounted)
    assert opened(watch) == sorted(names)


def test_a_scan_goes_on_into_the_next_directory(mount, meter, origin):
    populate(origin, {f"{top}/{name}": name for top in "de" for name in WORDS[:8]})
    mounted = mount(origin=meter, ttl="1h")
    mounted.sh("ls d e; cat d/*")
    with meter.watch("open", "e/*") as watch:
        read(mounted, WORDS[:1], "e")
        settle(mounted)
    assert opened(watch)[:3] == WORDS[:3]


def test_a_program_that_only_stats_fetches_nothing(mount, meter, origin):
    populate(origin, {f"d/{name}": name for name in WORDS})
    mounted = mount(origin=meter, ttl="1h")
    os.listdir(mounted / "d")
    with meter.watch("getattr", "d/*") as watch:
        for name in WORDS[:8]:
            os.stat(mounted / "d" / name)
        settle(mounted)
    assert set(WORDS[:10]) <= set(opened(watch)) <= set(WORDS[:12])
    mounted.sh("ls -lR; find -size +1; du")
    assert settle(mounted)["bytes_read"] == 0


@pytest.mark.parametrize("names, most", [
    (WORDS[::2], 0), (WORDS[::-1], 0), (random.Random(1).sample(WORDS, 32), 0),
    (WORDS[:8] + WORDS[16::2], 3)], ids=["stride", "backwards", "shuffled", "strays"])
def test_what_does_not_follow_is_not_fetched_for(mount, origin, names, most):
    populate(origin, {f"d/{name}": name for name in WORDS})
    mounted = mount(ttl="1h")
    os.listdir(mounted / "d")
    read(mounted, names)
    assert settle(mounted)["bytes_read"] <= 2 * (len(names) + most)


def test_a_miss_ahead_does_not_hide_the_next_of_a_series(mount, origin):
    populate(origin, {f"d/{number}": str(number) for number in range(6)})
    mounted = mount(ttl="1h")
    read(mounted, "012345")
    settle(mounted)
    populate(origin, {"d/6": "6"})
    read(mounted, "6")


def test_a_task_does_not_take_what_was_fetched_ahead_before_it(mount, origin):
    populate(origin, {f"d/{name}": name for name in WORDS})
    mounted = mount(ttl="1h")
    mounted.exec(f"cd d; ls; cat {' '.join(WORDS[:8])}")
    assert settle(mounted)["bytes_read"] > 2 * 8
    sh("for name in *; do echo -n new >$name; done", cwd=origin / "d")
    assert mounted.exec("cat d/*").stdout == "new" * 64


def test_a_small_cache_is_not_outrun(mount, origin):
    populate(origin, {f"d/{name}": random_bytes(200 << 10, seed)
                      for seed, name in enumerate(WORDS)})
    mounted = mount(ttl="1h", cache_size="4M")
    mounted.sh(f"cat d/* | cmp - <(cat {origin}/d/*)")
    assert settle(mounted)["bytes_read"] == 64 * 200 << 10
    assert mounted.status()["cache"]["used"] <= 4 << 20


def test_a_stalled_scan_holds_few_requests_and_stalls_nothing_else(mount, meter, origin):
    populate(origin, {f"d/{name}": name for name in WORDS} | {"other": "text"})
    mounted = mount(origin=meter, ttl="1h")
    os.listdir(mounted / "d")
    with meter.hold("open", "d/[g-h]?") as held:
        read(mounted, WORDS[:48])
        held.wait(8)
        assert (mounted / "other").read_text() == "text"
        assert len(held.seen) == 8
    read(mounted, WORDS[48:])
