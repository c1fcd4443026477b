"""`stagefs unpack` on archives that the tests make."""

import io
import os
import pwd
import tarfile

import pytest

from harness import USER, contents, populate, random_bytes, stagefs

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
    (lambda origin: pack(origin, member("f"), version="2"), "use a newer stagefs"),
    (lambda origin: pack(origin).write_text("no archive\n" * 99), "Unrecognized archive format"),
    (lambda origin: pack(origin).write_text(""), "is empty"),
    (lambda origin: origin.rmdir(), "No such file"),
])
def test_what_is_no_pack_is_refused(origin, make, message):
    make(origin)
    assert message in stagefs("unpack", origin, status=1).stderr


def test_root_gives_files_to_the_packs_owner(origin):
    uid = pwd.getpwnam(USER).pw_uid
    os.chown(pack(origin, member("d/claims-root", uid=0), stamp="1"), uid, -1)
    pack(origin, member("by-root", uid=4321), stamp="2")
    stagefs("unpack", origin)
    assert [(origin / name).stat().st_uid for name in ("d", "d/claims-root", "by-root")] == [
        uid, uid, 4321]
