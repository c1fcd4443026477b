"""Features that each have their own tests, used together."""

import os

import pytest

from harness import assert_same_tree, contents, populate, snapshot, stagefs
from harness.faults import kill_in_flush
from test_rescue import archives, only_archives

pytestmark = pytest.mark.once
JOB = """mkdir -p out/new/deep; for n in {0..19}; do echo $n >out/new/$n; echo $n >out/new/deep/$n
         done; echo more >>out/grown; mv out/moved out/new/; rm out/removed"""
OLD = {"out/grown": "x" * 200_000, "out/moved": "moved\n", "out/removed": "removed\n"}


@pytest.mark.parametrize("word, cut_at", [("flush", None), ("flush", 9), ("inplace", None),
                                          ("inplace", 9), ("pack", None), ("pack", 0)])
def test_a_rescue_delivers_trees_packs_and_changes_in_place(mount, meter, origin, word, cut_at):
    populate(origin, OLD)
    if word == "pack":
        stagefs("pack", "--remove", origin / "out")
    rules = f"out/** {word}"
    first = mount(origin=meter, flush_delay="1h", rules=rules)
    first.sh(JOB)
    expected = contents(first.point)
    if cut_at is None:
        first.kill()
    else:
        kill_in_flush(first, meter, "write", cut_at)
    with only_archives(meter):
        stagefs("recover", "--rescue", "--state", first.state, status=1)
    assert len(archives(origin)) == 1 and not first.state.exists()

    assert contents(mount(origin=meter, rules=rules).point) == expected
    stagefs("unpack", "--remove", origin)
    assert contents(origin) == expected


def test_the_input_cache_serves_packs_and_follows_their_changes(mount, origin, work):
    populate(origin, {f"data/{n}": os.urandom(20_000) for n in range(40)})
    before = snapshot(origin / "data")
    stagefs("pack", "--remove", origin / "data")
    options = {"rules": "data/** pack", "input_cache": work / "inputs", "ttl": "1h"}
    first = mount(**options)
    assert_same_tree(first / "data", before, ignore=["mtime"])
    first.sh("echo changed >data/7; rm data/8")
    expected = contents(first.point)
    first.umount()
    assert contents(mount(**options).point) == expected


def test_two_states_with_one_path_do_not_share_a_packs_temporary(mount, meter, origin):
    populate(origin, {"out": None})
    m = mount(origin=meter, rules="out/** pack")
    with meter.watch("create") as made:
        for name in "first", "second":
            m.sh(f"echo {name} >out/{name}")
            m.umount()
            assert not m.state.exists()
            m.start()
    assert len({path for _, path in made.seen}) == 2
