"""The contract of origin/origin.h, over every kind of origin and real servers."""

import errno
from stat import S_IFDIR, S_IFIFO, S_IFLNK, S_IFMT, S_IFREG, S_IMODE

import pytest

from harness import random_bytes
from harness.driver import MODES, MTIMES, SYMLINKS, WRITE, fails
from harness.servers import KINDS, on, slowly

pytestmark = pytest.mark.once

# A redirector differs from the server behind it mainly in what it makes of names.
DIRECT = [each for each in KINDS if each != "redirector"]
WRITABLE = "directory", "dav", "davs", "rclone", "apache", "xrootd", "dcache", "s3"
every_kind = on(*DIRECT, *slowly("redirector"))
writable = on(*WRITABLE, *slowly("redirector"))
XROOTD = "xrootd", "redirector", "xrootd-http"

NAMES = ["a b", " lead", "trail ", "a+b", "100%", "%41", "%2F", "a#b", "a&b=c", "a?b", "a;b,c",
         "it's \"so\"", "<x>&amp;", "a:b", "a\\b", "~*[]{}|^`@$!()", "файл", "データ：1", "ñ",
         "e\u0301", "😀", "line\nbreak", "tab\t", "a...", "n" * 240]


def names_for(site):
    """test_storage_servers.py has what becomes of the others."""
    return [name for name in NAMES if site.kind not in XROOTD or not set(name) & set("?\n")]


@every_kind
def test_stat_tells_files_directories_and_missing_names(site, remote):
    site.write("d/e/file", b"12345")
    site.write("empty", b"")
    assert [S_IFMT(remote.stat(path)["mode"]) for path in ("", "d", "d/e", "d/e/file", "empty")] \
        == [S_IFDIR] * 3 + [S_IFREG] * 2
    assert remote.stat("d/e/file")["size"] == 5 and remote.stat("empty")["size"] == 0
    assert remote.stat("d/e/file") == remote.stat("d/e/file")
    for path in "nothing", "d/e/fil", "no/such", "empty/below", "d/e/file/a/b":
        with fails("ENOENT"):
            remote.stat(path)


@every_kind
def test_a_listing_agrees_with_stat(site, remote):
    for path in "d/small", "d/sub/deep", "d.txt", "d-2/x":
        site.write(path, b"abc")
    assert set(remote.list()) == {"d", "d.txt", "d-2"}
    listed = remote.list("d")
    assert set(listed) == {"small", "sub"}
    for name, (kind, st) in listed.items():
        whole = remote.stat(f"d/{name}")
        assert kind in (0, S_IFMT(whole["mode"])) and st in (None, whole)


@every_kind
def test_any_range_reads_right(site, remote):
    data = random_bytes(3_000_001)
    site.write("f", data)
    assert not remote.stat("f")["whole"]
    for offset, size in (0, len(data)), (0, 1), (len(data) - 1, 1), (1_048_575, 600_000):
        assert remote.read("f", offset, size) == data[offset:offset + size]
    for offset in len(data) - 1, len(data) + 5:
        with fails("ESTALE"):
            remote.read("f", offset, 2)


@every_kind
def test_a_read_is_tied_to_one_version(site, remote):
    site.write("f", b"first version")
    old = remote.stat("f")
    assert remote.read("f", 0, 5, old) == b"first"
    for data in b"other version", b"short", b"":
        site.write("f", data)
        with fails("ESTALE"):
            remote.read("f", 6, 7, old)
        assert remote.read("f") == data


@on(*KINDS)
def test_odd_names_are_listed_and_read(site, remote):
    names = names_for(site)
    for name in names:
        site.write(f"{name}/{name}", name.encode())
    assert set(remote.list()) == set(names)
    for name in names:
        assert set(remote.list(name)) == {name}
        assert remote.read(f"{name}/{name}") == name.encode()


@on("directory", "http", "dav", "rclone", "s3", *slowly("apache", "xrootd"))
def test_a_directory_of_2500_objects(site, remote):
    site.write_many("many", 2500)
    assert set(remote.list("many")) == set(map(str, range(2500)))
    assert remote.read("many/2499") == b"x"


@on("http", "https", "xrootd-http", "dcache-http")
def test_a_web_server_is_read_only(site, remote):
    site.write("f", b"data")
    assert not remote.can & WRITE
    for change in (lambda: remote.put("g"), lambda: remote.mkdir("d"), lambda: remote.remove("f"),
                   lambda: remote.rename("f", "g"), lambda: remote.setattr("f", mtime=1)):
        with fails("EROFS"):
            change()
    assert site.files() == {"f"}


@writable
@pytest.mark.parametrize("size", [0, 1, 1_500_000])
def test_put_makes_an_ordinary_file(site, remote, size):
    data = random_bytes(size)
    remote.mkdir("d")
    st = remote.put("d/f", data, mtime=1_500_000_000_123_456_789)
    [published] = remote.last["published"]
    assert published is None or all(published[key] == st[key] for key in ("id", "size", "mtime"))
    assert st == remote.stat("d/f")
    assert site.files() == {"d/f"}
    assert site.read("d/f") == remote.read("d/f", version=st) == data


@writable
def test_put_replaces_only_what_it_has_seen(site, remote):
    site.write("f", b"theirs")
    seen = remote.stat("f")
    for data in b"ours", b"":
        with fails("ESTALE"):
            remote.put("f", data)
    site.write("f", b"THEIRS")
    with fails("ESTALE"):
        remote.put("f", b"ours", replaces=seen)
    assert site.read("f") == b"THEIRS"
    st = remote.put("f", b"ours", replaces=remote.stat("f"))
    assert site.read("f") == b"ours"
    remote.remove("f")
    remote.put("f", b"again", replaces=st)
    assert site.files() == {"f"} and site.read("f") == b"again"


@writable
def test_put_never_replaces_a_directory(site, remote):
    seen = remote.put("other", b"x")
    site.write("d/precious", b"data")
    for replaces in None, seen:
        with fails("ESTALE"):
            remote.put("d", b"ours", replaces=replaces)
    assert site.files() == {"other", "d/precious"}


@writable
def test_a_put_that_fails_leaves_nothing(site, remote):
    seen = remote.put("f", b"old")
    with fails("ENODATA"):
        remote.put("f", bytes(700_000), replaces=seen, size=2_000_000)
    with fails("ECANCELED"):
        remote.put("f", b"new", replaces=seen, veto=errno.ECANCELED)
    assert site.read("f") == b"old"
    assert site.files() == {"f"}


@writable
def test_changes_need_their_parent(site, remote):
    remote.put("f", b"x")
    for parent in "gone", "f":
        with fails("ENOENT"):
            remote.put(f"{parent}/g", b"x")
        with fails("ENOENT"):
            remote.mkdir(f"{parent}/d")
    with fails("ENOENT"):
        remote.rename("f", "gone/f")
    assert set(remote.list()) == {"f"}


@writable
def test_mkdir_is_exclusive_and_an_empty_directory_lasts(site, remote):
    site.write("theirs/f", b"x")
    assert S_IFMT(remote.mkdir("d")["mode"]) == S_IFDIR
    for path in "d", "theirs", "theirs/f":
        with fails("EEXIST"):
            remote.mkdir(path)
    remote.remove("theirs/f")
    assert remote.list("d") == remote.list("theirs") == {}
    assert set(remote.list()) == {"d", "theirs"}
    with fails("ENOENT"):
        remote.list("nothing")


@writable
def test_remove_spares_what_a_directory_holds(site, remote):
    site.write("d/f", b"x")
    remote.mkdir("d/sub")
    for child, kind in ("d/f", S_IFREG), ("d/sub", S_IFDIR):
        with fails("ENOTEMPTY"):
            remote.remove("d", S_IFDIR)
        with pytest.raises(OSError):
            remote.remove("d", S_IFREG)
        remote.remove(child, kind)
    remote.remove("d", S_IFDIR)
    for kind in S_IFDIR, S_IFREG:
        with fails("ENOENT"):
            remote.remove("d", kind)
    assert remote.list() == {} and site.files() == set()


@writable
def test_remove_never_destroys_a_dot_file(site, remote):
    site.write("d/.precious", b"data")
    try:
        remote.remove("d", S_IFDIR)
    except OSError as error:
        assert error.errno == errno.ENOTEMPTY
    assert [site.read(path) for path in site.files()] == [b"data"]


@on("dav", "rclone", "apache", "xrootd", "dcache")
def test_a_probe_that_a_killed_daemon_left_does_not_keep_a_directory(site, remote):
    site.write("d/.stagefs-probe", b"")
    remote.remove("d", S_IFDIR)
    assert remote.list() == {} and site.files() == set()


@writable
def test_rename_moves_a_file_without_its_bytes_and_replaces(site, remote):
    site.write("a/f", b"moved")
    site.write("b/g", b"replaced")
    before = remote.stat("a/f")
    st = remote.rename("a/f", "b/g", replaces=remote.stat("b/g"))
    assert remote.last["sent"]["bytes_read"] == remote.last["sent"]["bytes_written"] == 0
    assert st == remote.stat("b/g")
    assert all(st[key] == before[key] for key in ("id", "size", "mtime"))
    assert site.files() == {"b/g"} and remote.read("b/g") == b"moved"
    assert remote.list("a") == {}
    with fails("ENOENT"):
        remote.rename("a/f", "b/g")


@writable
def test_rename_and_removal_destroy_only_the_version_that_was_seen(site, remote):
    site.write("f", b"moved")
    site.write("g", b"seen")
    seen = remote.stat("g")
    site.write("g", b"another's")
    for replaces in None, seen:
        with fails("EEXIST"):
            remote.rename("f", "g", replaces=replaces)
    with fails("ESTALE"):
        remote.remove("g", seen=seen)
    assert (site.read("f"), site.read("g")) == (b"moved", b"another's")
    remote.remove("g", seen=remote.stat("g"))
    assert site.files() == {"f"}


@every_kind
def test_every_time_fits_a_zip_file(site, remote):
    site.write("d/f", b"text")
    for path in "", "d", "d/f":
        assert remote.stat(path)["mtime"] >= 946684800 * 10**9


@writable
def test_children_of_a_renamed_directory_keep_their_versions(site, remote):
    paths = ["f", ".hidden", "sub/deep/g"]
    for path in paths:
        site.write(f"old/{path}", path.encode())
    site.write("old.txt", b"stays")
    remote.mkdir("old/empty")
    versions = {path: remote.stat(f"old/{path}") for path in paths}
    remote.rename("old", "new", S_IFDIR)
    assert site.files() == {"old.txt", *(f"new/{path}" for path in paths)}
    assert set(remote.list()) == {"new", "old.txt"} and remote.list("new/empty") == {}
    for path in paths:
        assert remote.stat(f"new/{path}") == versions[path]
        assert remote.read(f"new/{path}", version=versions[path]) == path.encode()


@writable
def test_rename_destroys_no_directory(site, remote):
    for path in "f", "a/same", "b/same":
        site.write(path, path.encode())
    with pytest.raises(OSError):
        remote.rename("f", "b")
    with fails("ENOTEMPTY" if site.kind == "s3" else "EEXIST"):
        remote.rename("a", "b", S_IFDIR)
    assert {path: site.read(path) for path in site.files()} \
        == {path: path.encode() for path in ("f", "a/same", "b/same")}


@on(*WRITABLE, "redirector")
def test_odd_names_survive_every_change(site, remote):
    names = names_for(site)
    for name in names:
        remote.mkdir(name)
        remote.put(f"{name}/{name}", name.encode())
        remote.rename(f"{name}/{name}", f"{name}/x")
        remote.rename(f"{name}/x", f"{name}/{name}")
    assert site.files() == {f"{name}/{name}" for name in names}
    for name in names:
        assert site.read(f"{name}/{name}") == name.encode()
        remote.remove(f"{name}/{name}")
        remote.remove(name, S_IFDIR)
    assert remote.list() == {}


@writable
def test_a_name_of_255_bytes(site, remote):
    name = "n" * 255
    if site.kind in XROOTD:
        with fails("ENAMETOOLONG", "at most 254 bytes"):
            remote.put(name, b"x")
        name = name[1:]
    remote.put(name, b"x")
    assert site.files() == set(remote.list()) == {name}


@writable
def test_a_name_that_is_not_unicode_is_kept_or_refused(site, remote):
    name = "bad\udcff\x01"
    if site.kind in ("s3", "dcache"):
        with fails("EILSEQ", "UTF-8"):
            remote.put(name, b"x")
        with fails("ENOENT"):
            remote.stat(name)
    else:
        remote.put(name, b"x")
        assert site.files() == set(remote.list()) == {name}


@writable
def test_what_an_origin_says_it_can_hold_survives(site, remote, connect):
    holds = MODES | MTIMES | SYMLINKS
    assert remote.can & holds == (holds if site.kind in ("directory", "s3") else 0)
    if site.kind != "directory":
        with fails("EOPNOTSUPP"):
            remote.put("fifo", mode=S_IFIFO | 0o644)
    if not remote.can & holds:
        with fails("EOPNOTSUPP"):
            remote.put("link", mode=S_IFLNK, target="f")
        return
    remote.put("f", b"x", mode=S_IFREG | 0o751, mtime=1_234_567_890_000_000_123)
    remote.put("link", mode=S_IFLNK, target="../a b/é")
    remote.mkdir("d", 0o700)
    site.write("theirs", b"content")
    changed = remote.setattr("theirs", mode=S_IFREG | 0o600, mtime=-1_500_000_000)
    remote.setattr("d", mode=S_IFDIR, mtime=7)
    remote.rename("d", "e", S_IFDIR)

    again = connect(site.url, **site.options)
    assert [(S_IMODE(st["mode"]), st["mtime"]) for st in map(again.stat, ("f", "theirs", "e"))] \
        == [(0o751, 1_234_567_890_000_000_123), (0o600, -1_500_000_000), (0o700, 7)]
    assert again.stat("theirs") == changed and again.read("theirs") == b"content"
    assert S_IFMT(again.stat("link")["mode"]) == S_IFLNK and again.readlink("link") == "../a b/é"
    assert again.list()["link"][0] in (0, S_IFLNK)
