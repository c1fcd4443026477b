"""`stagefs pack`, judged by what `stagefs unpack` and plain tar then give."""

import errno
import itertools
import mmap
import os
import pwd
import shutil
from pathlib import Path
from subprocess import PIPE

import pytest

from harness import (
    OTHER_USER, USER, assert_same_tree, contents, populate, random_bytes, run, sh, snapshot, spawn,
    stagefs,
)
from harness.faults import CHANGES, MIB, AtCalls, preload
from harness.mount import make_directory

pytestmark = pytest.mark.once


def packs(top):
    return sorted(top.glob("stagefs-*.tar"))


def ordinary(top):
    return {name: text for name, text in contents(top).items() if not name.endswith(".tar")}


def unpacked(top, work, **options):
    """What a mount would show: the packed files, behind the ordinary ones."""
    into = work / "unpacked"
    shutil.rmtree(into, ignore_errors=True)
    stagefs("unpack", "--into", make_directory(into, options.get("user")), top, **options)
    return {name: text for name, text in (contents(into) | ordinary(top)).items()
            if ".stagefs-" not in name}


def test_a_tree_returns_as_it_was(origin, work):
    odd = "é\n" + os.fsdecode(b"\xff") + "x" * 251
    populate(origin, {"a/b/f": "one", f"a/{odd}": "two", "big": random_bytes(MIB + 1), "empty": "",
                      "void": None, "a/f": "linked", "closed/f": "x"})
    sh("ln a/f hard; ln -s a/b/f soft; chmod 755 big; chmod 555 closed; truncate -s 2M sparse;"
       "touch -d '1960-01-01 00:00:00.25' a/b a/b/f", cwd=origin)
    before = snapshot(origin)

    result = stagefs("pack", "--remove", origin)
    assert "packed: 9 (3" in result.stdout and "verifying: 9 of 9" in result.stderr
    [archive] = origin.iterdir()
    run("tar", "-xf", archive, "-C", make_directory(work / "plain"), "--exclude", ".stagefs-index")
    assert_same_tree(work / "plain", {name: {key: value for key, value in facts.items()
                                             if key != "mtime"} for name, facts in before.items()},
                     ignore=["mtime"])
    assert "packed: 0 " in stagefs("pack", "--remove", origin).stdout
    assert list(origin.iterdir()) == [archive]

    stagefs("unpack", "--remove", origin)
    assert_same_tree(origin, before)
    assert (origin / "a/b").stat().st_mtime == (origin / "a/b/f").stat().st_mtime < 0
    assert (origin / "sparse").stat().st_blocks == 0


def test_a_second_run_takes_what_has_changed(origin, work):
    populate(origin, {"d/same": "1", "d/changed": "old bytes", "d/disguised": "old"})
    stagefs("pack", origin)
    assert "packed: 0 (0 B), packed already: 3," in stagefs("pack", origin).stdout
    st = (origin / "d/disguised").stat()
    populate(origin, {"d/changed": "new", "d/disguised": "new", "e/new": "2"})
    os.utime(origin / "d/disguised", ns=(st.st_atime_ns, st.st_mtime_ns))
    expected = ordinary(origin)

    assert "differs from its packed copy" in stagefs("unpack", "--remove", origin, status=1).stderr
    assert "packs merged: 1, packs now: 1," in stagefs("pack", "--remove", origin).stdout
    [archive] = origin.iterdir()
    assert unpacked(origin, work) == expected and b"old bytes" not in archive.read_bytes()


def test_what_a_pack_cannot_hold_stays(origin):
    populate(origin, {"d/small": "x", "d/tagged": "x", "d/open": "x", "inner/f": "x"})
    sh("truncate -s 67108865 d/large; mkfifo d/pipe; mkdir mounted cwd;"
       "mount -t tmpfs none mounted; echo x >mounted/f; touch -d 2020-01-01 d", cwd=origin)
    os.setxattr(origin / "d/tagged", "user.tag", b"1")
    stagefs("pack", origin / "inner")
    mtime = (origin / "d").stat().st_mtime
    os.chdir(origin / "cwd")
    with open(origin / "d/open", "a"):
        result = stagefs("pack", "--remove", origin)
    for cause in ("64 MiB", "extended attributes", "open for writing", "mount point", "only files"):
        assert cause in result.stderr
    assert sorted(str(path.relative_to(origin)) for path in origin.glob("*/*")
                  if path.suffix != ".tar") == ["d/large", "d/open", "d/pipe", "d/tagged",
                                                "mounted/f"]
    assert not (origin / "d/small").exists() and (origin / "cwd").exists()
    assert len(packs(origin / "inner")) == 1 and (origin / "d").stat().st_mtime == mtime


def test_a_file_that_is_only_mapped_for_writing_stays(origin):
    populate(origin, {"mapped": "x", "read": "x"})
    with open(origin / "mapped", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    # The mapping has a descriptor of its own, which now comes to stand for the other file.
    [fd] = (int(link.name) for link in Path("/proc/self/fd").iterdir()
            if link.resolve() == origin / "mapped")
    with mapping, open(origin / "read") as other:
        os.dup2(other.fileno(), fd)
        stagefs("pack", "--remove", origin)
    assert ordinary(origin) == {"mapped": "x"}


@pytest.mark.slow
def test_the_largest_file_is_packed(origin):
    populate(origin, {"f": random_bytes(64 * MIB), "g": "after it"})
    before = snapshot(origin)
    assert "removed: 2," in stagefs("pack", "--remove", origin).stdout
    stagefs("unpack", "--remove", origin)
    assert_same_tree(origin, before)


def test_others_can_read_no_more_than_before(origin, work):
    origin.chmod(0o755)
    populate(origin, {"public": "for all", "secret": "mine alone", "closed/hidden-name": "x"})
    run("chown", "-R", f"{USER}:", origin)
    sh("chmod 600 secret; chmod 711 closed; echo x >roots", cwd=origin)

    assert "roots stays as it is: it is another user's" in stagefs("pack", "--remove",
                                                                   origin).stderr
    assert {path.owner() for path in packs(origin)} == {USER}
    readable = sh("cat *.tar", cwd=origin, user=OTHER_USER, status=1).stdout
    assert "for all" in readable and "mine alone" not in readable and "hidden-name" not in readable
    into = make_directory(work / "theirs", OTHER_USER)
    assert "Permission denied" in stagefs("unpack", "--into", into, origin, user=OTHER_USER,
                                          status=1).stderr
    assert contents(into) == {"public": "for all", "closed": None}
    assert unpacked(origin, work, user=USER)["secret"] == "mine alone"


def test_read_only_directories_are_emptied_and_keep_their_mode(origin, meter):
    populate(origin, {"gone/f": "x", "stays/f": "x"})
    sh(f"mkfifo stays/pipe; chmod 555 gone stays; chown -R {USER}: .", cwd=origin)
    before = snapshot(origin)
    with meter.hold("unlink rename", "*/f") as removing:
        job = spawn("stagefs", "pack", "--remove", meter)
        removing.wait()
        job.kill()
    job.wait()
    stagefs("pack", "--remove", origin, user=USER)
    assert sorted(path.name for path in origin.glob("*/*")) == ["pipe"]
    stagefs("unpack", "--remove", origin, user=USER)
    assert_same_tree(origin, before)


def test_each_user_packs_and_gets_back_their_own(origin):
    origin.chmod(0o1777)
    for user in (USER, OTHER_USER):
        sh(f"umask 077; mkdir {user}; echo x >{user}/f; umask 022; echo y >{user}.txt",
           cwd=origin, user=user)
    before = snapshot(origin)
    for user in (USER, OTHER_USER):
        stagefs("pack", "--remove", origin, user=user)
    assert not ordinary(origin)
    stagefs("unpack", "--remove", origin)
    assert_same_tree(origin, before)


def test_a_pack_cannot_plant_files_in_anothers_directory(origin, work):
    origin.chmod(0o1777)
    make_directory(origin / "theirs", OTHER_USER).chmod(0o755)
    populate(work / "made", {"theirs/planted": "x", "own": "x"})
    stagefs("pack", work / "made")
    os.chown(shutil.move(packs(work / "made")[0], origin), pwd.getpwnam(USER).pw_uid, -1)
    assert "may not write" in stagefs("unpack", "--remove", origin, status=1).stderr
    assert ordinary(origin) == {"theirs": None, "own": "x"} and (origin / "own").owner() == USER


@pytest.mark.parametrize("damage, message", [
    (lambda data: data[:-1536], "is cut"),
    (lambda data: data.replace(b"packed bytes", b"packed bites"), "fails its checksum"),
    (lambda data: b"no archive\n" * 999, "was not written by stagefs"),
])
def test_a_faulty_pack_is_named_and_nothing_is_removed(origin, damage, message):
    populate(origin, {"f": "packed bytes"})
    stagefs("pack", "--remove", origin)
    [faulty] = packs(origin)
    populate(origin / "other", {"g": "x"})
    stagefs("pack", "--remove", origin / "other")
    shutil.move(packs(origin / "other")[0], origin)
    faulty.write_bytes(damage(faulty.read_bytes()))
    populate(origin, {"new": "x"})
    before = contents(origin)

    stderr = stagefs("pack", "--remove", origin, status=1).stderr
    assert faulty.name in stderr and message in stderr and contents(origin) == before
    stderr = stagefs("unpack", "--remove", origin, status=1).stderr
    assert faulty.name in stderr and message in stderr
    assert len(packs(origin)) == 2 and not (origin / "f").exists()


def test_one_of_several_indexed_packs_is_not_unpacked_alone(origin):
    populate(origin, {"f": "x", "g": "y"})
    (origin / "g").chmod(0o600)
    stagefs("pack", "--remove", origin)
    assert "name the directory" in stagefs("unpack", "--remove", packs(origin)[0], status=1).stderr
    assert not ordinary(origin)


def test_what_is_written_wrongly_is_not_published(origin, meter):
    populate(origin, {"f": "some bytes"})
    with meter.hold("fsync", ".stagefs-pack-*") as first:
        job = spawn("stagefs", "pack", "--remove", meter)
        first.wait()
        second = meter.hold("read", ".stagefs-pack-*")
    with second:
        second.wait()
        [hidden] = origin.glob(".stagefs-pack-*")
        st = hidden.stat()
        hidden.write_bytes(hidden.read_bytes().replace(b"some bytes", b"some bites"))
        os.utime(hidden, ns=(st.st_atime_ns, st.st_mtime_ns))
    assert job.wait() == 1 and contents(origin) == {"f": "some bytes"}


def test_changes_during_a_run_are_kept(origin, meter, work):
    populate(origin, {name: "old" for name in ("same", "edited", "removed", "d/renamed")})
    with meter.hold("read", ".stagefs-pack-*") as verifying:
        job = spawn("stagefs", "pack", "--remove", meter)
        verifying.wait()
        sh("echo -n newer >edited; rm removed; mv d e; echo -n new >made", cwd=origin)
    assert job.wait() == 0 and not (origin / "same").exists()
    assert unpacked(origin, work) == {"same": "old", "edited": "newer", "made": "new", "e": None,
                                      "e/renamed": "old"}


def test_two_runs_at_once_lose_nothing(origin, meter, work):
    populate(origin, {"d/f": "1", "d/empty": None})
    stagefs("pack", "--remove", origin)
    populate(origin, {"d/g": "2", "e": None})
    expected = unpacked(origin, work)
    with meter.hold("read", ".stagefs-pack-*") as verifying:
        job = spawn("stagefs", "pack", "--remove", meter)
        verifying.wait()
        stagefs("pack", "--remove", origin)
    assert job.wait() == 0 and unpacked(origin, work) == expected
    stagefs("pack", origin)
    assert len(list(origin.iterdir())) == 1 and unpacked(origin, work) == expected


@pytest.mark.parametrize("fault, step", [
    ("killed", 9),
    *(pytest.param(fault, 1, marks=pytest.mark.slow)
      for fault in ("killed", "refused", "unanswered")),
])
@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_an_interrupted_run_loses_nothing_and_can_be_repeated(origin, meter, work, command, fault,
                                                              step):
    start = work / "start"
    populate(start, {"d/old": "1", "d/replaced": "2"})
    stagefs("pack", "--remove", start)
    populate(start, {"d/replaced": "3", "e/private": "4"})
    (start / "e/private").chmod(0o600)
    expected = unpacked(start, work)
    if command == "unpack":
        stagefs("pack", "--remove", start)
    verdict = {"killed": 0, "refused": errno.EDQUOT, "unanswered": -errno.EIO}[fault]

    for number in itertools.count(step // 2, step):
        top = origin / str(number)
        run("cp", "-a", start, top)
        jobs = []
        kill = (lambda: jobs[0].kill()) if fault == "killed" else (lambda: None)
        with meter.interfere(AtCalls(CHANGES, {number}, verdict, kill)) as at:
            with at.lock:
                jobs.append(spawn("stagefs", command, "--remove", meter.point / top.name))
            jobs[0].wait()
        assert unpacked(top, work) == expected, at.seen
        stderr = stagefs(command, "--remove", top).stderr
        assert unpacked(top, work) == expected, at.seen
        if command == "pack":
            assert not ordinary(top) and len(packs(top)) == 2, at.seen
        else:
            assert all(f"{path.name} is left out" in stderr for path in packs(top)), at.seen
        if not at.seen:
            break
    assert number > 10


def test_bad_operands_are_refused(origin, mount):
    populate(origin, {"f": "x"})
    assert "No such file" in stagefs("pack", origin / "missing", status=1).stderr
    assert "directory" in stagefs("pack", origin / "f", status=1).stderr
    assert "pack it at its origin" in stagefs("pack", mount(), status=1).stderr


@pytest.mark.parametrize("holder, cause", [
    ("exec 3>>f", "open for writing"), ("exec 3<f; flock 3", "has locked it"),
    ("exec python3 -c 'import fcntl; f = open(\"f\"); fcntl.lockf(f, fcntl.LOCK_SH); "
     "print(flush=True); input()'", "has locked it")])
def test_a_file_that_a_program_out_of_sight_is_using_stays(origin, holder, cause):
    populate(origin, {"f": "x", "g": "x"})
    run("chown", "-R", f"{USER}:", origin)
    job = spawn("bash", "-c", f"{holder}; echo; read", cwd=origin, stdin=PIPE, stdout=PIPE)
    job.stdout.readline()
    assert cause in stagefs("pack", "--remove", origin, user=USER).stderr
    assert ordinary(origin) == {"f": "x"}


def test_on_a_network_filesystem_new_files_get_time_to_change(origin, work):
    library = work / "fs_type.so"
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", library,
        Path(__file__).with_name("harness") / "fs_type.c")
    env = {**preload(library), "FS_TYPE": "0x6969", "FS_CALLS": str(work / "calls")}
    populate(origin, {"old": "x"})
    os.utime(origin / "old", (0, 0))
    assert "waiting" not in stagefs("pack", "--remove", origin, env=env).stderr

    populate(origin, {"new": "x"})
    os.utime(origin / "new", (1 << 32, 1 << 32))
    job = spawn("stagefs", "pack", "--remove", origin, env=env, stderr=PIPE)
    assert any("waiting for writers" in line for line in job.stderr)
    job.kill()
    job.wait()
    assert ordinary(origin) == {"new": "x"}
    stagefs("pack", "--remove", "--wait", "0s", origin, env=env)
    assert not ordinary(origin)
