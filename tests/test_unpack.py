"""`stagefs unpack` on archives that the tests make."""

import io
import os
import pwd
import tarfile

import pytest

from harness import (
    OTHER_USER, USER, contents, populate, random_bytes, run, spawn, stagefs, wait_until,
)
from harness.faults import paused, preload
from harness.mount import make_directory

pytestmark = pytest.mark.once

THEN = 1_700_000_000


def member(name, text="", **fields):
    info, data = tarfile.TarInfo(name), os.fsencode(text)
    for field, value in {"size": len(data), "mtime": THEN, **fields}.items():
        setattr(info, field, value)
    return info, io.BytesIO(data)


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=str(target))


def pack(directory, *members, stamp="1", host="n", version="1"):
    path = directory / f"stagefs-{host}-{stamp}.tar"
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", pax_headers={"comment": f"stagefs-format-{version}"}) as archive:
        for info, data in members:
            archive.addfile(info, data)
    return path


def files(top):
    return {name: text for name, text in contents(top).items()
            if text is not None and not name.endswith(".tar")}


def test_files_return_with_names_modes_and_times(origin):
    odd = "é\n" + os.fsdecode(b"\xff") + "x" * 251
    big = os.fsdecode(random_bytes(700_000))
    pack(origin / "out", member("a/b/f", "one", mode=0o4750, mtime=THEN + 0.5),
         member(odd, "two"), member("big", big), symlink("link", "a/b/f"),
         member("a", type=tarfile.DIRTYPE, mode=0o510))
    pack(origin, member("top", "three"))

    assert "packs: 2, restored: 5," in stagefs("unpack", origin).stdout
    assert files(origin) == {"out/a/b/f": "one", f"out/{odd}": "two", "out/big": big,
                             "out/link": "-> a/b/f", "top": "three"}
    st = (origin / "out/a/b/f").stat()
    assert (st.st_mode & 0o7777, st.st_mtime) == (0o750, THEN + 0.5)
    assert (origin / "out/a").stat().st_mode & 0o7777 == 0o710
    assert "there already: 4," in stagefs("unpack", origin).stdout


def test_into_keeps_the_tree_and_leaves_the_source(origin, work):
    one = pack(origin / "run/out", member("a/f", "x"))
    stagefs("unpack", "--into", "all", origin)
    stagefs("unpack", "--into", "one", one)
    assert files(work / "all") == {"run/out/a/f": "x"}
    assert files(work / "one") == {"a/f": "x"}
    assert files(origin) == {}


def test_the_later_pack_wins_whatever_its_host(origin):
    pack(origin, member("f", "first", mtime=THEN + 9), member("g", "only"), host="z-9", stamp="1")
    pack(origin, member("f", "second"), member("./f", "third!"), host="a-1", stamp="2")
    stagefs("unpack", origin)
    assert files(origin) == {"f": "third!", "g": "only"}

    pack(origin, member("f", "fourth", mtime=THEN + 1), stamp="3")
    stagefs("unpack", "--remove", origin)
    assert contents(origin) == {"f": "fourth", "g": "only"}


def test_a_newer_file_stays_and_so_does_its_pack(origin):
    archive = pack(origin, member("f", "packed"), member("g", "packed"))
    populate(origin, {"f": "edited since"})
    assert "f is newer than its copy" in stagefs("unpack", origin).stderr
    assert "packs are kept" in stagefs("unpack", "--remove", origin, status=1).stderr
    assert files(origin) == {"f": "edited since", "g": "packed"}
    assert archive.exists()


def test_nothing_is_written_outside_the_target(origin, work):
    outside = work / "outside"
    populate(outside, {"f": "untouched"})
    (origin / "planted").symlink_to(outside)
    (origin / "name").symlink_to(outside / "f")
    os.utime(origin / "name", (0, 0), follow_symlinks=False)
    archive = pack(
        origin, member("../outside/f", "x"), member("a/../../outside/f", "x"),
        member(f"{outside}/f", "x"), member("planted/f", "x"), member("planted/d/f", "x"),
        symlink("own", outside), member("own/f", "x"),
        member("hard", type=tarfile.LNKTYPE, linkname="../outside/f"),
        member("pipe", type=tarfile.FIFOTYPE), member("name", "replaces the symlink"))

    result = stagefs("unpack", "--remove", origin, status=1)
    assert "failed: 8" in result.stdout
    assert result.stderr.count("leads out of the target") == 3
    assert contents(outside) == {"f": "untouched"}
    assert files(origin) == {"planted": f"-> {outside}", "own": f"-> {outside}",
                             "name": "replaces the symlink"}
    assert archive.exists()


def test_a_cut_pack_leaves_no_partial_file(origin):
    archive = pack(origin, member("whole", "x"), member("cut", "y" * 9000))
    os.truncate(archive, 6000)
    assert archive.name in stagefs("unpack", "--remove", origin, status=1).stderr
    assert files(origin) == {"whole": "x"}
    assert archive.exists()


@pytest.mark.parametrize("make, message", [
    (lambda origin: pack(origin, member("f"), version="3"), "use a newer stagefs"),
    (lambda origin: pack(origin).write_text("no archive\n" * 99), "Unrecognized archive format"),
    (lambda origin: pack(origin).write_text(""), "is empty"),
    (lambda origin: origin.rmdir(), "No such file"),
])
def test_what_is_no_pack_is_refused(origin, make, message):
    make(origin)
    assert message in stagefs("unpack", origin, status=1).stderr


def give(path, user):
    account = pwd.getpwnam(user)
    os.chown(path, account.pw_uid, account.pw_gid)
    return path


def test_root_gives_files_to_the_packs_owner(origin):
    uid = pwd.getpwnam(USER).pw_uid
    give(origin, USER)
    give(pack(origin, member("d/claims-root", uid=0, gid=0), stamp="1"), USER)
    pack(origin, member("by-root", uid=4321), stamp="2")
    stagefs("unpack", origin)
    assert [(origin / name).stat().st_uid for name in ("d", "d/claims-root", "by-root")] == [
        uid, uid, 4321]
    assert (origin / "d/claims-root").stat().st_gid == pwd.getpwnam(USER).pw_gid


@pytest.mark.parametrize("uid", [pwd.getpwnam(USER).pw_uid, 4321])
@pytest.mark.parametrize("options", [[], ["--remove"], ["--into", "origin"]])
def test_root_writes_only_where_the_packs_owner_could(origin, uid, options):
    origin.chmod(0o1777)
    theirs = {"roots/f": "kept", "top": "kept", "group/f": "kept"}
    populate(origin, theirs)
    (origin / "group").chmod(0o775)
    for name in theirs:
        os.utime(origin / name, (0, 0))
    archive = pack(origin, *(member(name, "x") for name in [*theirs, "roots/d/new", "own"]),
                   member("roots", type=tarfile.DIRTYPE, mode=0o777))
    os.chown(archive, uid, 0)
    result = stagefs("unpack", *options, origin, status=1)
    assert "failed: 4" in result.stdout and f"owner, uid {uid}" in result.stderr
    assert files(origin) == {**theirs, "own": "x"} and archive.exists()
    assert (origin / "roots").stat().st_mode & 0o777 == 0o755
    assert not (origin / "roots/d").exists()


def test_root_has_the_groups_of_the_packs_owner(origin, work):
    (work / "group").write_text(f"team:x:4242:{USER}\n")
    run("mount", "--bind", work / "group", "/etc/group")
    os.chown(origin, 0, 4242)
    origin.chmod(0o770)
    give(pack(origin, member("f", "x", gid=4242)), USER)
    stagefs("unpack", "--remove", origin)
    assert contents(origin) == {"f": "x"} and (origin / "f").stat().st_gid == 4242


def test_root_reads_and_removes_only_what_the_packs_owner_could(origin, work):
    archive = give(pack(origin, member("f", "x")), USER)
    assert "cannot remove" in stagefs("unpack", "--remove", "--into", "new", origin,
                                      status=1).stderr
    assert archive.exists() and (work / "new").owner() == (work / "new/f").owner() == USER
    assert "Permission denied" in stagefs("unpack", "--into", origin / "d", origin, status=1).stderr
    origin.chmod(0o700)
    assert "Permission denied" in stagefs("unpack", "--into", "other", origin, status=1).stderr
    assert not (work / "other").exists() and not (origin / "d").exists()


def test_a_pack_of_roots_that_others_may_write_is_refused(origin):
    pack(origin, member("f", "x")).chmod(0o666)
    assert "chmod go-w" in stagefs("unpack", origin, status=1).stderr
    assert files(origin) == {}


def test_a_users_pack_overrides_anothers_only_where_it_could_write(origin):
    origin.chmod(0o777)
    give(make_directory(origin / "theirs"), OTHER_USER)
    give(pack(origin, member("theirs/f", "real"), member("shared", "old", mtime=THEN + 9),
              stamp="1"), OTHER_USER)
    give(pack(origin, member("theirs/f", "planted"), member("shared", "new"), stamp="2"), USER)
    stagefs("unpack", "--remove", origin, status=1)
    assert files(origin) == {"theirs/f": "real", "shared": "new"}


def test_a_directory_that_becomes_a_symlink_after_the_search_is_not_followed(origin, work):
    archive = pack(origin / "d", member("f", "x"))
    secret = pack(work / "secret", member("f", "secret"))
    library = paused(work, "fts64_close", "void *tree", work / "flag")
    job = spawn("stagefs", "unpack", "--remove", origin, env=preload(library))
    wait_until((work / "flag").exists, "the end of the search")
    archive.parent.rename(work / "away")
    archive.parent.symlink_to(secret.parent)
    (work / "flag").unlink()
    assert job.wait() == 1 and secret.exists() and not (origin / "d/f").exists()
