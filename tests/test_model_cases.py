"""Scripts on which the model test once failed."""

import pytest

from harness.twin import replay

CASES = {
    "a set mtime survives a kill while the file is open": [
        {}, ("write", "c", "replace", 0, 7, 0), ("utime", "c", 123456789),
        ("open", 0, "c", "update"), ("kill",)],
    "a file that is renamed and changed keeps the attributes that were never fetched": [
        {"xattrs": True}, ("setxattr", "a/b", "user.a", b"x"), ("remount",),
        ("rename", "a/b", "c"), ("write", "c", "append", 0, 7, 0)],
    "a link that is removed at the origin no longer counts": [
        {"inputs": False, "flush_delay": "1h", "ttl": "0s"}, ("write", "a", "create", 0, 1, 0),
        ("link", "a", "b"), ("elsewhere", "remove", "b")],
    "a link that is renamed at the origin is still the same file": [
        {"inputs": False, "nfs": True, "ttl": "0s"}, ("mkdir", "d"),
        ("write", "c", "create", 0, 7, 1), ("link", "c", "d/d"),
        ("write", "d/a", "create", 0, 1, 0), ("link", "d/a", "d/c"), ("sync", ""), ("pause", 20),
        ("elsewhere", "rename", "d/a", "c")],
    "a read-only directory opens for a flush once its mode is set again": [
        {"inputs": True, "user": "nobody", "flush_delay": "1h", "ttl": "1h"},
        ("chmod", "a", 0o444), ("kill", "recover"), ("store", "a/b", 0, 1, 0)],
    "a linked file is swapped, evicted and changed again": [
        {"inputs": True, "flush_delay": "1h", "ttl": "1h", "cache_size": "4M"},
        ("link", "a/a/a", "a/d/a"), ("stat", "a"), ("rename", "a/d", "a/a/b"),
        ("write", "a/a/a", "update", 1048575, 7, 0), ("kill", "mount"),
        ("rename", "a/c", "a/a/a", 2), ("evict",), ("store", "a/a/b/a", 0, 1, 0)],
    "a large file is removed while it is open": [
        {"inputs": True, "nfs": True, "flush_delay": "0s", "ttl": "0s", "cache_size": "4M"},
        ("remove", "a"), ("open", 2, "b", "read"), ("copy", 2, "a", 50, 1, 7),
        ("remove", "b"), ("sync", "")],
}


@pytest.mark.parametrize("name", CASES)
def test_case(mount, name):
    replay(mount, *CASES[name])
