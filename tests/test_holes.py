"""Programs find the holes of a file that is not fetched."""

import os

import pytest

MIB = 1024 * 1024
PARTS = {0: b"a" * 5000, 3 * MIB: b"b" * (5 * MIB), 30 * MIB + 17: b"c"}


def write_sparse(path):
    with open(path, "wb") as file:
        for offset, data in PARTS.items():
            os.pwrite(file.fileno(), data, offset)
        file.truncate(40 * MIB)


@pytest.mark.parametrize("cache_size, copy", [
    ("1G", "cp f copy"), ("8M", "cp f copy"),
    ("1G", "tar -cSf - f | tar -xf - --transform s/f/copy/")])
def test_a_copy_keeps_them(mount, meter, origin, cache_size, copy):
    write_sparse(origin / "f")
    mounted = mount(origin=meter, cache_size=cache_size)
    mounted.exec(copy)
    assert (origin / "copy").read_bytes() == (origin / "f").read_bytes()
    assert (origin / "copy").stat().st_blocks * 512 < 6 * MIB


@pytest.mark.once
def test_also_those_of_a_file_that_was_flushed_and_evicted(mount, origin):
    mounted = mount(ttl="1h")
    write_sparse(mounted / "f")
    mounted.sync()
    mounted.evict()
    mounted.exec("cp f copy")
    assert (origin / "copy").read_bytes() == (origin / "f").read_bytes()
    assert (origin / "copy").stat().st_blocks * 512 < 6 * MIB
