"""Changes to packed files last, for later mounts and for `unpack`, from any number of nodes."""

import errno
import os
import stat

import pytest

from harness import (
    assert_same_tree, contents, populate, random_bytes, run, snapshot, stagefs, wait_until,
)

RULES = "out/** pack\nout/**/*.log log\nout/**/*.done marker\nother/** pack"
START = """mkdir -p out/d/e out/hollow other; cd out
           echo a >a; echo b >b; echo c >d/c; echo f >d/e/f; ln -s a link"""
LARGE = "head -c 2M /dev/zero"

pytestmark = pytest.mark.once


def packs(directory):
    return sorted(directory.rglob("stagefs-*.tar"))


def ordinary(origin):
    return {name for name in contents(origin / "out") if not name.endswith(".tar")}


@pytest.fixture
def node(mount):
    return lambda **options: mount(**{"rules": RULES, "flush_delay": "1h", "ttl": "1h", **options})


# Each line of a script is a task, and so a barrier.
IN_PACKS = {
    "remove": "rm a link d/c; rmdir hollow",
    "remove a tree": "rm -r d",
    "rewrite": "echo new >a; echo more >>d/c; truncate -s 1 b",
    "rename": "mv a z; mv b d/c; mv link d/e",
    "rename a directory": "mv d/e e; mv d hollow/d\necho more >>hollow/d/c",
    "swap": "mv a t; mv b a; mv t b; mv d t; mv hollow d; mv t hollow",
    "change types": "rm a; mkdir a; echo x >a/x; rm -r d; echo d >d",
    "make again": "rm -r d a\nmkdir d; echo again >a",
    "link": "ln a d/a2\nchmod 755 d/a2\necho more >>a\nln b b2; rm b",
    "attributes": "chmod 755 a; chmod 555 d/e; touch -d 2001-02-03 b; chown 5:6 d/c",
}
MIXED = {
    "grow": f"{LARGE} >>d/c",
    "grow and go": f"{LARGE} >>d/c\nrm d/c",
    "grow and move": f"{LARGE} >>d/c\nmv d/c z",
    "move over a member": f"{LARGE} >z\nmv z d/e/f\nrm d/e/f",
    "move over an ordinary file": f"{LARGE} >z\nmv a z",
    "rename a mixed directory": f"{LARGE} >d/e/large\nmv d hollow/d\nchmod 750 hollow/d",
    "remove a mixed directory": f"{LARGE} >d/e/large\nrm -r d",
    "move out": "mv a d ..; mv b ../other",
    "link out": "ln a ../a\nln b ../b; rm b",
    "move in": "mkdir ../x; echo x >../x/x; echo y >../y\nmv ../x ../y d/e",
    "other rules": "echo 1 >d/e/x.log; touch d/t.done; mkfifo d/pipe\nmv a a.log\necho 2 >>a.log",
    "remove the top": "rm -r ../out",
    "rename the top": "mv ../out ../plain",
    "rename the top to another": "mv -T ../out ../other",
}


@pytest.mark.parametrize("name", [*IN_PACKS, *MIXED])
def test_a_change_lasts(node, origin, work, name):
    plain, first = work / "plain", node()
    plain.mkdir()
    run("bash", "-ec", START, cwd=plain)
    first.exec(START)
    changer = node()
    for line in {**IN_PACKS, **MIXED}[name].splitlines():
        run("bash", "-ec", line, cwd=plain / "out")
        changer.exec(f"cd out; {line}")
    if name in IN_PACKS:
        assert ordinary(origin) == set()
    assert_same_tree(changer, plain, ignore=["mtime"])
    expected = snapshot(changer)
    assert_same_tree(node(), expected)
    assert first.exec("find | sort").stdout == changer.sh("find | sort").stdout
    stagefs("unpack", "--remove", origin)
    assert_same_tree(origin, expected)


def test_a_rename_or_a_new_mode_copies_no_bytes(node, origin):
    fs = node()
    populate(fs, {f"out/d/{i}": random_bytes(500_000, i) for i in range(4)})
    fs.sync()
    before = packs(origin)
    fs.exec("mv out/d/0 out/d/zero; chmod +x out/d/1; ln out/d/2 out/two; mv out/d out/e")
    assert sum(pack.stat().st_size for pack in set(packs(origin)) - set(before)) < 50_000


@pytest.mark.parametrize("script", [
    "rm -r out/*", "for f in out/*/*; do rm $f; echo new >$f; done", "chmod -R go-x out/*/*",
    "mkdir out/old; mv out/[0-9]* out/old", "for f in out/*/*; do mv $f $f.old; done"])
def test_many_changes_share_a_few_archives(node, origin, script):
    fs = node()
    populate(fs, {f"out/{i % 10}/{i}": "old\n" for i in range(30)})
    fs.sh("chmod +x out/*/*")
    fs.sync()
    fs.exec(script)
    assert 2 <= len(packs(origin)) <= 3
    assert_same_tree(node(), fs)


def test_barriers_that_come_together_share_one_archive(node, meter, origin):
    fs = node(origin=meter)
    fs.exec("mkdir out")
    with meter.hold("write", "out/*") as first:
        tasks = [fs.spawn("echo x >out/first", task=True)]
        first.wait()
        tasks += [fs.spawn(f"echo {i} >out/{i}", task=True) for i in range(5)]
        tasks += [fs.spawn(f"echo {i} | dd of=out/synced{i} conv=fsync") for i in range(5)]
        wait_until(lambda: list(fs.pending().values()).count("waits for another name") == 10,
                   "the barriers")
    assert [task.wait() for task in tasks] == [0] * 11
    assert len(packs(origin)) == 2 and len(contents(node() / "out")) == 11


def test_an_ordinary_file_that_is_removed_does_not_bring_a_member_back(node, origin):
    node().exec(START)
    populate(origin, {"out/a": "ordinary", "out/d/c": "ordinary"})
    node().exec("rm out/a; mv out/d/c out/z")
    seen = contents(node() / "out")
    assert seen["z"] == "ordinary" and not seen.keys() & {"a", "d/c"}


def texts(top):
    return sorted(text for text in contents(top).values() if text)


@pytest.mark.parametrize("before", ["", "echo 0 >out/f"])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 2 << 20), (2 << 20, 1)], ids=str)
@pytest.mark.parametrize("at_once", [False, True])
def test_two_versions_of_one_name_are_both_kept(node, meter, origin, before, sizes, at_once):
    late, early = node(origin=meter), node()
    early.exec(f"mkdir out; touch out/other; {before}")
    late.exec("ls -l out")
    versions = ["a" * sizes[0], "b" * sizes[1]]
    for fs, text in zip((late, early), versions):
        populate(fs, {"out/f": text})
    if at_once:
        with meter.hold("create", "out/*") as held:
            barrier = late.spawn("stagefs sync .")
            held.wait()
            early.sync()
        assert barrier.wait() == 1
    else:
        early.sync()
        assert "conflict" in late.sync(status=1).stderr
    assert late.status()["conflicts"]
    assert texts(node() / "out") == versions
    assert late.exec("cat out/f").stdout == early.exec("cat out/f").stdout
    stagefs("unpack", "--remove", origin)
    assert texts(origin / "out") == versions


@pytest.mark.parametrize("at_once", [False, True])
def test_equal_bytes_are_no_conflict(node, meter, at_once):
    late, early = node(origin=meter), node()
    early.exec("mkdir out")
    for fs in late, early:
        fs.sh("mkdir -p out/d; echo same >out/d/f")
    with meter.hold("create", "out/*" if at_once else "nothing") as held:
        if not at_once:
            early.sync()
        barrier = late.spawn("stagefs sync .")
        held.wait(at_once)
        early.sync()
    assert barrier.wait() == 0
    late.sh("echo next >out/d/f")
    late.sync()
    assert contents(node() / "out") == {"d": None, "d/f": "next\n"}


def test_a_removal_spares_what_its_node_has_not_seen(node):
    one, other = node(), node()
    one.exec(START)
    other.sh("rm out/a; rm -r out/d")
    one.exec("echo new >out/a; echo new >out/d/e/g")
    assert "out/a" in other.sync(status=1).stderr
    seen = contents(node() / "out")
    assert seen["a"] == seen["d/e/g"] == "new\n" and "d/c" not in seen


def test_a_removal_waits_for_the_files_before_it(node, meter):
    fs = node(origin=meter)
    fs.exec(START)
    with meter.refuse("create", ".stagefs-*", errno.EDQUOT):
        fs.exec("cat out/a >unpacked; rm out/a", status=75)
        assert "a" in contents(node() / "out")
    fs.sync()
    assert "a" not in contents(node() / "out")


@pytest.mark.parametrize("request_kind", ["write", "link rename", "unlink", "open"])
@pytest.mark.parametrize("served", [False, True])
def test_a_kill_during_a_batch_loses_nothing(node, meter, origin, request_kind, served):
    fs = node(origin=meter)
    fs.exec(START)
    fs.sh("""cd out; mkdir -p n/n; echo 1 >n/n/1; echo 2 >n/2; echo more >>a; mv b n/b; rm -r d
             touch -h -d 2001-02-03 link""")
    pattern = "out/stagefs-*" if request_kind == "open" else "out/.stagefs-*"
    with meter.hold(request_kind, pattern) as held:
        fs.spawn("stagefs sync .")
        held.wait()
        os.kill(fs.pid, 9)
        held.end(0 if served else errno.EIO)
    fs.process.wait()
    with meter.hold("*", "out*"):
        fs.start()
    fs.sh("cd out; rm n/2; echo again >>a; mv n/n/1 1")
    fs.sync()
    assert contents(node() / "out") == {
        "1": "1\n", "a": "a\nmore\nagain\n", "hollow": None, "link": "-> a", "n": None,
        "n/b": "b\n", "n/n": None}
    assert ordinary(origin) == set()


def readable_by_others(origin):
    return b"".join(pack.read_bytes() for pack in packs(origin)
                    if pack.stat().st_mode & stat.S_IROTH)


def test_private_files_have_an_archive_of_their_own(node, origin):
    node().exec("""mkdir -p out/closed; chmod 700 out/closed; echo public >out/a
                   echo secret1 >out/closed/f; echo secret2 >out/b; chmod 600 out/b""")
    assert b"public" in readable_by_others(origin) and b"secret" not in readable_by_others(origin)
    assert contents(node() / "out")["b"] == "secret2\n"


@pytest.mark.parametrize("ours", ["mv out/a out/z", "ln out/a out/z", "chmod 755 out/a"])
@pytest.mark.parametrize("theirs, left", [("rm out/a", []), ("echo new >out/a", ["new\n"])])
def test_a_change_that_comes_after_its_file_was_merged_away_leaves_no_broken_name(
        node, meter, origin, ours, theirs, left):
    late, early = node(origin=meter), node()
    early.exec("mkdir out; echo old >out/a")
    late.sh(ours)
    with meter.hold("create", "out/*") as held:
        barrier = late.spawn("stagefs sync .")
        held.wait()
        early.exec(theirs)
        stagefs("pack", origin / "out")
    barrier.wait()
    late.sync(status=None)
    seen = contents(node() / "out")
    assert sorted(set(seen.values())) == left
    assert late.exec("find out -type f | xargs -r cat").stdout == "".join(seen.values())
    stagefs("unpack", "--remove", origin)
    assert contents(origin / "out") == seen


def test_a_rename_saves_its_bytes_from_a_merge_that_has_not_seen_it(node, meter, origin):
    late, early = node(origin=meter), node()
    early.exec("mkdir out; echo old >out/a")
    late.sh("mv out/a out/z")
    with meter.hold("write", "out/.stagefs-*-a.tmp") as renaming:
        barrier = late.spawn("stagefs sync .")
        renaming.wait()
        early.exec("echo new >out/a")
        with meter.refuse("unlink", "out/stagefs-*", errno.EROFS):
            stagefs("pack", meter.point / "out", status=1)
        replaced = packs(origin)[:-1]
    assert barrier.wait() == 0
    for pack in replaced:
        pack.unlink(missing_ok=True)
    assert contents(node() / "out") == {"a": "new\n", "z": "old\n"}


def test_a_rename_beside_the_removal_of_packed_files_loses_nothing(node, meter, origin):
    populate(origin, {"out/a": "a"})
    stagefs("pack", meter.point / "out")
    fs = node(origin=meter)
    fs.sh("mv out/a out/z")
    with meter.hold("rename link", "out/z") as renaming:
        barrier = fs.spawn("stagefs sync .")
        renaming.wait()
        assert "z" not in ordinary(origin) and "a" in contents(node() / "out")
        stagefs("unpack", "--into", origin / "packed", origin / "out")
        assert contents(origin / "packed") == {"a": "a"}
        (origin / "out/a").unlink()
    assert barrier.wait() == 0
    assert contents(node() / "out") == {"z": "a"}


def test_a_user_over_quota_is_told_how_to_free_space(node, meter, origin, work):
    fs = node(origin=meter)
    fs.exec(f"{START}; {LARGE} >large")
    with meter.refuse("create write mkdir", "*", errno.EDQUOT):
        fs.sh("rm out/a")
        assert f"stagefs unpack --remove --into DIR {meter}/out" in fs.sync(status=1).stderr
        fs.sh("rm out/large")
        fs.sync(status=1)
        assert ordinary(origin) == set()
        stagefs("unpack", "--remove", "--into", work / "elsewhere", meter.point / "out")
        assert contents(origin / "out") == {} and contents(work / "elsewhere")["d/c"] == "c\n"


@pytest.mark.parametrize("first", ["chmod", "file"])
def test_a_directory_that_becomes_ordinary_beside_a_chmod_gets_the_new_mode(node, meter, origin,
                                                                            first):
    late, early = node(origin=meter), node()
    early.exec(START)
    scripts = {"chmod": "chmod 775 out/d", "file": f"{LARGE} >out/d/large"}
    late.sh(scripts["file" if first == "chmod" else "chmod"])
    with meter.hold("mkdir" if first == "chmod" else "create", "out/*") as held:
        barrier = late.spawn("stagefs sync .")
        held.wait()
        early.exec(scripts[first])
    assert barrier.wait() == 0
    assert stat.S_IMODE((origin / "out/d").stat().st_mode) == 0o775


def test_a_file_that_moves_out_loses_its_old_name_once_there_is_room(node, meter, origin):
    fs = node(origin=meter)
    fs.exec(START)
    fs.sh("mv out/a a")
    with meter.refuse("create", "out/*", errno.EDQUOT):
        assert "Disk quota exceeded" in fs.sync(status=1).stderr
    fs.sync()
    assert (origin / "a").read_text() == "a\n" and "a" not in contents(node() / "out")


def test_a_link_that_an_ordinary_file_replaces_stops_counting(node, meter):
    fs = node(origin=meter)
    fs.exec(f"{START}; ln a a2; {LARGE} >large")
    fs.sh("mv out/large out/a2")
    with meter.refuse("create", "out/.stagefs-*-a.tmp", errno.EDQUOT):
        fs.sync(status=1)
    fs.sync()
    assert (node() / "out/a").stat().st_nlink == 1


def test_a_directory_that_a_kill_has_left_half_made_is_finished(node, meter, origin):
    fs = node(origin=meter)
    fs.exec(f"{START}; chgrp 5 d; chmod 2775 d; touch -d 2001-02-03 d")
    fs.sh(f"{LARGE} >>out/d/c")
    with meter.hold("mkdir", "out/d") as held:
        fs.spawn("stagefs sync .")
        held.wait()
        os.kill(fs.pid, 9)
    fs.process.wait()
    fs.start()
    fs.sync()
    made = (origin / "out/d").stat()
    assert (stat.S_IMODE(made.st_mode), made.st_gid) == (0o2775, 5)
