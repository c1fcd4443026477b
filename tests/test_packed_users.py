"""Several users, each with a mount of their own, share one tree of packs."""

import pytest

from harness import contents, run, sh
from harness.people import account_files

RULES = "out/** pack"

pytestmark = pytest.mark.once


@pytest.fixture
def team(mount, origin, work):
    for copy, original in account_files(work).items():
        run("mount", "--bind", copy, original)
    sh("mkdir out; chown ann:team out; chmod 2775 out", cwd=origin)
    return [mount(origin=str(origin), rules=RULES, user=name, flush_delay="1h")
            for name in ("ann", "bob", "eve")]


def test_colleagues_change_what_their_group_may(team):
    ann, bob, eve = team
    ann.exec("mkdir -m 775 out/open; mkdir out/hers; echo a >out/open/a; echo h >out/hers/h")
    bob.exec("echo b >out/open/b; mv out/open/a out/open/moved; ! touch out/hers/b")
    eve.exec("! touch out/open/e && ! rm -f out/open/b")
    for each in team:
        assert each.exec("cat out/*/*; ls out/open").stdout == "h\nb\na\nb\nmoved\n"


def test_a_colleague_loses_only_what_is_made_private(team):
    ann, bob, _ = team
    ann.exec("echo secret >out/s; echo public >out/p")
    assert bob.exec("cat out/s").stdout == "secret\n"
    ann.exec("chmod 600 out/s")
    assert bob.exec("cat out/p; ! cat out/s").stdout == "public\n"
    assert ann.exec("cat out/s").stdout == "secret\n"


def test_who_may_not_write_beside_the_packs_gets_ordinary_files(team, origin):
    ann, _, eve = team
    sh("mkdir out/eve; chown eve out/eve", cwd=origin)
    eve.exec("echo e >out/eve/e")
    assert contents(origin / "out") == {"eve": None, "eve/e": "e\n"}
    assert ann.exec("cat out/eve/e").stdout == "e\n"


def test_a_large_file_gets_into_a_tree_that_is_read_only_above_it(team):
    ann, bob, _ = team
    ann.exec("mkdir -p out/a/b; chmod 555 out/a")
    ann.exec("head -c 2M /dev/zero >out/a/b/large")
    assert bob.exec("stat -c %a out/a; wc -c <out/a/b/large").stdout == "2555\n2097152\n"


@pytest.mark.parametrize("ordinary", [False, True])
@pytest.mark.parametrize("change, undo", [
    ("chmod 755 d/open", "chmod 775 d/open"), ("chmod 750 d", "chmod 755 d"),
    ("chgrp ann d/open", "chgrp team d/open"), ("mv d closed", "mv closed/d .")])
def test_a_directory_with_a_colleagues_files_is_not_closed(team, origin, change, undo, ordinary):
    ann, bob, _ = team
    ann.exec("mkdir -m 700 out/closed; mkdir out/d; mkdir -m 775 out/d/open")
    if ordinary:
        ann.exec("head -c 2M /dev/zero >out/d/open/large")
    bob.exec("echo b >out/d/open/b")
    ann.exec("ls -lR out")
    ann.sh(change, cwd="out")
    assert "cannot be closed, as the pack out/stagefs-" in ann.sync(status=1).stderr
    assert bob.exec("cat out/d/open/b").stdout == "b\n"
    ann.sh(undo, cwd="out")
    ann.sync()

    ann.exec("cp -r out/d out/copy; rm -r out/d; chmod 700 out/copy")
    assert ann.exec("cat out/copy/open/b").stdout == "b\n"


def test_a_directory_is_closed_as_far_as_its_colleagues_files_allow(team):
    ann, bob, _ = team
    ann.exec("mkdir -m 777 out/open out/hers; echo h >out/hers/h")
    bob.exec("echo b >out/open/b")
    ann.exec("chmod 775 out/open; chmod 700 out/hers; mv out/open out/moved")
    assert bob.exec("echo c >out/moved/c; cat out/moved/*").stdout == "b\nc\n"


def test_a_private_temporary_replaces_a_file_for_colleagues_too(team, origin):
    ann, bob, _ = team
    replace = "cd out; echo new | (umask 077; dd of=t conv=fsync); chmod {} t; mv t {}"
    ann.exec("echo old >out/f; echo old >out/g")
    before = set(origin.glob("out/*"))
    ann.exec(replace.format(644, "f"))
    assert before < set(origin.glob("out/*")), "it has taken a merge"
    assert bob.exec("ls out; cat out/f").stdout == "f\ng\nnew\n"
    ann.exec(replace.format(600, "g"))
    assert bob.exec("ls out").stdout == "f\n"


def test_a_colleagues_file_is_not_moved_out_to_a_closed_directory(team, origin):
    ann, bob, _ = team
    sh("mkdir -m 700 hers; chown ann hers", cwd=origin)
    bob.exec("echo b >out/b")
    ann.exec("cat out/b")
    ann.sh("mv out/b hers")
    assert "cannot be closed" in ann.sync(status=1).stderr
    assert contents(origin / "hers") == {} and bob.exec("cat out/b").stdout == "b\n"
