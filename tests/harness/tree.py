"""Making directory trees and comparing them."""

import contextlib
import hashlib
import os
import random
import stat
from pathlib import Path

from harness.commands import wait_until


def random_bytes(size, seed=0):
    return random.Random(seed).randbytes(size)


def populate(top, files):
    """Makes {"a/file": text or bytes, "a/directory": None} below `top`, with their parents."""
    for name, content in files.items():
        path = Path(top, name)
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            path.write_bytes(os.fsencode(content))


def walk(top, prefix=""):
    for name in sorted(os.listdir(Path(top, prefix))):
        path = Path(top, prefix, name)
        st = path.lstat()
        yield prefix + name, path, st
        if stat.S_ISDIR(st.st_mode):
            yield from walk(top, f"{prefix}{name}/")


def contents(top):
    """Every name below `top`: {"file": its text, "directory": None, "symlink": "-> target"}."""
    def content(path, mode):
        if stat.S_ISREG(mode):
            return os.fsdecode(path.read_bytes())
        if stat.S_ISLNK(mode):
            return "-> " + os.readlink(path)
        return None if stat.S_ISDIR(mode) else stat.filemode(mode)

    return {name: content(path, st.st_mode) for name, path, st in walk(top)}


def wait_for_contents(top, expected):
    """For an origin where temporaries come and go, as they do while a refused flush is retried."""
    def arrived():
        with contextlib.suppress(FileNotFoundError):
            return contents(top) == expected

    __tracebackhide__ = True
    try:
        wait_until(arrived)
    except AssertionError:
        assert contents(top) == expected


def snapshot(top, ignore=()):
    """What promise 3 keeps of every name below `top`. `ignore` names fields to leave out: mode,
    owner, mtime (of regular files) and links (which names are one file)."""
    found, first_names = {}, {}
    for name, path, st in walk(top):
        facts = {"type": stat.filemode(st.st_mode)[0], "mode": oct(stat.S_IMODE(st.st_mode)),
                 "owner": (st.st_uid, st.st_gid)}
        if stat.S_ISREG(st.st_mode):
            facts.update(size=st.st_size, mtime=st.st_mtime_ns,
                         bytes=hashlib.sha1(path.read_bytes()).hexdigest(),
                         links=first_names.setdefault(st.st_ino, name))
        elif stat.S_ISLNK(st.st_mode):
            facts["target"] = os.readlink(path)
        elif not stat.S_ISDIR(st.st_mode):
            facts["device"] = st.st_rdev
        found[name] = {field: value for field, value in facts.items() if field not in ignore}
    return found


def assert_same_tree(seen, expected, ignore=()):
    """Each side is a directory or a snapshot."""
    __tracebackhide__ = True
    seen, expected = (side if isinstance(side, dict) else snapshot(side, ignore)
                      for side in (seen, expected))
    differences = []
    for name in sorted(seen.keys() | expected.keys()):
        if name not in seen or name not in expected:
            differences.append(f"{name!r} is {'unexpected' if name in seen else 'missing'}")
        else:
            differences += [f"{name!r} has {field} {seen[name].get(field)}, not {value}"
                            for field, value in expected[name].items()
                            if field not in ignore and seen[name].get(field) != value]
    assert not differences, "the trees differ:\n" + "\n".join(differences[:30])


def files(directory):
    """{name: bytes} of all that is in a directory, temporaries too."""
    return {path.name: path.read_bytes() for path in directory.iterdir()}
