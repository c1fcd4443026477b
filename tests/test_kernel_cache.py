"""The kernel keeps misses, listings and symlinks where the rules allow it, and only there."""

import os

import pytest

from harness import populate, sh, wait_until

pytestmark = pytest.mark.once

RULES = "ref ttl=forever\nref/** ttl=forever\nown/** private\n"


def requests(mounted, kind, action, times=50):
    """How many of a kind reach the daemon, once the action has been done three times."""
    for _ in range(3):
        action()
    before = mounted.status()["absorbed"]["by_kind"][kind]
    for _ in range(times):
        action()
    return mounted.status()["absorbed"]["by_kind"][kind] - before


def miss(path):
    assert not os.path.lexists(path)


@pytest.fixture
def mounted(mount, origin):
    sh("for top in ref own plain; do mkdir $top; echo old >$top/f; ln -s f $top/link; done",
       cwd=origin)
    return mount(rules=RULES, ttl="1h")


def test_what_never_changes_is_asked_for_once(mounted):
    ref, plain = mounted / "ref", mounted / "plain"
    assert requests(mounted, "lookup", lambda: miss(ref / "x")) == 0
    assert requests(mounted, "readdir", lambda: os.listdir(ref)) == 0
    assert requests(mounted, "readlink", lambda: os.stat(ref / "link")) == 0
    assert requests(mounted, "lookup", lambda: os.stat(ref / "link")) == 0
    assert sorted(os.listdir(ref)) == ["f", "link"]
    assert requests(mounted, "lookup", lambda: miss(plain / "x")) == 50
    assert requests(mounted, "readdir", lambda: os.listdir(plain)) >= 50


def test_a_repeated_private_miss_is_kept_for_a_while(mounted):
    wait_until(lambda: requests(mounted, "lookup", lambda: miss(mounted / "own/x"), 1) == 0,
               "a miss that the kernel answers")


def test_a_task_still_sees_news_outside_those_rules(mounted, origin):
    mounted.sh("for i in 1 2 3; do cat plain/link; ls plain; test ! -e plain/g; done")
    sh("echo new >g; ln -sfn g link", cwd=origin / "plain")
    assert mounted.exec("cat plain/link plain/g; ls plain").stdout == "new\nnew\nf\ng\nlink\n"


@pytest.mark.parametrize("top", ["ref", "own"])
def test_a_listing_takes_a_miss_back(mounted, origin, top):
    requests(mounted, "lookup", lambda: miss(mounted / top / "x"), 1)
    populate(origin, {f"{top}/x": "news"})
    assert sorted(os.listdir(mounted / top)) == ["f", "link", "x"]
    wait_until(lambda: (mounted / top / "x").exists(), "the name")


def test_a_miss_does_not_move_out_of_its_rule(mounted, origin):
    populate(origin, {"ref/d/f": ""})
    miss(mounted / "ref/d/x")
    mounted.sh("mv ref/d plain/d")
    mounted.sync()
    populate(origin, {"plain/d/x": "news"})
    wait_until(lambda: mounted.exec("cat plain/d/x", status=None).stdout == "news", "the name")


def test_own_changes_show_at_once(mounted):
    assert mounted.sh("""
        for i in 1 2 3; do ls >/dev/null; test ! -e x; test ! -e d; cat link >/dev/null; done
        echo new >x; mkdir d; ln -sfn x link; rm f; cat link; ls""", cwd="ref"
                      ).stdout == "new\nd\nlink\nx\n"


def test_offsets_from_the_kernels_listing_survive_removals(mounted, origin):
    names = [f"{number:03}" for number in range(300)]
    populate(origin, {f"ref/d/{name}": "" for name in names})
    assert requests(mounted, "readdir", lambda: os.listdir(mounted / "ref/d"), 1) == 0
    assert mounted.sh("""perl -e '
        opendir D, "."; readdir D for 1 .. 102; $at = telldir D;
        unlink glob "0*"; opendir E, "."; @all = readdir E;
        rewinddir E; seekdir D, $at; print join " ", readdir D'""", cwd="ref/d"
                      ).stdout.split() == names[100:]
