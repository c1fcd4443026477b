"""Hard links that another node makes, moves and changes at the origin."""

import os

import pytest

from harness import contents, next_tick, sh


@pytest.mark.parametrize("order", ["new old", "old new"])
@pytest.mark.parametrize("before, change", [("", "ln old new"), ("ln old other", "mv other new")])
def test_a_new_name_for_a_known_file_is_the_same_file(mount, origin, before, change, order):
    sh(f"echo one >old; {before}", cwd=origin)
    mounted = mount(ttl="0s", flush_delay="1h")
    mounted.sh("cat *")
    next_tick()
    sh(change, cwd=origin)
    inodes = mounted.sh(f"set -- {order}; stat -c %i $1; ls >&2; stat -c %i $2").stdout.split()
    assert inodes[0] == inodes[1]
    assert mounted.sh("echo two >>old; cat new").stdout == "one\ntwo\n"
    mounted.sync()
    assert contents(origin) == {"old": "one\ntwo\n", "new": "one\ntwo\n"}
    assert (origin / "old").samefile(origin / "new")


def test_a_new_name_does_not_disturb_a_reader(mount, origin):
    data = os.urandom(32 << 20)
    (origin / "old").write_bytes(data)
    mounted = mount(ttl="0s")
    with open(mounted / "old", "rb") as reader:
        os.link(origin / "old", origin / "new")
        mounted.sh("stat new old")
        assert reader.read() == data


@pytest.mark.parametrize("order", ["a b", "b a"])
def test_a_linked_file_that_is_rewritten_at_the_same_size_and_mtime(mount, origin, order):
    sh("echo old >a; touch -d @1 a; ln a b", cwd=origin)
    mounted = mount(ttl="0s")
    assert mounted.sh("cat a b").stdout == "old\nold\n"
    next_tick()
    sh("echo new 1<>a; touch -d @1 a", cwd=origin)
    assert mounted.sh(f"cat {order}").stdout == "new\nnew\n"
    assert (mounted / "a").samefile(mounted / "b")
